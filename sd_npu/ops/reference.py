"""The operators in plain torch. They define the results; each device's class overrides what it does better.

Activations are (batch, tokens, width), and attention inputs (batch, tokens, heads, head size).
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import OptionError

GeluForm = Literal["none", "tanh", "fast"]
RopeMode = Literal["interleaved", "half"]
FAST_GELU_SLOPE = 1.702


class RopeTables(NamedTuple):
    """Real tables shaped (1 or batch, tokens, 1, head size)."""

    cos: Tensor
    sin: Tensor


class Mask(NamedTuple):
    """An attention mask in the forms that the kernels take, so that it is converted once for all blocks."""

    sdpa: Tensor
    excluded: Tensor | None = None
    empty_rows: Tensor | None = None


def join(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def per_token(modulation: Tensor, x: Tensor) -> Tensor:
    return modulation.unsqueeze(1) if modulation.ndim == 2 and x.ndim == 3 else modulation


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Kernels:
    name = "torch"
    prefers_fast_gelu = False

    def __init__(self, fallback: str | None = None) -> None:
        # Why these stand in for faster kernels that the device could have had.
        self.fallback = fallback
        # Why an operator ran on plain torch although the device has kernels of its own. Shown in the report.
        self.declined: set[str] = set()

    def linear(self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None, gelu: GeluForm | None) -> Tensor:
        """A linear layer on the concatenation of `inputs`, with an optional GELU after it."""
        out = F.linear(join(inputs, -1).contiguous(), weight, bias)
        return out if gelu is None else self.gelu(out, gelu)

    def gelu(self, x: Tensor, form: GeluForm) -> Tensor:
        if form == "fast":
            return x * torch.sigmoid(FAST_GELU_SLOPE * x)
        return F.gelu(x, approximate=form)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        if weight is None or weight.dtype == x.dtype:
            return F.rms_norm(x, x.shape[-1:], weight, eps)
        return (F.rms_norm(x.to(_at_least_fp32(x.dtype)), x.shape[-1:], None, eps) * weight).to(x.dtype)

    def ada_layer_norm(self, x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
        width = x.shape[-1]
        if scale.numel() == shift.numel() == width and scale.dtype == shift.dtype == x.dtype:
            # One modulation for all rows is LayerNorm's own weight and bias: a single pass over x.
            return F.layer_norm(x, (width,), 1 + scale.reshape(width), shift.reshape(width), eps)
        return torch.addcmul(per_token(shift, x), F.layer_norm(x, (width,), eps=eps), 1 + per_token(scale, x))

    def gated_residual(self, residual: Tensor, gate: Tensor, x: Tensor) -> Tensor:
        return torch.addcmul(residual, per_token(gate, x), x)

    def modulation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """For a model that modulates in float32 whatever its stream's dtype. A compiler fuses the casts away."""
        return _at_least_fp32(dtype)

    def table_dtype(self, dtype: torch.dtype, mode: RopeMode) -> torch.dtype:
        return _at_least_fp32(dtype)

    def rope_tables(self, cos: Tensor, sin: Tensor, like: Tensor, mode: RopeMode) -> RopeTables:
        """From tables shaped (tokens, head size) or (batch, tokens, head size)."""
        dtype = self.table_dtype(like.dtype, mode)
        shape = (-1, cos.shape[-2], 1, cos.shape[-1])
        # Cast before moving, so that float64 never reaches the device.
        return RopeTables(*(table.to(dtype).to(like.device).reshape(shape).contiguous() for table in (cos, sin)))

    def rope(self, x: Tensor, tables: RopeTables, mode: RopeMode) -> Tensor:
        wide = x.to(_at_least_fp32(x.dtype))
        if mode == "interleaved":
            first, second = wide.unflatten(-1, (-1, 2)).unbind(-1)
            turned = torch.stack([-second, first], -1).flatten(-2)
        else:
            first, second = wide.chunk(2, -1)
            turned = torch.cat([-second, first], -1)
        return torch.addcmul(wide * tables.cos, turned, tables.sin).to(x.dtype)

    def norm_rope(
        self,
        streams: Sequence[Tensor],
        weights: Sequence[Tensor | None],
        eps: float,
        tables: RopeTables | None,
        mode: RopeMode,
    ) -> Tensor:
        """RMSNorm each stream with its own weight, join them along the tokens, and rotate."""
        x = join([self.rms_norm(stream, weight, eps) for stream, weight in zip(streams, weights, strict=True)], 1)
        return x if tables is None else self.rope(x, tables, mode)

    def prepare_mask(self, mask: Tensor, like: Tensor, queries: int, keys: int) -> Mask:
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise OptionError(f"an attention mask must be bool (True keeps) or an additive float, not {mask.dtype}")
        if mask.shape == (like.shape[0], keys):  # diffusers' padding masks
            mask = mask[:, None, None]
        if mask.dtype not in (torch.bool, like.dtype):
            mask = mask.to(_at_least_fp32(like.dtype))
        return Mask(mask.to(like.device)[(None,) * (4 - mask.ndim)])

    def attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> Tensor:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        sdpa_mask = None if mask is None else mask.sdpa
        return F.scaled_dot_product_attention(query, key, value, sdpa_mask, scale=scale).transpose(1, 2)
