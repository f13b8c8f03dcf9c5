"""CUDA's one kernel. For the other operators, torch's own and Inductor's serve."""

import torch
from torch import Tensor

from .reference import Kernels, Mask
from .registry import register


def _has_flash(dtype: torch.dtype) -> bool:
    is_half = dtype in (torch.bfloat16, torch.float16)
    return is_half and torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability()[0] >= 8


@register("attention_with_lse", device="cuda", name="flash attention", suits=_has_flash)
def _flash_with_lse(
    k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float
) -> tuple[Tensor, Tensor] | None:
    if mask is not None or query.dtype != k.dtype or query.shape[-1] % 8 or query.shape[-1] > 128:
        return None
    qkv = (x.transpose(1, 2) for x in (query, key, value))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(*qkv, scale=scale)
    return out.transpose(1, 2), lse[..., None].transpose(1, 2)
