"""The attention kernels of torch_npu, and the forms of a mask that they take."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .reference import NO_KEYS, TORCH, Mask
from .registry import register

# The attention operators default to a window, which for npu_prompt_flash_attention makes any mask causal.
_NO_WINDOW = 2**31 - 1
_INFER, _FUSION, _PROMPT = "npu_fused_infer_attention_score", "npu_fusion_attention", "npu_prompt_flash_attention"
_LARGEST_MASK = 2**28  # bytes. The kernels take a padding mask only with a row for each query
_LOWEST_BIAS = -3e4  # before scaling. It leaves a key no weight, and fits float16
_npu = partial(register, device="npu")


def _is_over_keys(mask: Tensor) -> bool:
    return mask.shape[1] == 1 and mask.shape[2] == 1


@_npu("prepare_mask", name="npu attention mask", is_candidate=False)
def _prepare_mask(k: Any, mask: Tensor, like: Tensor, queries: int, keys: int) -> Mask:
    kept = TORCH.prepare_mask(mask, like, queries, keys).sdpa
    if kept.dtype != torch.bool:  # telling 0/-inf from a soft bias would take a host sync
        return Mask(kept if _is_over_keys(kept) else kept.to(like.dtype))
    if _is_over_keys(kept) and kept.shape[0] * queries * keys > _LARGEST_MASK:
        return Mask(kept)
    # A query with no key gives zeros in SDPA and is undefined here: let it attend, and zero it afterwards.
    has_keys = kept.any(-1, keepdim=True)
    excluded = ~kept & has_keys
    heads = kept.shape[1]
    batch = kept.shape[0] if heads == 1 else like.shape[0]
    return Mask(kept, excluded.expand(batch, heads, queries, keys).contiguous(), ~has_keys.transpose(1, 2))


def _attends(k: Any, operator: str, query: Tensor, key: Tensor, mask: Mask | None) -> bool:
    """Whether the call is within that operator's documented limits."""
    batch, queries, heads, head_size = query.shape
    if operator not in k.vendor_operators or heads > 256 or (mask is not None and mask.excluded is None):
        return False
    if operator == _FUSION:
        return head_size <= 768 and max(queries, key.shape[1]) <= 1_000_000
    infers = query.dtype != torch.float32 and head_size <= 512 and head_size % 16 == 0
    infers = infers and heads * head_size < 65535 and (mask is None or mask.sdpa.shape[1] == 1)
    return infers and (operator == _INFER or (batch <= 128 and max(queries, key.shape[1]) <= 65535))


def _call(k: Any, operator: str, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, **settings: Any) -> Any:
    """Calls a vendor attention operator, and returns its results: the output first, with tokens before heads.

    `input_layout` is the layout that the operator itself is given.
    """
    settings["head_num" if operator == _FUSION else "num_heads"] = query.shape[2]
    if is_heads_first := settings["input_layout"] == "BNSD":
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    qkv, excluded = (query.contiguous(), key.contiguous(), value.contiguous()), None if mask is None else mask.excluded
    results = getattr(k.npu, operator)(*qkv, atten_mask=excluded, **settings)
    out, *rest = [results] if operator == _PROMPT else results
    return out.transpose(1, 2) if is_heads_first else out, *rest


def _attention(
    operator: str, heads_first: bool, k: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float
) -> Any:
    if not _attends(k, operator, query, key, mask):
        return None
    # A kernel that was chosen before this one may have left its results so.
    heads_first = heads_first or (bool(k.chosen) and not key.is_contiguous() and key.transpose(1, 2).is_contiguous())
    settings = {"scale_value": scale, "pre_tokens": _NO_WINDOW, "next_tokens": _NO_WINDOW}
    settings = settings if operator == _PROMPT else {"scale": scale}
    out = _call(k, operator, query, key, value, mask, input_layout="BNSD" if heads_first else "BSND", **settings)[0]
    return out if mask is None else out.masked_fill(mask.empty_rows, 0)


def _attention_with_lse(
    operator: str, k: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float
) -> tuple[Tensor, Tensor] | None:
    if not _attends(k, operator, query, key, mask):
        return None
    if operator == _INFER:
        out, lse = _call(k, operator, query, key, value, mask, input_layout="BSND", scale=scale, softmax_lse_flag=True)
    else:  # its statistics come eight times over
        out, top, total, *_ = _call(k, operator, query, key, value, mask, input_layout="BSND", scale=scale)
        lse = top[..., :1] + total[..., :1].log()
    lse = lse.transpose(1, 2)
    if mask is None:
        return out, lse
    return out.masked_fill(mask.empty_rows, 0), lse.masked_fill(mask.empty_rows, NO_KEYS)


def _with_key_bias(with_lse: bool, k: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float) -> Any:
    """Attends with a mask over the keys as further channels of the heads, where the kernels take no such mask."""
    if mask is None or mask.excluded is not None or not _is_over_keys(mask.sdpa) or scale <= 0:
        return None
    bias = mask.sdpa.permute(0, 3, 1, 2)
    bias = torch.where(bias, 0.0, -math.inf).float() if bias.dtype == torch.bool else bias.float()
    top = bias.max(1, keepdim=True).values
    is_empty = top == -math.inf
    top = top.masked_fill(is_empty, 0)
    column = ((bias - top) / scale).clamp_min(_LOWEST_BIAS)
    wider, size = k.with_bias_channels(query, key, value, torch.ones_like(top), column), query.shape[-1]
    if not with_lse:
        return k.attention(*wider, None, scale)[..., :size].masked_fill(is_empty, 0)
    out, lse = k.attention_with_lse(*wider, None, scale)
    return out[..., :size].masked_fill(is_empty, 0), (lse + top).masked_fill(is_empty, NO_KEYS)


_npu("attention", name="npu attention bias", is_candidate=False)(partial(_with_key_bias, False))
_npu("attention_with_lse", name="npu attention bias", is_candidate=False)(partial(_with_key_bias, True))
for _operator in (_INFER, _FUSION, _PROMPT):
    _npu("attention", name=_operator)(partial(_attention, _operator, False))
    _npu("attention", name=f"{_operator}, BNSD", is_default=False)(partial(_attention, _operator, True))
for _operator in (_INFER, _FUSION):
    _npu("attention_with_lse", name=_operator)(partial(_attention_with_lse, _operator))


# These two only tell the report that no kernel above took the call.
@_npu("attention", name="npu attention mask", is_candidate=False)
def _decline_attention(k: Any, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> None:
    is_additive = mask is not None and mask.sdpa.is_floating_point()
    why = (
        "the mask is additive, and differs by query or head"
        if is_additive
        else "no fused kernel takes this dtype, shape or mask"
    )
    k.decline("Attention", why)


@_npu("attention_with_lse", name="npu attention mask", is_candidate=False)
def _decline_lse(k: Any, *arguments: Any) -> None:
    k.decline("Ring attention", "no fused kernel gives the log-sum-exp for this chip, dtype or mask")
