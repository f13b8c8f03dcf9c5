"""A child process: runs every operator and block in one graph mode, against a float64 run on the CPU."""

import copy
import functools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models import normalization
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...api import accelerate
from ...autotune.choices import times_file
from ...autotune.kernels import DEFAULT, KernelAutotuner, describe, fastest_kernels
from ...compiler.backends.base import GraphBackend
from ...compiler.dumps import Dump
from ...compiler.graph import Graph
from ...devices.choice import dtype_name, pick_device, pick_dtype
from ...devices.runtime import device_name, rounding_dtype, seconds_of
from ...errors import FallbackWarning, UnsupportedError, one_line
from ...ops.formats import FORMATS
from ...ops.reference import Kernels
from ...ops.selection import select_kernels
from ...ops.sparse.devices import select_sparse_kernels
from ...ops.sparse.kernels import SparseKernels
from ...verify.compare import tensors_in
from ..child import send
from ..metrics import relative_error
from ..workloads import decode_inputs, random_weights
from . import cases

# Relative errors: a few roundings in each dtype. A wrong mode, scale or mask is off by tens of percent.
_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-5}
_ACTIVATION_TOLERANCE = 4e-2  # for rounding the activations, at worst to 7 bits or to fp8
_ROUNDS = 5


def _widened(inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.cpu().double() if x.is_floating_point() else x.cpu(), inputs)


def _joined(output: Any) -> Tensor:
    return torch.cat([x.cpu().double().flatten() for x in tensors_in(output) if x is not None])


class _Trial:
    def __init__(self, device: torch.device, dtype: torch.dtype, kernels: Any, graph: Any) -> None:
        self.device, self.dtype, self.kernels, self.graph = device, dtype, kernels, graph

    def _milliseconds(self, run: Callable[[], Any]) -> float:
        return 1000 * statistics.median(seconds_of(run, self.device) for _ in range(_ROUNDS))

    def _judge(
        self, ours: Callable[[], Any], plain: Callable[[], Any], exact: Any, is_vae: bool = False, least: float = 0
    ) -> dict[str, Any]:
        first_call = seconds_of(ours, self.device)
        tolerance = (3 if is_vae else 1) * _TOLERANCE[rounding_dtype(self.device, self.dtype, convolves=is_vae)]
        tolerance = max(tolerance, least)
        error = relative_error(_joined(ours()), _joined(exact))
        result = {"passed": error <= tolerance, "error": error if error < 1e9 else None, "tolerance": tolerance}
        result |= {"first_call_s": first_call, "ms": self._milliseconds(ours)}
        try:
            return result | {"stock_ms": self._milliseconds(plain)}
        except RuntimeError:  # stock may be what this device cannot run
            return result

    def operator(self, name: str) -> dict[str, Any]:
        function, inputs = cases.operator(name, self.device, self.dtype)
        kernels, run = select_kernels(self.kernels, self.device, self.dtype), function
        if self.graph != "none":
            if why := GraphBackend(self.graph).unsupported_reason(self.device):
                raise UnsupportedError(why)
            run = Graph(function, GraphBackend(self.graph), lambda: Dump(None, name))
        exact = function(Kernels(), *_widened(inputs))
        result = self._judge(lambda: run(kernels, *inputs), lambda: function(Kernels(), *inputs), exact)
        return result | {"kernels": kernels.name, "declined": sorted(kernels.declined)}

    def quantized(self, mode: str) -> dict[str, Any]:
        """Tests a quantised layer, with and without a GELU, against a float64 run on its dequantised weight."""
        kernels, format = select_kernels(self.kernels, self.device, self.dtype), FORMATS[mode]
        x, layer, weight = cases.quantized(format, self.device, self.dtype)

        def ours() -> list[Tensor]:
            return [layer.multiply(kernels, layer.prepare(kernels, [x]), gelu, x) for gelu in (None, "tanh")]

        def plain(x: Tensor, weight: Tensor, bias: Any) -> list[Tensor]:
            return [Kernels().linear([x], weight, bias, gelu) for gelu in (None, "tanh")]

        stock = functools.partial(plain, x, weight.to(self.dtype).to(self.device), layer.bias)
        exact = plain(*_widened([x, weight, layer.bias]))
        result = self._judge(ours, stock, exact, least=_ACTIVATION_TOLERANCE * format.rounds_activations)
        return result | {"kernels": kernels.name, "declined": sorted(kernels.declined)}

    def has_quantized(self, mode: str) -> bool:
        try:
            FORMATS[mode].require(select_kernels(self.kernels, self.device, self.dtype), self.dtype)
        except UnsupportedError:
            return False
        return self.graph == "none"

    def sparse(self) -> dict[str, Any]:
        kernels = select_sparse_kernels(self.kernels, self.device, self.dtype)
        blocks, plain = cases.sparse_blocks(self.device, self.dtype), SparseKernels().block_attention
        exact = plain(_widened(blocks), cases.SCALE)
        result = self._judge(
            lambda: kernels.block_attention(blocks, cases.SCALE), lambda: plain(blocks, cases.SCALE), exact
        )
        return result | {"kernels": kernels.name, "declined": []}

    def autotune(self, name: str) -> dict[str, Any]:
        """Times the candidates for that shape of attention, and keeps the times for later requests."""
        kernels = select_kernels(self.kernels, self.device, self.dtype)
        autotune, shape = KernelAutotuner(kernels, self.device), (3, 1, *cases.autotunes(self.device)[name], 128)
        autotune.enter("attention", *torch.randn(shape, dtype=self.dtype).to(self.device), None, cases.SCALE)
        times_file(kernels, self.device, self.dtype).add(autotune.times)
        result: dict[str, Any] = {"passed": True, "error": None, "tolerance": None}  # other cases judge the default
        result |= {"kernels": kernels.name, "declined": autotune.problems}
        for key, times in autotune.times.items():
            fastest = fastest_kernels(autotune.times).get(key, DEFAULT)
            result |= {"winner": fastest, "ms": 1000 * times[fastest], "race": describe(key, times)}
        return result

    def has_candidates(self) -> bool:
        kernels = select_kernels(self.kernels, self.device, self.dtype)
        return self.graph == "none" and "attention" in kernels.by_operator

    def has_sparse(self) -> bool:
        try:
            return self.graph == "none" and bool(select_sparse_kernels(self.kernels, self.device, self.dtype))
        except UnsupportedError:
            return False

    def block(self, name: str) -> dict[str, Any]:
        stock, inputs = cases.block(name, self.device, self.dtype)
        # diffusers' RMSNorm calls torch_npu even for CPU tensors. This process is ours, so it may be told not to.
        detect, normalization.is_torch_npu_available = normalization.is_torch_npu_available, lambda: False
        try:
            exact = copy.deepcopy(stock).cpu().double()(*_widened(inputs))
        finally:
            normalization.is_torch_npu_available = detect
        ours = accelerate(copy.deepcopy(stock), graph=self.graph, kernels=self.kernels, gelu="exact", verify=False)
        return self._judge(lambda: ours(*inputs), lambda: stock(*inputs), exact)

    def vae(self, name: str) -> dict[str, Any]:
        stock = random_weights(cases.VAES[name], self.device, self.dtype)
        (latent,) = decode_inputs(stock, 32, 32, frames=2).values()
        exact = copy.deepcopy(stock).cpu().double().decode(_widened(latent)).sample
        ours = accelerate(copy.deepcopy(stock), kernels=self.kernels, verify=False)
        return self._judge(lambda: ours.decode(latent).sample, lambda: stock.decode(latent).sample, exact, is_vae=True)


@torch.no_grad()
def main(device_flag: str, dtype_flag: str, kernels: str, graph: str) -> None:
    warnings.simplefilter("error", FallbackWarning)  # or another path would pass in this one's name
    device = pick_device(device_flag)
    dtype = pick_dtype(device) if dtype_flag == "auto" else getattr(torch, dtype_flag)
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    trial = _Trial(device, dtype, kernels, graph)
    runs = {name: functools.partial(trial.operator, name) for name in cases.OPERATORS}
    runs |= {mode: functools.partial(trial.quantized, mode) for mode in FORMATS if trial.has_quantized(mode)}
    runs |= {"sparse attention": functools.partial(trial.sparse)} if trial.has_sparse() else {}
    runs |= {
        name: functools.partial(trial.autotune, name) for name in cases.autotunes(device) if trial.has_candidates()
    }
    runs |= {name: functools.partial(trial.block, name) for name in cases.BLOCKS}
    runs |= {name: functools.partial(trial.vae, name) for name in cases.VAES if graph == "none"}  # never compiled
    send({"measured_on": device_name(device), "dtype": dtype_name(dtype), "cases": list(runs)})
    for name, run in runs.items():
        try:
            send({"name": name, **run()})
        except Exception as error:
            send({"name": name, "passed": False, "problem": f"{type(error).__name__}: {one_line(error)}"})
