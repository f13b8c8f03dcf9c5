"""Each device's kernels for sparse attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ...devices import ascend
from ...options import KernelChoice
from .. import native
from ..cpu import has_products
from ..native import sparse as native_sparse
from ..native.build import build_fallback
from ..reference import NO_KEYS, attention_and_lse, concat
from ..registry import register
from .kernels import BLOCK, GATHERING, GROUP, Blocks, SparseKernels, merged

_ASCEND_HEAD_SIZES, _ASCEND_HEADS = (64, 128), 256


def _with_head_size(blocks: Blocks, size: int) -> Blocks:
    """Pads the heads with zeros to that size. Zeros change no score, and the result's can be cut off."""
    names, lacking = ("query", "key", "value", "summary_keys", "summary_values"), size - blocks.query.shape[-1]
    return blocks._replace(**{name: F.pad(getattr(blocks, name), (0, lacking)) for name in names if lacking})


def _is_built(dtype: torch.dtype) -> bool:
    return native.can_build(dtype) and build_fallback(native_sparse.library, dtype) is None


def _has_own_kernel(dtype: torch.dtype) -> bool:
    """Whether our kernel is the one to use. It would leave a matrix unit idle."""
    return has_products(dtype) and _is_built(dtype)


@register("cluster", device="cpu", name="cpu cluster", suits=_is_built)
def _cluster(k: SparseKernels, features: Tensor) -> Tensor | None:
    return native_sparse.cluster(features, GROUP) if features.shape[-1] == native_sparse.FEATURES else None


@register("block_attention", device="cpu", name="cpu block attention", suits=_has_own_kernel)
def _on_cpu(k: SparseKernels, blocks: Blocks, scale: float) -> Tensor:
    size = blocks.query.shape[-1]
    return native_sparse.block_attention(*_with_head_size(blocks, size + -size % native.MULTIPLE), scale)[..., :size]


def _with_summaries(blocks: Blocks, exact: Tensor, lse: Tensor, scale: float) -> Tensor:
    """Merges attention over the kept blocks with torch's over the summaries. Blocks of queries pass for heads."""
    query = blocks.query.unflatten(1, (-1, BLOCK))
    keys, values = (x[:, None].expand(-1, query.shape[1], -1, -1) for x in (blocks.summary_keys, blocks.summary_values))
    summed_up, summary_lse = attention_and_lse(query, keys, values, blocks.bias[:, :, None] * scale, scale)
    return merged(exact, lse[..., None], summed_up.flatten(1, 2), summary_lse.flatten(1)[..., None])


def _equal_runs(kept: Tensor) -> list[tuple[Any, ...]]:
    """Each run of blocks of queries that keep the same blocks: its head, its start, its length and those blocks."""
    runs = []
    for head, rows in enumerate(kept):
        distinct, lengths = rows.unique_consecutive(dim=0, return_counts=True)
        starts = (lengths.cumsum(0) - lengths).tolist()
        runs += [
            (head, *run, row.nonzero()[:, 0]) for *run, row in zip(starts, lengths.tolist(), distinct, strict=True)
        ]
    return runs


@register("block_attention", device="cpu", name=GATHERING, suits=lambda dtype: not _has_own_kernel(dtype))
def _by_gathering(k: SparseKernels, blocks: Blocks, scale: float) -> Tensor:
    """Copies the kept blocks side by side, for torch's own attention. Threads share a run by its queries."""
    sources = [x.unflatten(1, (-1, BLOCK)) for x in (blocks.key, blocks.value)]
    buffers = [torch.empty_like(x[0]) for x in sources]
    out, lse = (
        torch.zeros_like(blocks.query),
        blocks.query.new_full(blocks.query.shape[:2], NO_KEYS, dtype=torch.float32),
    )
    for head, start, length, numbers in _equal_runs(blocks.kept):
        if len(numbers):
            rows, pairs = slice(start * BLOCK, (start + length) * BLOCK), zip(sources, buffers, strict=True)
            key, value = (
                torch.index_select(x[head], 0, numbers, out=y[: len(numbers)]).flatten(0, 1) for x, y in pairs
            )
            both = attention_and_lse(
                blocks.query[None, None, head, rows], key[None, None], value[None, None], None, scale
            )
            out[head, rows], lse[head, rows] = (x[0, 0] for x in both)
    return _with_summaries(blocks, out, lse, scale)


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


def _flex(query: Tensor, key: Tensor, value: Tensor, counts: Tensor, numbers: Tensor, scale: float) -> Any:
    none = torch.zeros_like(counts), torch.zeros_like(numbers)  # no block is kept in part, so there is no mask function
    mask = BlockMask.from_kv_blocks(
        *none, counts, numbers, BLOCK_SIZE=BLOCK, seq_lengths=(query.shape[2], key.shape[2])
    )
    return flex_attention(query, key, value, block_mask=mask, scale=scale, return_lse=True)


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    """FlexAttention, which skips blocks only when compiled. One graph serves all sizes, and has its own limit."""
    return torch.compile(_flex, fullgraph=True, dynamic=True)


@register("block_attention", device="cuda", name="FlexAttention")
def _on_cuda(k: SparseKernels, blocks: Blocks, scale: float) -> Tensor:
    size, heads = blocks.query.shape[-1], len(blocks.query)
    blocks = _with_head_size(blocks, max(16, 1 << (size - 1).bit_length()))
    counts, numbers = (
        blocks.kept.sum(-1, dtype=torch.int32),
        blocks.kept.byte().argsort(dim=-1, descending=True, stable=True),
    )
    # Heads pass for samples, whose number may vary. A lone one is doubled, or it would get a graph of its own.
    given = blocks.query, blocks.key, blocks.value, counts, numbers.int()
    inputs = [(x if heads > 1 else torch.cat([x, x]))[:, None].detach() for x in given]
    out, lse = _compiled_flex()(*inputs, scale)
    return _with_summaries(blocks, out[:heads, 0], lse[:heads, 0].clamp_min(NO_KEYS), scale)[..., :size]


def select_sparse_kernels(choice: KernelChoice, device: torch.device, dtype: torch.dtype) -> SparseKernels:
    if choice == "torch" and device.type == "cpu":
        gathering = tuple(x for x in SparseKernels.registered("cpu") if x.name == GATHERING)
        return SparseKernels(f"torch, on {GATHERING}", "cpu", dtype, available=gathering)
    if choice == "torch" or (choice == "auto" and device.type not in ("cpu", "cuda", "npu")):
        return SparseKernels()
    if choice == "ascend" or device.type == "npu":
        ascend.require_sparse(chip := ascend.current_chip(), dtype)
        return SparseKernels.resolve(f"ascend {chip.name}", "npu", dtype, chip=chip)
    if device.type == "cuda":
        return SparseKernels.resolve("FlexAttention", "cuda", dtype)
    label = f"cpu {native.instruction_set(dtype)}" if _has_own_kernel(dtype) else f"torch, on {GATHERING}"
    fallback = build_fallback(native_sparse.library, dtype) if native.can_build(dtype) else None
    return SparseKernels.resolve(label, "cpu", dtype, fallback=fallback)


def break_even_tokens(kernels: SparseKernels) -> int:
    """The number of tokens up to which dense attention is as fast. It is higher on a matrix unit."""
    return 4096 if kernels.uses("cpu block attention") else 8192


def largest_head(kernels: SparseKernels) -> float:
    return {"npu": max(_ASCEND_HEAD_SIZES), "cpu": native.MAX_HEAD_SIZE, "cuda": 256}.get(kernels.device, torch.inf)
