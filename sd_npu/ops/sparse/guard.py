"""Holds a sample of queries against dense attention before all attend, and gives each head the density it needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernels import BLOCK, GROUP
from .sampling import spread_over

_QUERIES = 64
# Errors are relative to a head's output, or to this part of its values if that is more. An output that averages out to
# nearly nothing adds nearly nothing to the stream.
_LEAST_OUTPUT = 0.25


class Keys(NamedTuple):
    keys: Tensor
    values: Tensor
    bias: Any  # (heads, keys) in float32, or None

    def scores(self, scaled_query: Tensor) -> Tensor:
        scores = (scaled_query @ self.keys.mT).float()
        return scores if self.bias is None else scores + self.bias[:, None]


def _by_block(weights: Tensor, values: Tensor, blocks: int) -> Tensor:
    """(heads, queries, blocks, head size + 1): each block's weighted sum of the values, and its sum of the weights."""
    weights = weights.unflatten(2, (blocks, -1))
    sums = (weights.transpose(1, 2).to(values.dtype) @ values.unflatten(1, (blocks, -1))).transpose(1, 2)
    return torch.cat([sums, weights.sum(3, keepdim=True)], 3)


def _output(sums: Tensor) -> Tensor:
    return sums[..., :-1] / sums[..., -1:].clamp_min(1e-30)


def least_enough(
    choices: Tensor, query: Tensor, image: Keys, summaries: Keys, scale: float, tolerance: float
) -> tuple[Tensor, Tensor]:
    """For each head, the first of `choices` of kept blocks that is within the tolerance, or the last; and its error."""
    blocks, sampled = choices.shape[-1], spread_over(query.shape[1], _QUERIES, query.device)
    sample, means = query.index_select(1, sampled) * scale, image.keys.shape[1] // GROUP
    scores, summary_scores = image.scores(sample), summaries.scores(sample)
    top = torch.maximum(scores.amax(2, keepdim=True), summary_scores.amax(2, keepdim=True))
    summary_weights = (summary_scores - top).exp()

    exact = _by_block(scores.sub_(top).exp_(), image.values, blocks)
    dense = exact.sum(2, keepdim=True)
    if summaries.keys.shape[1] > means:
        dense = dense + _by_block(summary_weights[..., means:], summaries.values[:, means:], 1)
    misses = _by_block(summary_weights[..., :means], summaries.values[:, :means], blocks).sub_(exact)
    dropped = ~choices.index_select(2, sampled // BLOCK).permute(1, 2, 0, 3)
    wanted, outputs = _output(dense), _output(dense + dropped.float() @ misses)

    least = _LEAST_OUTPUT * image.values.index_select(1, sampled).float().norm(dim=(1, 2))
    size = torch.maximum(wanted.flatten(1).norm(dim=1), least).clamp_min(1e-30)
    errors = (outputs - wanted).norm(dim=(1, 3)) / size[:, None]
    # Earlier choices rank higher, since `argmax` on a card need not return the first of equals.
    ranks = torch.arange(errors.shape[1], 0, -1, dtype=torch.float32, device=errors.device)
    first = torch.where(errors <= tolerance, ranks, -ranks).argmax(1)
    heads = torch.arange(len(first), device=first.device)
    return choices[first, heads], errors[heads, first]
