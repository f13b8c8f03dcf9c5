"""Weight formats: the tensors that stand for a linear layer's weight, and how to multiply by them.

What `encode` returns is all that a layer needs, and is the same on every device. So it is also the saved form.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices.ascend import as_fractal, require_int8
from .reference import GeluForm, Kernels, concat

Encoded = dict[str, Tensor]
# A larger group spreads outliers further, but on Ascend it is a larger matrix product.
_LARGEST_GROUP = 128
_CHUNKS = 32  # so that the float32 copies are smaller than what the layer has just given up
_MULTIPLE = 16  # to which both widths are padded, for the kernels of Ascend and CUDA
_MIN_WIDTH, _MAX_WIDTH = 8, 65520  # a narrower layer would grow, and Ascend's kernels take no wider one


def product_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


class WeightFormat(ABC):
    name: ClassVar[str]  # the value of `quantize` that selects it
    version: ClassVar[int]  # of what `encode` returns
    tensors: ClassVar[tuple[str, ...]]  # the keys of that
    float32_tensors: ClassVar[tuple[str, ...]] = ()  # those of them that follow no cast of the model
    rounds_activations: ClassVar[bool] = False

    @abstractmethod
    def fits(self, outputs: int, inputs: int) -> bool: ...

    @abstractmethod
    def require(self, kernels: Kernels, dtype: torch.dtype) -> None:
        """Raises if the device cannot multiply by this format."""

    @abstractmethod
    def encode(self, weight: Tensor, like: Tensor) -> Encoded:
        """For a model with the device and dtype of `like`. The weight may be on the host."""

    def laid_out(self, encoded: Encoded) -> Encoded:
        """The same values, in the layout that their device multiplies fastest."""
        return encoded

    @abstractmethod
    def decode(self, encoded: Encoded) -> Tensor:
        """The weight, in float32. A format may have padded it with zeros."""

    @abstractmethod
    def prepare(self, kernels: Kernels, inputs: Sequence[Tensor], encoded: Encoded) -> Any:
        """The concatenation of `inputs`, in the form that `multiply` takes. Layers with one input can share it."""

    @abstractmethod
    def multiply(
        self, kernels: Kernels, prepared: Any, weight: "EncodedWeight", gelu: GeluForm | None, like: Tensor
    ) -> Tensor:
        """The layer's output, with an optional GELU after it. `like` is one of the inputs."""


@dataclass(frozen=True)
class EncodedWeight:
    """All that a quantised layer computes with."""

    format: WeightFormat
    tensors: Encoded
    bias: Tensor | None
    outputs: int

    def prepare(self, kernels: Kernels, inputs: Sequence[Tensor]) -> Any:
        return self.format.prepare(kernels, inputs, self.tensors)

    def multiply(self, kernels: Kernels, prepared: Any, gelu: GeluForm | None, like: Tensor) -> Tensor:
        return self.format.multiply(kernels, prepared, self, gelu, like)

    def linear(self, kernels: Kernels, x: Tensor) -> Tensor:
        return self.multiply(kernels, self.prepare(kernels, [x]), None, x)


def _rotation_for(width: int) -> Tensor:
    """Sylvester's Hadamard matrix, with its rows' signs mixed. Its entries are exact in every dtype."""
    matrix, signs = (torch.ones(shape, dtype=torch.float32, device="cpu") for shape in ((1, 1), (1,)))
    size = math.gcd(width, _LARGEST_GROUP)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    # Unmixed, it would gather a common mean, such as GELU's, in one channel. These signs have a flat spectrum.
    while len(signs) < size:
        signs = torch.kron(signs.new_tensor([1, 1, 1, -1]), signs)
    return signs[:size, None] * matrix / 2 ** (size.bit_length() // 2)


def _rotated(rows: Tensor, matrix: Tensor) -> Tensor:
    with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
        return (rows.unflatten(1, (-1, len(matrix))) @ matrix).flatten(1)


class Int8Weights(WeightFormat):
    """W8A16: the weight is rotated, and has one scale for each output channel.

    A rotation spreads an outlier channel over its group, so that it no longer sets the scale of all the others.
    Activations take the same rotation, which therefore cancels in the product.
    """

    name, version = "int8-weights", 1
    tensors, float32_tensors = ("values", "scales", "rotation"), ("scales",)

    def fits(self, outputs: int, inputs: int) -> bool:
        return all(_MIN_WIDTH <= x <= _MAX_WIDTH for x in (outputs, inputs))

    def require(self, kernels: Kernels, dtype: torch.dtype) -> None:
        if kernels.chip is not None:
            require_int8(kernels.chip, self.name, dtype)

    @torch.no_grad()
    def encode(self, weight: Tensor, like: Tensor) -> Encoded:
        if any(missing := [-width % _MULTIPLE for width in weight.shape]):
            weight = F.pad(weight, (0, missing[1], 0, missing[0]))
        values = like.new_empty(weight.shape, dtype=torch.int8)
        scales, rotation = like.new_empty(len(weight), dtype=torch.float32), _rotation_for(weight.shape[1]).to(like)
        matrix = rotation.float()
        matrix = matrix / matrix[0].square().sum()  # what makes the pair orthonormal
        chunks = () if like.is_meta else zip(*(x.chunk(_CHUNKS) for x in (weight, values, scales)), strict=True)
        for rows, their_values, their_scales in chunks:
            rotated = _rotated(rows.to(like.device).float(), matrix)
            scale = rotated.abs().amax(1).clamp_min(1e-30) / 127
            if like.dtype != torch.float32:  # Ascend's weight-only kernel takes it in this dtype: round it up to that
                limits = torch.finfo(like.dtype)
                scale = (scale * (1 + limits.eps) + limits.tiny * limits.eps).to(like.dtype).float()
            their_values.copy_(rotated.div_(scale[:, None]).round_())
            their_scales.copy_(scale)
        return {"values": values, "scales": scales, "rotation": rotation}

    def decode(self, encoded: Encoded) -> Tensor:
        return _rotated(encoded["values"] * encoded["scales"][:, None], encoded["rotation"].float().T)

    def prepare(self, kernels: Kernels, inputs: Sequence[Tensor], encoded: Encoded) -> Any:
        dtype = product_dtype(inputs[0])
        width = inputs[0].shape[-1] if len(inputs) == 1 else sum([x.shape[-1] for x in inputs])
        if missing := encoded["values"].shape[1] - width:
            inputs = [F.pad(concat(inputs, -1), (0, missing))]
        prepare = kernels.quantize if self.rounds_activations else kernels.rotate
        return prepare([x.to(dtype) for x in inputs], encoded["rotation"].to(dtype))

    def multiply(
        self, kernels: Kernels, prepared: Any, weight: "EncodedWeight", gelu: GeluForm | None, like: Tensor
    ) -> Tensor:
        dtype, values, bias = product_dtype(like), weight.tensors["values"], weight.bias
        padding = values.shape[0] - weight.outputs
        if bias is not None:
            bias = (F.pad(bias, (0, padding)) if padding else bias).to(dtype)
        operands = (prepared, values, weight.tensors["scales"], bias, gelu)
        out = (
            kernels.int8_linear(*operands, dtype) if self.rounds_activations else kernels.int8_weight_linear(*operands)
        )
        out = out[:, : weight.outputs].contiguous() if padding else out
        return out.reshape(*like.shape[:-1], weight.outputs)


class Int8(Int8Weights):
    """W8A8: the same tensors, with activations quantised for each token as they come."""

    name, rounds_activations = "int8", True

    def laid_out(self, encoded: Encoded) -> Encoded:
        return encoded | {"values": as_fractal(encoded["values"])}


FORMATS: dict[str, WeightFormat] = {x.name: x for x in (Int8(), Int8Weights())}
