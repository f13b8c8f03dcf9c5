"""CUDA's kernels: the fp8 product, and the attention kernels that autotuning chooses from.

Norms, RoPE, GELU and quantising need none, as Inductor fuses their references.
"""

from functools import partial

import torch
from torch import Tensor

from .reference import GeluForm, Kernels, Mask, Quantized
from .registry import register

FP8_KERNEL = "scaled_mm"
_aten = torch.ops.aten


def _has_fp8(dtype: torch.dtype) -> bool:
    return torch.cuda.get_device_capability() >= (8, 9)


def _has_half_attention(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and torch.cuda.get_device_capability() >= (8, 0)


def _has_flash(dtype: torch.dtype) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and _has_half_attention(dtype)


def _has_cudnn(dtype: torch.dtype) -> bool:
    return (torch.backends.cudnn.version() or 0) >= 90000 and _has_half_attention(dtype)


_flash = partial(register, device="cuda", name="flash attention", suits=_has_flash)
_cudnn = partial(register, device="cuda", name="cuDNN attention", suits=_has_cudnn, is_default=False)


@register("fp8_linear", device="cuda", name=FP8_KERNEL, suits=_has_fp8)
def _fp8_linear(
    k: Kernels, x: Quantized, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: GeluForm | None,
    dtype: torch.dtype,
) -> Tensor | None:  # fmt: skip
    """Applies the scales and the bias in the product's epilogue. With a scale for each row, that writes bfloat16."""
    if x.values.shape[0] == 0:
        return None
    bias = None if bias is None else bias.to(torch.bfloat16)
    operands = x.values.contiguous(), weight.T, x.scales[:, None], scales[None]
    out = torch._scaled_mm(*operands, bias=bias, out_dtype=torch.bfloat16, use_fast_accum=True).to(dtype)
    return out if gelu is None else k.gelu(out, gelu)


def _heads_first(k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None) -> list[Tensor] | None:
    """The inputs as flash attention and cuDNN take them, or None for a call that they do not."""
    head_size, qkv = query.shape[-1], (query, key, value)
    if mask is not None or query.dtype != k.dtype or head_size % 8 or head_size > 128 or key.shape[1] < 2:
        return None
    return [(x if x.stride(-1) == 1 else x.contiguous()).transpose(1, 2) for x in qkv]


@_flash("attention_with_lse")
def _flash_with_lse(
    k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float
) -> tuple[Tensor, Tensor] | None:
    if (qkv := _heads_first(k, query, key, value, mask)) is None:
        return None
    out, lse, *_ = _aten._scaled_dot_product_flash_attention(*qkv, scale=scale)
    return out.transpose(1, 2), lse[..., None].transpose(1, 2)


@_flash("attention", is_default=False)
def _flash_attention(
    k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float
) -> Tensor | None:
    both = _flash_with_lse(k, query, key, value, mask, scale)
    return None if both is None else both[0]


@_cudnn("attention_with_lse")
def _cudnn_with_lse(
    k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float
) -> tuple[Tensor, Tensor] | None:
    if (qkv := _heads_first(k, query, key, value, mask)) is None:
        return None
    out, lse, *_ = _aten._scaled_dot_product_cudnn_attention(*qkv, None, True, scale=scale)
    return out.transpose(1, 2), lse.reshape(*out.shape[:3], 1).transpose(1, 2)  # releases differ in that last axis


@_cudnn("attention")
def _cudnn_attention(
    k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float
) -> Tensor | None:
    if (qkv := _heads_first(k, query, key, value, mask)) is None:
        return None
    return _aten._scaled_dot_product_cudnn_attention(*qkv, None, False, scale=scale)[0].transpose(1, 2)
