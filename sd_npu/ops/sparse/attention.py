"""Orders the tokens, sums up the keys, chooses the blocks to keep, and attends. Nothing here syncs with the host."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import Kernels, concat
from .guard import Keys, least_enough
from .kernels import BLOCK, GROUP, Blocks, SparseKernels
from .sampling import spread_over

_PROBES = 32  # tokens of the other side. A token's features are its scores against them
_RAISED = (1, 1.5, 2, 3)  # the multiples of the density that the guard tries before it keeps everything
_GROUPS = BLOCK // GROUP
# Heads are taken a few at a time, so that no temporary has more values. A card wants few launches, a CPU its cache.
_VALUES_ON_A_CARD, _VALUES_ON_A_CPU = 1 << 27, 1 << 22


class Tokens(NamedTuple):
    """The indices of all queries and of all keys, with those of the `image` first. The others stay dense."""

    queries: Tensor
    keys: Tensor
    image: int

    @classmethod
    def of(cls, image: range, total: int, device: torch.device) -> "Tokens":
        order = torch.arange(total, device=device).roll(-image.start)
        return cls(order, order, len(image))


class Selection(NamedTuple):
    """The order of the tokens and the blocks to keep, for some heads of one sample. Later steps may use it again."""

    query_rows: Tensor  # int32 (heads, tokens of the image), counted through the tokens and heads of the sample
    key_rows: Tensor
    kept: Tensor


class Attended(NamedTuple):
    output: Tensor
    density: Tensor  # for each sample and head: the fraction of all query-key pairs that were computed exactly
    error: Tensor | None  # and the error of its sampled queries, if there was a tolerance and blocks were chosen
    selections: Sequence[Selection] = ()


def _key_bias(mask: Tensor) -> Tensor:
    """A mask over the keys as (batch or 1, keys), in float32 and finite."""
    bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask.float()
    return bias.flatten(1).clamp_min(-1e30)


def _importance(query: Tensor, means: Tensor, weights: Tensor, key_scores: Tensor, scale: float) -> Tensor:
    """(heads, query blocks, key blocks): how wrong a block's means would be.

    That is its attention mass times the variance of its groups' scores. Some keys of a wide group score well above
    its mean, which the share allows for.
    """
    groups = key_scores.unflatten(1, (-1, GROUP))
    variance = (groups - groups.mean(2, keepdim=True)).square_().mean((2, 3))[:, None]
    scores = ((query.unflatten(1, (-1, GROUP)).mean(2) * scale) @ means.mT).float()
    shares = scores.add_(weights[:, None] + variance.sqrt()).softmax(-1)
    return (shares.unflatten(1, (-1, _GROUPS)).sum(2) * variance).unflatten(2, (-1, _GROUPS)).sum(3)


def _shared_by(together: int, importance: Tensor) -> Tensor:
    """Gives each run of that many blocks of queries their mean, so that they keep the same blocks."""
    if together == 1:
        return importance
    means = F.avg_pool1d(importance.mT, together, ceil_mode=True).mT
    return means.repeat_interleave(together, 1)[:, : importance.shape[1]]


def _kept_at(importance: Tensor, densities: list[float]) -> Tensor:
    """The blocks to keep at each density: bool (densities, heads, query blocks, key blocks).

    A head spends its blocks where they are needed, not row by row.
    """
    ranked = importance.flatten(1).sort(descending=True).values
    ranked = F.pad(ranked, (0, 1), value=-1.0)
    return importance > torch.stack([ranked[:, int(x * importance[0].numel())] for x in densities])[..., None, None]


def _rows(x: Tensor, rows: Tensor) -> Tensor:
    """Those rows of a contiguous x, counted through all its leading axes."""
    return x.view(-1, x.shape[-1]).index_select(0, rows.flatten()).unflatten(0, rows.shape)


class _Sample:
    """The tensors of one sample, which are (tokens, heads, head size), and what is the same for all its heads."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, tokens: Tokens) -> None:
        self.query, self.key, self.value, self.bias, self.tokens = query, key, value, bias, tokens

    def _ordered(self, kernels: SparseKernels, heads: slice, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """The image's queries and keys in clusters, as places in `tokens`; and those keys' scores."""
        queries, keys, count = self.tokens.queries, self.tokens.keys, self.tokens.image
        query, key, probed = self.query[:, heads], self.key[:, heads], spread_over(count, _PROBES, queries.device)
        query_probes, key_probes = (
            (query[queries[probed]] * scale).permute(1, 2, 0),
            (key[keys[probed]] * scale).permute(1, 2, 0),
        )
        by_query = (query.transpose(0, 1) @ key_probes).index_select(1, queries[:count])
        by_key = (key.transpose(0, 1) @ query_probes).index_select(1, keys[:count])
        # Two tokens are near if their scores differ by a constant.
        features = torch.cat([by_query, by_key])
        query_order, key_order = kernels.cluster(features.sub_(features.mean(2, keepdim=True))).chunk(2)
        starts = torch.arange(len(key_order), device=keys.device)[:, None] * count
        return query_order, key_order, _rows(by_key, starts + key_order).float()

    def _numbers(self, heads: slice) -> Tensor:
        return torch.arange(self.query.shape[1], device=self.query.device)[heads, None]

    def _gathered(self, heads: slice, query_rows: Tensor, key_rows: Tensor) -> tuple[Tensor, Keys, Keys]:
        """Those rows of the queries, those of the keys, and the summaries: each group's mean, then the other keys."""
        tokens, width = self.tokens, self.query.shape[1]
        key, value, others = _rows(self.key, key_rows), _rows(self.value, key_rows), tokens.keys[tokens.image :]
        groups = [x.unflatten(1, (-1, GROUP)) for x in (key, value)]
        if self.bias is None:
            means, own = [x.mean(2) for x in groups], None
            bias = F.pad(key.new_full(means[0].shape[:2], math.log(GROUP), dtype=torch.float32), (0, len(others)))
        else:
            own = self.bias[key_rows // width]
            shares = own.unflatten(1, (-1, GROUP))
            means = [(shares.softmax(-1).to(key.dtype)[:, :, None] @ x)[:, :, 0] for x in groups]
            bias = torch.cat([shares.logsumexp(-1), self.bias[others].expand(len(key), -1)], 1)
        other_rows, pairs = others * width + self._numbers(heads), zip(means, (self.key, self.value), strict=True)
        keys, values = (torch.cat([mean, _rows(x, other_rows)], 1) for mean, x in pairs)
        return _rows(self.query, query_rows), Keys(key, value, own), Keys(keys, values, bias)

    def select(
        self, kernels: SparseKernels, heads: slice, scale: float, density: float, tolerance: float | None
    ) -> tuple[Blocks, Selection, Tensor | None]:
        """Those heads' blocks, how they were selected, and the errors that the guard has measured."""
        tokens, width, numbers = self.tokens, self.query.shape[1], self._numbers(heads)
        query_order, key_order, key_scores = self._ordered(kernels, heads, scale)
        orders = (tokens.queries, query_order), (tokens.keys, key_order)
        query_rows, key_rows = ((places[order] * width + numbers).int() for places, order in orders)
        query, exact, summaries = self._gathered(heads, query_rows, key_rows)

        means, together = slice(tokens.image // GROUP), kernels.blocks_together(tokens.image)
        importance = _importance(query, summaries.keys[:, means], summaries.bias[:, means], key_scores, scale)
        importance = _shared_by(together, importance)
        if exact.bias is not None:  # the kernels take no mask, so a block with a masked key counts through its means
            importance = importance.masked_fill(exact.bias.view(len(query), 1, -1, BLOCK).ne(0).any(-1), -1)
        if tolerance is None:
            kept, error = _kept_at(importance, [density])[0], None
        else:
            choices = _kept_at(importance, [*(density * x for x in _RAISED if density * x < 1), 1])
            kept, error = least_enough(choices, query, exact, summaries, scale, tolerance)
        return _blocks(query, exact, summaries, kept, scale), Selection(query_rows, key_rows, kept), error

    def reselect(self, selection: Selection, heads: slice, scale: float) -> tuple[Blocks, Selection, Tensor | None]:
        """As `select`, with an earlier call's order and blocks. Only the means are computed anew."""
        query_rows, key_rows, kept = (x.to(self.query.device, non_blocking=True) for x in selection)
        blocks = _blocks(*self._gathered(heads, query_rows, key_rows), kept, scale)
        return blocks, Selection(query_rows, key_rows, kept), None


def _blocks(query: Tensor, exact: Keys, summaries: Keys, kept: Tensor, scale: float) -> Blocks:
    lowest, is_shut = max(torch.finfo(query.dtype).min, -1e30) / 2, kept.repeat_interleave(_GROUPS, 2)
    is_shut = F.pad(is_shut, (0, summaries.bias.shape[1] - is_shut.shape[2]))
    bias = torch.where(is_shut, lowest, (summaries.bias / scale).clamp_min(lowest).to(query.dtype)[:, None])
    return Blocks(query, exact.keys, exact.values, kept, summaries.keys, summaries.values, bias)


def sparse_attention(
    kernels: SparseKernels,
    dense: Kernels,
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    scale: float,
    tokens: Tokens,
    density: float,
    tolerance: float | None = None,
    attend: Callable[[Blocks, float], Tensor] | None = None,
    earlier: Sequence[Selection] = (),
) -> Attended:
    """Attention on (batch, tokens, heads, head size), with `density` of the image's pairs computed exactly.

    `mask` is over the keys: (batch or 1, 1, 1, keys). With a `tolerance`, a head that errs by more keeps more blocks.
    The image must have a block or more. Those of its tokens that fill no block stay dense.
    `earlier` are the selections of a call with the same shapes, which are then used in place of new ones.
    """
    query, key, value = (x.contiguous() for x in qkv)
    batch, queries, heads, head_size = query.shape
    tokens = tokens._replace(image=tokens.image // BLOCK * BLOCK)
    biases = None if mask is None else _key_bias(mask).expand(batch, -1)
    largest = max(tokens.image * head_size, (tokens.image // GROUP) ** 2)
    at_once = max(1, (_VALUES_ON_A_CPU if query.is_cpu else _VALUES_ON_A_CARD) // largest)

    output, selections, errors = torch.empty_like(query), list[Selection](), []
    with torch._C._DisableAutocast():
        for index in range(batch):
            sample = _Sample(query[index], key[index], value[index], None if biases is None else biases[index], tokens)
            for first in range(0, heads, at_once):
                some = slice(first, first + at_once)
                if earlier:
                    blocks, selection, error = sample.reselect(earlier[len(selections)], some, scale)
                else:
                    blocks, selection, error = sample.select(kernels, some, scale, density, tolerance)
                attended, rows = (attend or kernels.block_attention)(blocks, scale), selection.query_rows.flatten()
                output[index].view(-1, head_size).index_copy_(0, rows.long(), attended.flatten(0, 1))
                selections.append(selection)
                errors += [] if error is None else [error]
                del blocks, attended  # a lower peak
    if len(others := tokens.queries[tokens.image :]):
        prepared = None if mask is None else dense.prepare_mask(mask, query, len(others), key.shape[1])
        output.index_copy_(1, others, dense.attention(query.index_select(1, others), key, value, prepared, scale))
    kept = concat([x.kept.float().mean((1, 2)) for x in selections], 0)
    dropped = (1 - kept) * (tokens.image**2 / (queries * key.shape[1]))
    return Attended(output, 1 - dropped, torch.cat(errors) if errors else None, selections)
