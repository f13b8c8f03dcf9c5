"""The two operators of sparse attention in plain torch. Tensors are (heads, tokens, width), with samples as heads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..registry import KernelTable, operator

BLOCK = 128  # tokens on each side of a block, which is kept or not as a whole. Ascend takes no fewer keys
GROUP = 32  # keys that one mean stands for
GATHERING = "gathered blocks"
_FEWEST_RUNS, _MOST_TOGETHER = 32, 8
_SAMPLED = 64  # tokens of a run, from which its widest direction is found


class Blocks(NamedTuple):
    """What each block of queries attends to: the kept blocks of keys, and the summaries."""

    query: Tensor
    key: Tensor
    value: Tensor
    kept: Tensor  # bool, (heads, query blocks, key blocks)
    summary_keys: Tensor  # each group's mean, then the keys that all queries meet exactly
    summary_values: Tensor
    bias: Tensor  # (heads, query blocks, summaries), added before scaling. It shuts out the kept blocks' means

    def of_query_blocks(self, chosen: slice) -> "Blocks":
        query = self.query.unflatten(1, (-1, BLOCK))[:, chosen].flatten(1, 2)
        return self._replace(query=query, kept=self.kept[:, chosen], bias=self.bias[:, chosen])


def merged(exact: Tensor, exact_lse: Tensor, summed_up: Tensor, summary_lse: Tensor) -> Tensor:
    """Attention over both sets of keys, from that over each and their log-sum-exps."""
    return torch.lerp(summed_up, exact, torch.sigmoid(exact_lse - summary_lse).to(exact.dtype))


def _unit(matrices: Tensor) -> Tensor:
    return matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(1e-30)


def _along_widest_direction(rows: Tensor, features: Tensor) -> Tensor:
    """Sorts each run of `rows`, (heads, runs, length), by its features' first principal component."""
    runs = features.index_select(0, rows.flatten()).view(-1, rows.shape[-1], features.shape[-1])
    sample = runs[:, :: max(1, rows.shape[-1] // _SAMPLED)]
    sample = sample - sample.mean(1, keepdim=True)
    sample = sample.float() if sample.dtype == torch.half else sample  # whose squares could overflow
    covariance = _unit(sample.mT @ sample)
    squared = covariance @ covariance  # four rounds of power iteration: eigh would fall back to the host on Ascend
    places = runs @ _unit(squared @ squared.sum(-1, keepdim=True)).to(runs.dtype)
    return rows.gather(-1, places.view(rows.shape).float().sort().indices).flatten(1)


class SparseKernels(KernelTable):
    def blocks_together(self, tokens: int) -> int:
        """How many blocks of queries keep the same blocks of keys. Gathering those pays only for many queries."""
        most = max(1, tokens // BLOCK // _FEWEST_RUNS) if self.uses(GATHERING) else 1
        return min(_MOST_TOGETHER, 1 << most.bit_length() - 1)

    @operator
    def cluster(self, features: Tensor) -> Tensor:
        """(heads, tokens): an order in which each group and each block holds similar tokens.

        Every run is halved across its widest direction, again and again. Unlike k-means, that gives clusters of one
        size, so no shape depends on the values.
        """
        heads, tokens, _ = features.shape
        rows = torch.arange(heads * tokens, device=features.device, dtype=torch.int32).view(heads, tokens)
        features, starts, length = features.flatten(0, 1), rows[:, :1], 1 << (tokens - 1).bit_length()
        while length > GROUP:
            whole, rest = rows.split([tokens - tokens % length, tokens % length], 1)
            if whole.numel():
                whole = _along_widest_direction(whole.unflatten(1, (-1, length)), features)
            if rest.shape[1] > length // 2:
                rest = _along_widest_direction(rest[:, None], features)
            rows, length = torch.cat([whole, rest], 1), length // 2
        return (rows - starts).long()

    @operator
    def block_attention(self, blocks: Blocks, scale: float) -> Tensor:
        """Attends to the kept blocks of keys and to the summaries.

        It masks, one block of queries at a time, so it takes linear memory but dense attention's time.
        """
        keys = torch.cat([blocks.key, blocks.summary_keys], 1)[None]
        values = torch.cat([blocks.value, blocks.summary_values], 1)[None]
        results = []
        for index, query in enumerate(blocks.query.split(BLOCK, 1)):
            dropped = torch.where(blocks.kept[:, index], 0.0, -torch.inf).repeat_interleave(BLOCK, 1)
            bias = torch.cat([dropped, blocks.bias[:, index].float() * scale], 1)[None, :, None].to(query.dtype)
            results.append(F.scaled_dot_product_attention(query[None], keys, values, bias, scale=scale)[0])
        return torch.cat(results, 1)
