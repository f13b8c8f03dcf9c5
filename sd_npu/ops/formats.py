"""Weight formats: the tensors that stand for a linear layer's weight, and how to multiply by them.

What `encode` returns is all that a layer needs, and is the same on every device. So it is also the saved form.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices.ascend import laid_out, require_quantize
from .reference import GeluForm, Kernels, concat, widened_int4

Encoded = dict[str, Tensor]
# A larger group spreads outliers further, but on Ascend it is a larger matrix product.
_LARGEST_GROUP = 128
_CHUNKS = 32
_MULTIPLE = 16  # to which both widths are padded, for the kernels of Ascend and CUDA
_MIN_WIDTH, _MAX_WIDTH = 8, 65520  # a narrower layer would grow, and Ascend's kernels take no wider one
_INT4_GROUP = 64  # inputs that share a scale and an offset, which brings a weight to 4.5 bits
_REFITS = 3


def product_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


class WeightFormat(ABC):
    name: ClassVar[str]  # the value of `quantize` that selects it
    version: ClassVar[int]  # of what `encode` returns
    tensors: ClassVar[tuple[str, ...]]  # the keys of that
    float32_tensors: ClassVar[tuple[str, ...]] = ()  # those of them that follow no cast of the model
    rounds_activations: ClassVar[bool] = False
    bits: ClassVar[int]
    error_limit: ClassVar[float]  # of a layer's output, above which the layer is too sensitive
    step_up: ClassVar[str | None] = None  # the format that such a layer gets, in place of its weights

    @abstractmethod
    def fits(self, outputs: int, inputs: int) -> bool: ...

    @abstractmethod
    def require(self, kernels: Kernels, dtype: torch.dtype) -> None:
        """Raises if the device cannot multiply by this format."""

    @abstractmethod
    def encode(self, weight: Tensor, like: Tensor) -> Encoded:
        """Encodes a weight for a model with the device and dtype of `like`. The weight may be on the host."""

    def nbytes(self, outputs: int, inputs: int, dtype: torch.dtype) -> int:
        like = torch.empty(0, dtype=dtype, device="meta")
        return sum(x.nbytes for x in self.encode(like.new_empty(outputs, inputs), like).values())

    def saved(self, encoded: Encoded) -> Encoded:
        """The encoded tensors that a file holds."""
        return encoded

    def restored(self, saved: Encoded, inputs: int, like: Tensor) -> Encoded:
        """Rebuilds all encoded tensors from those that a file holds: the inverse of `saved`."""
        return saved

    def laid_out(self, encoded: Encoded, stays: bool) -> Encoded:
        """The same values, in the layout that their device multiplies fastest if they stay on it."""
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


def _padded(width: int, multiple: int = _MULTIPLE) -> int:
    return width + -width % multiple


class _Rotated(WeightFormat):
    """A format that rotates the weight first, to spread an outlier channel that would set the scale of the others.

    Activations take the same rotation, which therefore cancels in the product. It follows from the layer's width.
    """

    def fits(self, outputs: int, inputs: int) -> bool:
        return all(_MIN_WIDTH <= x <= _MAX_WIDTH for x in (outputs, inputs))

    def require(self, kernels: Kernels, dtype: torch.dtype) -> None:
        if kernels.chip is not None:
            require_quantize(kernels.chip, self.name, dtype)

    def saved(self, encoded: Encoded) -> Encoded:
        return {name: x for name, x in encoded.items() if name != "rotation"}

    def restored(self, saved: Encoded, inputs: int, like: Tensor) -> Encoded:
        return saved | {"rotation": _rotation_for(_padded(inputs)).to(like)}

    @staticmethod
    def _rotated_rows(weight: Tensor, like: Tensor, most: int) -> Iterator[tuple[slice, Tensor]]:
        """The padded weight in float32, on the model's device, in runs of about that many values."""
        matrix = _rotation_for(_padded(weight.shape[1])).to(like.device)
        matrix = matrix / matrix[0].square().sum()  # what makes the pair orthonormal
        count = _padded(math.ceil(most / weight.shape[1]))
        for start in () if like.is_meta else range(0, len(weight), count):
            rows = weight[start : start + count].to(like.device).float()
            rows = F.pad(rows, (0, -rows.shape[1] % _MULTIPLE, 0, -len(rows) % _MULTIPLE))
            yield slice(start, start + len(rows)), _rotated(rows, matrix)

    def prepare(self, kernels: Kernels, inputs: Sequence[Tensor], encoded: Encoded) -> Any:
        dtype = product_dtype(inputs[0])
        width = inputs[0].shape[-1] if len(inputs) == 1 else sum([x.shape[-1] for x in inputs])
        if missing := -width % _MULTIPLE:
            inputs = [F.pad(concat(inputs, -1), (0, missing))]
        prepare = kernels.quantize if self.rounds_activations else kernels.rotate
        cast = [inputs[0].to(dtype)] if len(inputs) == 1 else [x.to(dtype) for x in inputs]
        return prepare(cast, encoded["rotation"].to(dtype)), dtype

    def multiply(
        self, kernels: Kernels, prepared: Any, weight: "EncodedWeight", gelu: GeluForm | None, like: Tensor
    ) -> Tensor:
        (x, dtype), bias, padding = prepared, weight.bias, -weight.outputs % _MULTIPLE
        if bias is not None:
            bias = (F.pad(bias, (0, padding)) if padding else bias).to(dtype)
        out = self._product(kernels, x, weight.tensors, bias, gelu, dtype)
        out = out[:, : weight.outputs].contiguous() if padding else out
        return out.reshape(*like.shape[:-1], weight.outputs)

    @abstractmethod
    def _product(
        self, kernels: Kernels, x: Any, encoded: Encoded, bias: Tensor | None, gelu: GeluForm | None, dtype: torch.dtype
    ) -> Tensor: ...


def _values_at_once(weight: Tensor, like: Tensor) -> int:
    """How many of a weight's values to encode at once.

    Few enough that the float32 copies are smaller than what the layer gives up, or on a CPU stay in its cache.
    """
    return 2**19 if like.is_cpu else weight.numel() // _CHUNKS


class Int8Weights(_Rotated):
    """W8A16, with one scale for each output channel."""

    name, version, bits = "int8-weights", 1, 8
    tensors, float32_tensors = ("values", "scales", "rotation"), ("scales",)
    error_limit = 0.05  # well-behaved layers are near 1%, or 2% with 7-bit activations

    @torch.no_grad()
    def encode(self, weight: Tensor, like: Tensor) -> Encoded:
        values = like.new_empty(list(map(_padded, weight.shape)), dtype=torch.int8)
        scales = like.new_empty(len(values), dtype=torch.float32)
        for rows, rotated in self._rotated_rows(weight, like, _values_at_once(weight, like)):
            scale = rotated.abs().amax(1).clamp_min(1e-30) / 127
            if like.dtype != torch.float32:  # Ascend's weight-only kernel takes it in this dtype: round it up to that
                limits = torch.finfo(like.dtype)
                scale = (scale * (1 + limits.eps) + limits.tiny * limits.eps).to(like.dtype).float()
            values[rows].copy_(rotated.div_(scale[:, None]).round_())
            scales[rows].copy_(scale)
        return self.restored({"values": values, "scales": scales}, weight.shape[1], like)

    def decode(self, encoded: Encoded) -> Tensor:
        return _rotated(encoded["values"] * encoded["scales"][:, None], encoded["rotation"].float().T)

    def _product(
        self, kernels: Kernels, x: Any, encoded: Encoded, bias: Tensor | None, gelu: GeluForm | None, dtype: torch.dtype
    ) -> Tensor:
        operands = x, encoded["values"], encoded["scales"], bias, gelu
        return (
            kernels.int8_linear(*operands, dtype) if self.rounds_activations else kernels.int8_weight_linear(*operands)
        )


class Int8(Int8Weights):
    """W8A8: the tensors of `Int8Weights`, with activations quantised for each token as they come."""

    name, rounds_activations = "int8", True

    def laid_out(self, encoded: Encoded, stays: bool) -> Encoded:
        return encoded | {"values": laid_out(encoded["values"], stays)}


def _levels(groups: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return torch.addcdiv(-offset, groups, scale).round_().clamp_(-8, 7)


def _fitted_grid(groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each group's scale and offset, exact in `dtype`. Rounding and a least-squares fit of the two take turns."""
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps if dtype == torch.float16 else 1e-30
    low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
    scale, mean = ((high - low) / 15.5).clamp_min(least), groups.mean(-1, keepdim=True)
    offset, centred = (low + high) / (2 * scale) + 0.5, groups - mean
    for _ in range(_REFITS):
        levels = _levels(groups, scale, offset)
        middle = levels.mean(-1, keepdim=True)
        spread = levels.sub_(middle).square().sum(-1, keepdim=True)
        slope = levels.mul_(centred).sum(-1, keepdim=True) / spread.clamp_min(1)
        scale = torch.where(spread > 0, slope.clamp_min(least), scale)
        offset = mean / scale - middle
    return scale.to(dtype).float(), offset.to(dtype).float()


class Int4Weights(_Rotated):
    """W4A16, with a scale and an offset for each group of inputs. `widened_int4` has the layout, which is Ascend's."""

    name, version, bits = "int4-weights", 1, 4
    tensors = ("values", "scales", "offsets", "rotation")
    error_limit, step_up = 0.12, "int8-weights"  # well-behaved layers are near 8%

    def fits(self, outputs: int, inputs: int) -> bool:
        return super().fits(outputs, _padded(inputs, _INT4_GROUP)) and inputs >= _INT4_GROUP // 2

    @torch.no_grad()
    def encode(self, weight: Tensor, like: Tensor) -> Encoded:
        outputs, inputs = _padded(len(weight)), _padded(weight.shape[1], _INT4_GROUP)
        group = min(_INT4_GROUP, inputs // 2)  # Ascend's kernel takes no single group
        dtype = like.dtype if like.itemsize == 2 else torch.bfloat16
        values = like.new_empty(inputs, outputs // 8, dtype=torch.int32)
        scales, offsets = (like.new_empty(inputs // group, outputs, dtype=dtype) for _ in range(2))
        for rows, rotated in self._rotated_rows(weight, like, _values_at_once(weight, like)):
            groups = F.pad(rotated, (0, inputs - rotated.shape[1])).unflatten(1, (-1, group))
            scale, offset = _fitted_grid(groups, dtype)
            nibbles = _levels(groups, scale, offset).remainder_(16).flatten(1)
            pairs = nibbles[::2].add(nibbles[1::2], alpha=16).to(torch.uint8)
            values[:, rows.start // 8 : rows.stop // 8] = pairs.T.contiguous().view(torch.int32)
            scales[:, rows], offsets[:, rows] = scale[..., 0].T, offset[..., 0].T
        return self.restored({"values": values, "scales": scales, "offsets": offsets}, weight.shape[1], like)

    def restored(self, saved: Encoded, inputs: int, like: Tensor) -> Encoded:
        grid = {name: saved[name].to(like.dtype) for name in ("scales", "offsets") if like.itemsize == 2}
        return super().restored(saved | grid, inputs, like)

    def decode(self, encoded: Encoded) -> Tensor:
        rotated = widened_int4(encoded["values"], encoded["scales"].float(), encoded["offsets"].float())
        return _rotated(rotated, encoded["rotation"].float().T)

    def _product(
        self, kernels: Kernels, x: Any, encoded: Encoded, bias: Tensor | None, gelu: GeluForm | None, dtype: torch.dtype
    ) -> Tensor:
        if missing := encoded["values"].shape[0] - x.shape[1]:
            x = F.pad(x, (0, missing))
        grid = encoded["scales"].to(dtype), encoded["offsets"].to(dtype)
        return kernels.int4_weight_linear(x, encoded["values"], *grid, bias, gelu)


FORMATS: dict[str, WeightFormat] = {x.name: x for x in (Int8(), Int8Weights(), Int4Weights())}
