"""Attention over a sequence that is spread over ranks. It is traced into the block's graph, collectives and all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from ...blocks.attention import AttentionSite, LocalAttention
from ...ops.reference import Kernels, Mask, concat

_collectives: Any = torch.ops._c10d_functional


def _merged(so_far: tuple[Tensor, Tensor] | None, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys, from that over each. It stays in float32."""
    if so_far is None:
        return out.float(), lse
    before, lse_before = so_far
    share, top = torch.sigmoid(lse - lse_before), torch.maximum(lse, lse_before)
    return before + (out - before) * share, top + ((lse - top).exp() + (lse_before - top).exp()).log()


@dataclass
class Keys:
    """The keys that one place in the ring holds."""

    real: Tensor | None  # those that are no padding; None for all
    mask: Mask | None


@dataclass
class Exchange:
    """Ulysses' all-to-alls around a ring, for one sequence."""

    ulysses_group: str
    ulysses: int
    ring_group: str
    ring_rank: int
    hops: list[Keys | None]  # this place's own first, then the one's before it; None where all is padding
    turns: int = 1  # that a rank's heads take, so that some travel while others attend

    def __call__(
        self, inner: LocalAttention, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite
    ) -> Tensor:
        if self.ulysses == 1:
            return self._round_the_ring(inner, kernels, query, (key, value), site)
        ranks, heads = self.ulysses, query.shape[2]
        parts = [F.pad(x, (0, 0, 0, -heads % ranks)) if heads % ranks else x for x in (query, key, value)]
        by_rank = [x.unflatten(2, (ranks, -1)).movedim(2, 0) for x in parts]  # (rank, batch, tokens, heads, head size)
        size = -(-by_rank[0].shape[3] // self.turns)
        turns = [by_rank] if self.turns == 1 else zip(*(x.split(size, 3) for x in by_rank), strict=True)
        # Every turn is sent before the first attends, and each result while the next does.
        coming, returning = [self._by_heads(turn) for turn in turns], []
        while coming:
            query, key, value = coming.pop(0)()
            out = self._round_the_ring(inner, kernels, query, (key, value), site)
            returning.append(self._all_to_all(out.unflatten(1, (ranks, -1)).movedim(1, 0).contiguous()))
        return concat([wait().movedim(0, 2) for wait in returning], 3).flatten(2, 3)[:, :, :heads]

    def _by_heads(self, qkv: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts the exchange, and returns what waits for all tokens of this rank's heads."""
        together = [qkv] if qkv[0].shape[2] == qkv[1].shape[2] else [qkv[:1], qkv[1:]]
        started = [self._all_to_all(torch.stack(list(parts), 1)) for parts in together]
        return lambda: [x.movedim(0, 1).flatten(1, 2) for wait in started for x in wait().unbind(1)]

    # Both send flat tensors: in a GE graph the result is flat whatever was sent.
    def _all_to_all(self, x: Tensor) -> Callable[[], Tensor]:
        """Starts an all-to-all of x among Ulysses' ranks, and returns a function that waits for its result."""
        shape, sent = x.shape, x.flatten()
        if torch.compiler.is_compiling():
            each = [x.numel() // self.ulysses] * self.ulysses
            started = _collectives.all_to_all_single(sent, each, each, self.ulysses_group)
            return lambda: _collectives.wait_tensor(started).view(shape)
        # Given any sizes, HCCL takes its slower all-to-all of varying lengths.
        received, group = torch.empty_like(sent), _resolve_process_group(self.ulysses_group)  # type: ignore[arg-type]
        work = dist.all_to_all_single(received, sent, group=group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return received.view(shape)

        return wait

    def _pass_on(self, x: Tensor) -> Tensor:
        """Starts sending x to the next place in the ring."""
        places = range(len(self.hops))
        neighbours = [(self.ring_rank + way) % len(places) for way in (-1, 1)]
        source, target = ([x.numel() if place == other else 0 for place in places] for other in neighbours)
        return _collectives.all_to_all_single(x.flatten(), source, target, self.ring_group)

    def _round_the_ring(
        self, inner: LocalAttention, kernels: Kernels, query: Tensor, own: tuple[Tensor, Tensor], site: AttentionSite
    ) -> Tensor:
        held: Any = own if len(self.hops) == 1 else torch.stack(own)
        so_far = None
        for hop, keys in enumerate(self.hops):
            coming = self._pass_on(held) if hop + 1 < len(self.hops) else None
            if keys is not None:
                key, value = (x if keys.real is None else x.index_select(1, keys.real) for x in (held[0], held[1]))
                if len(self.hops) == 1:
                    return inner(kernels, query, key, value, replace(site, mask=keys.mask))
                so_far = _merged(so_far, *inner.with_lse(kernels, query, key, value, replace(site, mask=keys.mask)))
            if coming is not None:
                held = _collectives.wait_tensor(coming).view(held.shape)
        return so_far[0].to(query.dtype)  # type: ignore[index]


@dataclass
class SequenceParallel:
    """Any attention, over the tokens of all ranks. A context is whole on each, so cross-attention sends nothing."""

    inner: LocalAttention
    exchanges: dict[str, Exchange]  # by role

    def __call__(self, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite) -> Tensor:
        if site.role == "cross":
            return self.inner(kernels, query, key, value, site)
        return self.exchanges[site.role](self.inner, kernels, query, key, value, site)


@dataclass
class RingOfOne:
    """Runs a ring's arithmetic on this rank's tokens alone, for the check.

    Each key is met twice, which changes nothing.
    """

    inner: LocalAttention

    def __call__(self, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite) -> Tensor:
        if site.role == "cross":
            return self.inner(kernels, query, key, value, site)
        merged = _merged(None, *self.inner.with_lse(kernels, query, key, value, site))
        # Halves have other sums than the whole, so a wrong log-sum-exp shows.
        for half in zip(key.chunk(2, 1), value.chunk(2, 1), strict=True) if site.mask is None else ():
            merged = _merged(merged, *self.inner.with_lse(kernels, query, *half, site))
        return merged[0].to(query.dtype)
