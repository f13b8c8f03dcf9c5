"""The int8 linear layer, and the test of whether it is close enough to its original."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import VerificationError
from ..families import parts
from ..families.stand_in import StandInLinear
from ..ops.reference import Kernels
from ..ops.selection import select_kernels
from ..options import KernelChoice
from . import weights

# Of a layer's output. Well-behaved layers are near 1%, or 2% with 7-bit activations.
ERROR_LIMIT = 0.05
_SAMPLED_TOKENS = 48
_BUFFERS = ("values", "scales", "rotation")


@dataclass
class Coding:
    """Shared by a layer and its shallow copies."""

    revision: tuple[int, int] | None = None  # of the weight that the buffers hold
    with_activations: bool = True
    kernels: KernelChoice = "auto"
    is_measured: bool = False  # while true, a call sets `error`
    error: float | None = None


class Int8Linear(StandInLinear):
    coding: Coding
    values: Tensor
    scales: Tensor
    rotation: Tensor

    @staticmethod
    def fits(layer: nn.Linear) -> bool:
        return all(x % weights.MULTIPLE == 0 and x <= weights.MAX_WIDTH for x in layer.weight.shape)

    def start(self, encoded: list[Tensor] | None = None) -> None:
        """`encoded` is what `parked` gave for this very weight."""
        self.coding = Coding()
        if encoded is not None:
            self._keep(*(x.to(self.anchor.device) for x in encoded))
            self.coding.revision = self.revision
            return
        self._keep(
            self.anchor.new_empty(self.out_features, self.in_features, dtype=torch.int8),
            self.anchor.new_empty(self.out_features, dtype=torch.float32),
            weights.rotation_for(self.in_features).to(self.anchor),
        )
        self.refresh()

    def parked(self) -> list[Tensor]:
        self.refresh()
        return [self._buffers[name].cpu() for name in _BUFFERS]  # type: ignore[union-attr]

    def _keep(self, *buffers: Tensor) -> None:
        # As Parameters: a captured graph copies every other input on each call.
        self._buffers.update({name: nn.Parameter(x, False) for name, x in zip(_BUFFERS, buffers, strict=True)})
        self._non_persistent_buffers_set.update(_BUFFERS)

    def refresh(self) -> None:
        """Catches up with a weight that was edited. In place, since captured graphs hold the addresses."""
        if self.kept.original is not None and self.coding.revision != self.revision:
            if not self.values.is_meta:
                with torch.inference_mode(self.values.is_inference()):
                    weights.encode(self.kept.original, self.rotation, self.values, self.scales)
            self.coding.revision = self.revision

    def free_original(self) -> None:
        self.refresh()
        self.kept.original = None

    def whole(self) -> Tensor:
        if self.kept.original is not None:
            return super().whole()
        return weights.decode(self.rotation, self.values, self.scales).to(self.anchor.dtype)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes + self.rotation.nbytes

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        scales = self.scales
        super()._apply(fn, recurse)
        self._keep(self.values, scales.to(self.values.device), self.rotation)  # the scales follow no cast
        return self

    def part(self, table: Any = None) -> parts.Int8Linear:
        self.refresh()
        return parts.Int8Linear(self.values, self.scales, self.rotation, self.bias, self.coding.with_activations)

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # rounding has no gradient
            return super().forward(input)
        kernels = select_kernels(self.coding.kernels, input.device, parts.product_dtype(input))
        output = self.part().alone(kernels, input)
        if self.coding.is_measured and input.numel():
            self._measure(kernels, input.flatten(0, -2), output.flatten(0, -2))
        return output

    def _measure(self, kernels: Kernels, x: Tensor, output: Tensor) -> None:
        """On a sample of the tokens. A large error is the layer's own only if plain torch makes it too."""
        sample = slice(None, None, math.ceil(len(x) / _SAMPLED_TOKENS))
        x = x[sample].float()
        with torch.autocast(x.device.type, enabled=False):
            pieces = (self.whole() if self.kept.original is None else self.kept.original).chunk(8)
            exact = torch.cat([F.linear(x, rows.to(x.device).float()) for rows in pieces], 1)
            want = exact if self.bias is None else exact + self.bias.float()
            if not want.to(output.dtype).isfinite().all():
                return

            def error_of(got: Tensor) -> float:
                rounding = torch.finfo(output.dtype).eps * want.norm()
                error = (((got.float() - want).norm() - rounding) / exact.norm().clamp_min(1e-30)).item()
                return math.inf if math.isnan(error) else error

            self.coding.error = error = error_of(output[sample])
            if error > ERROR_LIMIT:
                plain = Kernels()
                plain.activation_levels = kernels.activation_levels
                if error > 2 * (expected := error_of(self.part().alone(plain, x))) + 0.01:
                    raise VerificationError(
                        f"the {kernels.name} int8 kernels failed the first-call check: a layer was {error:.1%} off "
                        f"where int8 explains {expected:.1%}. Leave quantize off"
                    )
