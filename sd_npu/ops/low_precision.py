"""Conversions to and from fp8, MXFP8 and packed int4, in plain torch. They define those layouts."""

import torch
from torch import Tensor

FLOAT8 = torch.float8_e4m3fn
MX_GROUP = 32  # values that share a power of two
_LARGEST, _LARGEST_EXPONENT = 448.0, 8


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The values in e4m3, and a float32 scale for each row."""
    rows = rows.float()
    scales = rows.abs().amax(-1).clamp_min(1e-30) / _LARGEST
    return (rows / scales[:, None]).clamp(-_LARGEST, _LARGEST).to(FLOAT8), scales


def _powers(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)[..., None]


def to_mxfp8(rows: Tensor, clips: bool = True) -> tuple[Tensor, Tensor]:
    """The values in e4m3, and uint8 exponents shaped (rows, width / 64, 2). A byte e stands for 2^(e - 127).

    With `clips`, the exponent is rounded down, as in the MX standard and on Ascend, and the largest values saturate.
    """
    groups = rows.float().unflatten(1, (-1, 2, MX_GROUP))
    largest = groups.abs().amax(-1) * (1 if clips else 2 ** (_LARGEST_EXPONENT + 1) / _LARGEST)
    exponents = ((largest.view(torch.int32) >> 23 & 255) - _LARGEST_EXPONENT).clamp_min(1)
    values = (groups / _powers(exponents)).clamp(-_LARGEST, _LARGEST)
    return values.flatten(1).to(FLOAT8), exponents.to(torch.uint8)


def from_mxfp8(values: Tensor, exponents: Tensor) -> Tensor:
    return (values.float().unflatten(1, (-1, 2, MX_GROUP)) * _powers(exponents)).flatten(1)


def widened_int4(values: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """The (outputs, inputs) weight, in the scales' dtype: (value + offset) * scale.

    `values` is int32 (inputs, outputs / 8), the first of eight in the lowest bits. The others are (groups, outputs).
    The result is a transposed view, so that values are read and written in order.
    """
    shifts = torch.arange(28, -1, -4, dtype=torch.int32, device=values.device)
    levels = (values[..., None] << shifts).bitwise_right_shift_(28).to(scales.dtype)
    grouped = levels.view(scales.shape[0], -1, scales.shape[1])
    return grouped.add_(offsets[:, None]).mul_(scales[:, None]).flatten(0, 1).T
