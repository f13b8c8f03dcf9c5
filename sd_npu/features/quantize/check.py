"""Holds each quantised layer against its original, on a sample of the first input that it is given."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...blocks.host_linear import HostLinear, HostWeight
from ...devices.config import DeviceConfig
from ...ops.formats import EncodedWeight
from ...ops.reference import Kernels
from ...runtime.session import Session
from ...verify.checked_call import AllReduceMax, CallKey, CheckedCall
from ...verify.compare import reference_on
from ...verify.fallback import CheckPolicy
from .layer import QuantizedLinear, observer

_SAMPLED_TOKENS = 48


class _Sample:
    """A few tokens of a layer's input, with the original's result. It keeps tensors that offloading may take."""

    def __init__(self, layer: QuantizedLinear, x: Tensor) -> None:
        self.config, x = DeviceConfig.of(x), x.flatten(0, -2)
        self.x = x[:: math.ceil(len(x) / _SAMPLED_TOKENS)].clone()
        tensors = {name: tensor.detach() for name, tensor in layer.encoded().items()}
        self.bias = None if layer.bias is None else layer.bias.clone()
        self.weight = EncodedWeight(layer.format, tensors, self.bias, layer.out_features)
        weight = layer.dense_weight() if layer.host.original is None else layer.host.original
        with torch.autocast(x.device.type, enabled=False):
            self.product = torch.cat(
                [F.linear(self.x.float(), rows.to(x.device).float()) for rows in weight.chunk(8)], 1
            )

    def error(self, kernels: Kernels) -> float:
        """The quantised layer's relative error on the sample, beyond rounding and at most 1.

        It is 0 where the original overflows, which says nothing of the format.
        """
        got, want = (
            self.weight.linear(kernels, self.x),
            self.product if self.bias is None else self.product + self.bias.float(),
        )
        if not want.to(got.dtype).isfinite().all():
            return 0.0
        rounding = torch.finfo(got.dtype).eps * want.norm()
        error = (((got.float() - want).norm() - rounding) / self.product.norm().clamp_min(1e-30)).item()
        return 1.0 if math.isnan(error) else min(error, 1.0)


class LayerCheck:
    """The check of one block's layers."""

    def __init__(self, session: Session, all_reduce_max: AllReduceMax | None) -> None:
        self._session, self._all_reduce_max = session, all_reduce_max
        self._samples: dict[HostWeight, tuple[_Sample, float]] = {}  # by what a layer shares with its shallow copies

    def observing(self, run: Callable[[], Any]) -> Any:
        """Returns `run()`, and measures each quantised layer that it calls."""
        token = observer.set(self._observe)
        try:
            return run()
        finally:
            observer.reset(token)

    def _measure(self, layer: QuantizedLinear, x: Tensor) -> None:
        sample = _Sample(layer, x)
        self._samples[layer.host] = sample, sample.error(self._session.kernels(sample.config))

    def measure_again(self, layer: QuantizedLinear) -> None:
        """Measures the layer on the same sample, now that it has another format."""
        self._measure(layer, self._samples[layer.host][0].x)

    def _observe(self, layer: QuantizedLinear, x: Tensor, output: Tensor) -> Tensor:
        if layer.host not in self._samples and x.numel():
            self._measure(layer, x)
        is_off = layer.host in self._samples and self._samples[layer.host][1] > layer.format.error_limit
        return HostLinear.forward(layer, x).to(output.dtype) if is_off else output

    def _exceeds(self, layer: QuantizedLinear, error: float) -> bool:
        return (error if self._all_reduce_max is None else self._all_reduce_max([error])[0]) > layer.format.error_limit

    def is_sensitive(self, layer: QuantizedLinear) -> bool:
        """Whether the format itself loses too much of this layer. A kernel that is at fault falls back instead."""
        if layer.host not in self._samples:
            return False
        sample, error = self._samples[layer.host]
        if not self._exceeds(layer, error):
            return False
        return self._exceeds(layer, sample.error(self._verified_on(layer, sample)))

    def try_kernels(self, layer: QuantizedLinear, like: Tensor) -> None:
        """Checks the layer's kernels on made-up values, before any layer is called.

        An older CANN may lack an operator that this torch_npu has.
        """
        values = torch.arange(2 * layer.in_features, device=like.device, dtype=torch.float32).sin()
        self._verified_on(layer, _Sample(layer, values.view(2, -1).to(layer.placement.dtype)))

    def _verified_on(self, layer: QuantizedLinear, sample: _Sample) -> Kernels:
        """The kernels, without any that are wrong on this sample."""
        session, config = self._session, sample.config
        subject = f"the {{kernels}} {layer.format.label} kernels"
        policy = CheckPolicy(modules=math.inf, subject=subject)
        chain = session.chain("Quantised layers", config, layer.format.label, policy=policy)
        plain = chain.kernels.without(chain.kernels.suspects)
        references = [lambda: reference_on(lambda x: sample.weight.linear(plain, x), sample.x, torch.bfloat16)]
        chain.verify(
            CheckedCall(
                lambda k, _: sample.weight.linear(k, sample.x),
                lambda: None,
                references,
                CallKey(layer.host),
                all_reduce_max=self._all_reduce_max,
            )
        )
        return chain.kernels
