"""Each device's kernels for sparse attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...devices import ascend
from ...options import KernelChoice
from .. import native
from ..native import sparse as native_sparse
from ..native.build import build_fallback
from ..reference import NO_KEYS, attention_and_lse, concat
from ..registry import register
from .kernels import BLOCK, GROUP, Blocks, SparseKernels, merged

_ASCEND_HEAD_SIZES, _ASCEND_HEADS = (64, 128), 256


def _with_head_size(blocks: Blocks, size: int) -> Blocks:
    """Pads the heads with zeros to that size. Zeros change no score, and the result's can be cut off."""
    names, lacking = ("query", "key", "value", "summary_keys", "summary_values"), size - blocks.query.shape[-1]
    return blocks._replace(**{name: F.pad(getattr(blocks, name), (0, lacking)) for name in names if lacking})


def _is_built(dtype: torch.dtype) -> bool:
    return native.can_build(dtype) and build_fallback(native_sparse.library, dtype) is None


@register("cluster", device="cpu", name="cpu cluster", suits=_is_built)
def _cluster(k: SparseKernels, features: Tensor) -> Tensor | None:
    return native_sparse.cluster(features, GROUP) if features.shape[-1] == native_sparse.FEATURES else None


@register("block_attention", device="cpu", name="cpu block attention", suits=_is_built)
def _on_cpu(k: SparseKernels, blocks: Blocks, scale: float) -> Tensor:
    size = blocks.query.shape[-1]
    return native_sparse.block_attention(*_with_head_size(blocks, size + -size % native.MULTIPLE), scale)[..., :size]


def _summaries_on_ascend(k: SparseKernels, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
    """Attention over the summaries, and its log-sum-exp.

    Blocks of queries pass for heads that share their keys, since a bias may be one row for each head.
    """
    shared, outputs, sums = (blocks.summary_keys[:, None], blocks.summary_values[:, None]), [], []
    queries = blocks.query.unflatten(1, (-1, BLOCK))
    for query, bias in zip(queries.split(_ASCEND_HEADS, 1), blocks.bias.split(_ASCEND_HEADS, 1), strict=True):
        settings = {"input_layout": "BNSD", "pse": bias[:, :, None].contiguous(), "scale": scale}
        out, top, total, *_ = k.npu.npu_fusion_attention(query.contiguous(), *shared, query.shape[1], **settings)
        outputs.append(out)
        sums.append(top[..., :1] + total[..., :1].log())
    return concat(outputs, 1).flatten(1, 2), concat(sums, 1).flatten(1, 2)


@register("block_attention", device="npu", name=ascend.BLOCK_SPARSE)
def _on_ascend(k: SparseKernels, blocks: Blocks, scale: float) -> Tensor:
    size = blocks.query.shape[-1]
    blocks = _with_head_size(blocks, min(x for x in _ASCEND_HEAD_SIZES if x >= size))
    # What a row with no block gives is not documented. It is lent the first, and that result is given no weight.
    is_empty = ~blocks.kept.any(-1, keepdim=True)
    kept = torch.cat([blocks.kept[..., :1] | is_empty, blocks.kept[..., 1:]], -1).to(torch.int8)
    # Every one of these differs from the operator's default.
    settings = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD", "num_key_value_heads": len(kept)}
    settings |= {"scale_value": scale, "inner_precise": 0, "softmax_lse_flag": 1}
    inputs = (x[None] for x in (blocks.query, blocks.key, blocks.value, kept))
    out, lse = k.npu.npu_block_sparse_attention(*inputs, [BLOCK, BLOCK], **settings)
    lse = lse[0].unflatten(1, (-1, BLOCK)).masked_fill(is_empty[..., None], NO_KEYS).flatten(1, 2)
    return merged(out[0], lse, *_summaries_on_ascend(k, blocks, scale))[..., :size]


@functools.cache
def _flex_attention(device: str) -> Callable[..., Any]:
    """FlexAttention, compiled on CUDA, since only then does it skip blocks.

    Uncompiled, it lets the tests run this path on a CPU.
    """
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True) if device == "cuda" else flex_attention


@register("block_attention", device="cuda", name="FlexAttention")
def _on_cuda(k: SparseKernels, blocks: Blocks, scale: float) -> Tensor:
    from torch.nn.attention.flex_attention import BlockMask

    size = blocks.query.shape[-1]
    blocks = _with_head_size(blocks, max(16, 1 << (size - 1).bit_length()))
    kept = blocks.kept[None]
    counts, numbers = kept.sum(-1, dtype=torch.int32), kept.byte().argsort(dim=-1, descending=True, stable=True).int()
    mask = BlockMask.from_kv_blocks(
        *(torch.zeros_like(counts), torch.zeros_like(numbers), counts, numbers),  # no block is kept in part
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda sample, head, row, column: kept[sample, head, row // BLOCK, column // BLOCK],
    )
    qkv = (x[None] for x in (blocks.query, blocks.key, blocks.value))
    out, lse = _flex_attention(kept.device.type)(*qkv, block_mask=mask, scale=scale, return_lse=True)
    query = blocks.query.unflatten(1, (-1, BLOCK))
    keys, values = (x[:, None].expand(-1, query.shape[1], -1, -1) for x in (blocks.summary_keys, blocks.summary_values))
    summed_up, summary_lse = attention_and_lse(query, keys, values, blocks.bias[:, :, None] * scale, scale)
    parts = out[0], lse[0, ..., None].clamp_min(NO_KEYS), summed_up.flatten(1, 2), summary_lse.flatten(1)[..., None]
    return merged(*parts)[..., :size]


def select_sparse_kernels(choice: KernelChoice, device: torch.device, dtype: torch.dtype) -> SparseKernels:
    if choice == "torch" or (choice == "auto" and device.type not in ("cpu", "cuda", "npu")):
        return SparseKernels()
    if choice == "ascend" or device.type == "npu":
        ascend.require_sparse(chip := ascend.current_chip(), dtype)
        return SparseKernels.resolve(f"ascend {chip.name}", "npu", dtype, chip=chip)
    if device.type == "cuda":
        return SparseKernels.resolve("FlexAttention", "cuda", dtype)
    if _is_built(dtype):
        return SparseKernels.resolve(f"cpu {native.instruction_set(dtype)}", "cpu", dtype)
    why = (
        build_fallback(native_sparse.library, dtype)
        if native.can_build(dtype)
        else f"This CPU has no kernel for {dtype}"
    )
    return SparseKernels(fallback=f"{why}. So sparse attention skips no work, and is slower than dense")


def largest_head(kernels: SparseKernels) -> float:
    return {"npu": max(_ASCEND_HEAD_SIZES), "cpu": native.MAX_HEAD_SIZE, "cuda": 256}.get(kernels.device, torch.inf)
