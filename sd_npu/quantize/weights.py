"""The int8 form of a weight: rotated, with one scale for each output channel.

A rotation spreads an outlier channel over its group, so that it no longer sets the scale of all the others. Activations
take the same rotation, which therefore cancels in the product.
"""

import math

import torch
from torch import Tensor

# A larger group spreads outliers further, but on Ascend it is a larger matrix product.
_LARGEST_GROUP = 128
_CHUNKS = 32  # so that the float32 copies are smaller than what the layer has just given up
MULTIPLE = 16  # of both widths
MAX_WIDTH = 65535  # of Ascend's kernels


def rotation_for(width: int) -> Tensor:
    """Sylvester's Hadamard matrix, with its rows' signs mixed. Its entries are exact in every dtype."""
    size = math.gcd(width, _LARGEST_GROUP)
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    # Plain, it would gather a common mean, such as GELU's, in one channel. These signs have a flat spectrum.
    signs = matrix.new_tensor([(-1) ** (row & row >> 1 & 0x55).bit_count() for row in range(size)])
    return signs[:, None] * matrix / 2 ** (size.bit_length() // 2)


def _rotated(rows: Tensor, matrix: Tensor) -> Tensor:
    with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
        return (rows.unflatten(1, (-1, len(matrix))) @ matrix).flatten(1)


@torch.no_grad()
def encode(weight: Tensor, rotation: Tensor, values: Tensor, scales: Tensor) -> None:
    """Fills `values` and `scales` on their device, from a weight that may be on the host."""
    matrix = rotation.float()
    matrix = matrix / matrix[0].square().sum()  # what makes the pair orthonormal
    for rows, their_values, their_scales in zip(*(x.chunk(_CHUNKS) for x in (weight, values, scales)), strict=True):
        rotated = _rotated(rows.to(values.device).float(), matrix)
        scale = rotated.abs().amax(1).clamp_min(1e-30) / 127
        if rotation.dtype != torch.float32:  # Ascend's weight-only kernel takes it in this dtype: round it up to that
            limits = torch.finfo(rotation.dtype)
            scale = (scale * (1 + limits.eps) + limits.tiny * limits.eps).to(rotation.dtype).float()
        their_values.copy_(rotated.div_(scale[:, None]).round_())
        their_scales.copy_(scale)


def decode(rotation: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    return _rotated(values * scales[:, None], rotation.float().T)
