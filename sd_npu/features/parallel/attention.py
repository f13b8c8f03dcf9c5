"""Attention over a sequence that is spread over ranks. It is traced into the block's graph, collectives and all."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from ...blocks.attention import AttentionSite, LocalAttention
from ...ops.reference import Kernels, Mask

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

    def __call__(
        self, inner: LocalAttention, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite
    ) -> Tensor:
        if self.ulysses == 1:
            return self._round_the_ring(inner, kernels, query, (key, value), site)
        ranks, heads = self.ulysses, query.shape[2]
        parts = [F.pad(x, (0, 0, 0, -heads % ranks)) if heads % ranks else x for x in (query, key, value)]
        together = [parts] if query.shape[1] == key.shape[1] else [parts[:1], parts[1:]]
        query, key, value = (x for group in together for x in self._by_heads(group))
        out = self._round_the_ring(inner, kernels, query, (key, value), site)
        returned = self._all_to_all(out.unflatten(1, (ranks, -1)).movedim(1, 0).contiguous())
        return returned.movedim(0, 2).flatten(2, 3)[:, :, :heads]

    def _by_heads(self, parts: list[Tensor]) -> list[Tensor]:
        """All tokens of this rank's heads, in one collective of (rank, part, batch, tokens, heads, head size)."""
        received = self._all_to_all(torch.stack([x.unflatten(2, (self.ulysses, -1)).movedim(2, 0) for x in parts], 1))
        return [received[:, index].movedim(0, 1).flatten(1, 2) for index in range(len(parts))]

    # Both send flat tensors: in a GE graph the result is flat whatever was sent.
    def _all_to_all(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # given any sizes, HCCL takes its slower all-to-all of varying lengths
            received = torch.empty_like(sent := x.flatten())
            dist.all_to_all_single(received, sent, group=_resolve_process_group(self.ulysses_group))  # type: ignore[arg-type]
            return received.view(x.shape)
        each = [x.numel() // self.ulysses] * self.ulysses
        started = _collectives.all_to_all_single(x.flatten(), each, each, self.ulysses_group)
        return _collectives.wait_tensor(started).view(x.shape)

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
class _AroundLocal:
    inner: LocalAttention

    @property
    def reads_position(self) -> bool:
        return self.inner.reads_position


@dataclass
class SequenceParallel(_AroundLocal):
    """Any attention, over the tokens of all ranks. A context is whole on each, so cross-attention sends nothing."""

    exchanges: dict[str, Exchange]  # by role

    def __call__(self, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite) -> Tensor:
        if site.role == "cross":
            return self.inner(kernels, query, key, value, site)
        return self.exchanges[site.role](self.inner, kernels, query, key, value, site)


class RingOfOne(_AroundLocal):
    """For the check: a ring's arithmetic on this rank's tokens alone. Each key is met twice, which changes nothing."""

    def __call__(self, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite) -> Tensor:
        if site.role == "cross":
            return self.inner(kernels, query, key, value, site)
        merged = _merged(None, *self.inner.with_lse(kernels, query, key, value, site))
        # Halves have other sums than the whole, so a wrong log-sum-exp shows.
        for half in zip(key.chunk(2, 1), value.chunk(2, 1), strict=True) if site.mask is None else ():
            merged = _merged(merged, *self.inner.with_lse(kernels, query, *half, site))
        return merged[0].to(query.dtype)
