"""Times a denoising step or a VAE decode of eager diffusers, torch.compile and sd_npu, on one set of weights."""

import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..api import accelerate, report
from ..compiler.static import warming
from ..devices.choice import dtype_name
from ..devices.runtime import device_name, require_alive, seconds_of
from ..errors import Error, one_line
from ..features.quantize.selection import block_layers
from ..interop.copies import hookless_copy
from ..models.spec import blocks_of, is_vae, spec_of
from ..ops.formats import FORMATS
from ..ops.reference import Kernels
from ..ops.selection import select_kernels
from ..options import ACCELERATE_ONLY, Options
from ..runtime.backend import Backend
from ..runtime.calls import first_float
from ..runtime.model_parts import ModelParts
from ..version import __version__
from .meters import ProductCounter, peak_bytes_of
from .metrics import relative_error

EAGER, COMPILED, OURS, BACKEND = "eager diffusers", "torch.compile", "sd_npu", "sd_npu.Backend"
TORCHAO = "torchao, compiled"


@dataclass
class _Contender:
    name: str
    model: nn.Module
    inputs: dict[str, Any]
    first_call: float = 0.0
    times: list[float] = field(default_factory=list)
    output: Any = None

    def step(self) -> None:
        self.output = run_step(self.model, self.inputs)


def run_step(model: Any, inputs: dict[str, Any]) -> Tensor:
    return first_float((model.decode if is_vae(type(model)) else model)(**inputs))  # type: ignore[return-value]


def with_compiled_blocks(model: Any) -> nn.Module:
    if is_vae(type(model)):
        model.decoder.compile(dynamic=False)  # static shapes are its best case
    elif getattr(spec_of(type(model)), "is_convolutional", False):
        model.compile(dynamic=False)
    else:
        for block in blocks_of(model):
            block.compile(dynamic=False)
    return model


def with_torchao(model: nn.Module, mode: str) -> nn.Module:
    """A compiled copy of `model`, in which torchao has quantised the layers that sd_npu would."""
    from torchao import quantization as ao

    config = {
        "int8": ao.Int8DynamicActivationInt8WeightConfig,
        "int8-weights": ao.Int8WeightOnlyConfig,
        "fp8": partial(ao.Float8DynamicActivationFloat8WeightConfig, granularity=ao.PerRow()),
    }[mode]
    layers = set(block_layers(ModelParts.within(model := copy.deepcopy(model)), FORMATS[mode]))
    ao.quantize_(model, config(set_inductor_config=False), lambda layer, _: layer in layers)
    return with_compiled_blocks(model)


def _compiler_start_up(device: torch.device) -> float:
    """The seconds that only a process's first compile pays. They are charged to each contender that compiles."""
    x = torch.ones(64, device=device)
    return seconds_of(lambda: torch.compile(lambda x: x.sin() + 1)(x), device)


def _product_rate(x: Tensor, weight: Tensor) -> float:
    """FLOP/s of one large linear layer, by the quicker of torch's kernel and ours."""
    both = (Kernels(), select_kernels("auto", x.device, x.dtype))
    seconds = min(seconds_of(partial(kernels.linear, [x], weight, None, None), x.device) for kernels in both * 2)
    return 2 * len(x) * weight.numel() / seconds


def first_step_inputs(pipe: Any, model: nn.Module, request: dict[str, Any]) -> dict[str, Any]:
    """What the pipeline gives the model in the first step of that request, by name."""

    class Caught(Exception):
        pass

    def catch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise Caught(dict(zip(spec_of(type(model)).parameters, args, strict=False)) | kwargs)  # type: ignore[union-attr]

    with model.register_forward_pre_hook(catch, with_kwargs=True):
        try:
            pipe(**request)
        except Caught as caught:
            return caught.args[0]
    raise Error(f"the pipeline did not call its {type(model).__name__}")


def _float64_output(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    wide = tree_map_only(Tensor, lambda x: x.cpu().double() if x.is_floating_point() else x.cpu(), inputs)
    return run_step(copy.deepcopy(model).cpu().double(), wide)


@torch.no_grad()
def run_benchmark(
    model: Any,
    inputs: dict[str, Any],
    options: Options,
    rounds: int,
    float64: bool,
    backend: bool,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    """Times the contenders, and returns values for `json.dumps`. `announce` is told of each stage as it starts."""
    device, spec = model.device, spec_of(type(model))
    convolves = spec is None or spec.is_convolutional  # then the linear layers are not where the time goes
    eager = _Contender(EAGER, model, inputs)
    compiled = _Contender(COMPILED, with_compiled_blocks(hookless_copy(model)), inputs)
    ours = _Contender(OURS, accelerate(hookless_copy(model), **vars(options)), inputs)
    contenders, skipped, start_up = [eager, compiled, ours], {}, 0.0

    announce(f"First call: {EAGER}")
    with ProductCounter() as counter:
        eager.first_call = seconds_of(eager.step, device)
    announce(f"First call: {COMPILED}")
    try:
        start_up = _compiler_start_up(device)
        compiled.first_call = start_up + seconds_of(compiled.step, device)
    except Exception as error:  # no compiler, or no Inductor for this device: the other two are still worth timing
        require_alive(device)
        contenders.remove(compiled)
        skipped[COMPILED] = one_line(error)
    announce(f"First call: {OURS}")
    with warming():  # as a server would, so on Ascend a graph is tried
        ours.first_call = seconds_of(ours.step, device)
    if report(ours.model).compiles:
        ours.first_call += start_up
    if options.quantize in ("int8", "int8-weights", "fp8"):  # torchao's int4 is for a few tokens on CUDA
        announce(f"First call: {TORCHAO}")
        try:
            peer = _Contender(TORCHAO, with_torchao(model, options.quantize), inputs)
            peer.first_call = start_up + seconds_of(peer.step, device)
            contenders.append(peer)
        except Exception as error:  # it is no dependency of ours
            require_alive(device)
            skipped[TORCHAO] = one_line(error)
    if backend:
        announce(f"First call: {BACKEND}")
        settings = {name: value for name, value in vars(options).items() if name not in ACCELERATE_ONLY}
        whole: Any = torch.compile(hookless_copy(model), backend=Backend(**settings), dynamic=False)
        contenders.append(patterns := _Contender(BACKEND, whole, inputs))
        patterns.first_call = start_up + seconds_of(patterns.step, device)

    weight = max(model.parameters(), key=Tensor.numel)
    if not convolves:  # a feed-forward's first layer
        layers = [x for block in blocks_of(model) for x in block.modules() if isinstance(x, nn.Linear)]
        weight = max(layers, key=lambda x: (x.out_features < 6 * x.in_features, x.out_features)).weight
    x = torch.randn(4096 if device.type != "cpu" else 768, weight.shape[1]).to(weight)
    rates = []
    for index in range(rounds):
        announce(f"Round {index + 1} of {rounds}")
        first = index % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            contender.times.append(seconds_of(contender.step, device))
        rates += [] if convolves else [_product_rate(x, weight)]

    announce("Memory and error")
    exact = _float64_output(model, inputs) if float64 else None

    def row(contender: _Contender) -> dict[str, Any]:
        step = statistics.median(contender.times)
        return {
            "name": contender.name,
            "step_s": step,
            "step_min_s": min(contender.times),
            "step_max_s": max(contender.times),
            "speedup": statistics.median(eager.times) / step,
            "first_call_s": contender.first_call,
            "peak_bytes": peak_bytes_of(contender.step, device),
            "error_vs_stock": relative_error(contender.output, eager.output),
            "error_vs_float64": None if exact is None else relative_error(contender.output, exact),
            "matmul_share": None if convolves else counter.flops / max(rates) / step,
        }

    return {
        "format_version": 1,
        "measured_on": device_name(device),
        "versions": {"sd_npu": __version__, "torch": torch.__version__, "diffusers": version("diffusers")},
        "dtype": dtype_name(weight.dtype),
        "rounds": rounds,
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "matmul_flops": None if convolves else counter.flops,
        "matmul_flops_per_s": max(rates, default=None),
        "results": [row(contender) for contender in contenders],
        "skipped": skipped,
        "report": report(ours.model).to_dict(),
    }
