"""Cuts one forward's tensors into a shard for each rank, and lets the shards pass through the model's own loop.

All shards have one size: the last is filled up with copies of the last token or sample. Such copies are no keys in
attention, and are dropped when the shards are gathered.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...interop.lazy import LazyTensor, compact_form, name_of
from ...ops.reference import Kernels, concat
from .attention import Exchange, Keys
from .cost import turns_for
from .mesh import Mesh

# What the models do to the stream between blocks and after them. Anything else gathers it first.
_ELEMENTWISE = {"add", "__add__", "__radd__", "sub", "__sub__", "mul", "__mul__", "__rmul__"}
_ON_EACH_TOKEN = {"linear", "layer_norm", "to", "float", "type_as", "contiguous"}


def _shard(length: int, parts: int, part: int) -> Tensor:
    """The positions of one shard, of which those from `length` on are padding."""
    size = -(-length // parts)
    return torch.arange(part * size, (part + 1) * size, device="cpu")


def _positions(lengths: Sequence[int], parts: int, part: int) -> tuple[Tensor, Tensor]:
    """Where each token of a shard is in the joined streams, and whether it is real or padding."""
    shards = [(_shard(length, parts, part), length, sum(lengths[:index])) for index, length in enumerate(lengths)]
    positions = torch.cat([shard.clamp_max(length - 1) + start for shard, length, start in shards])
    return positions, torch.cat([shard < length for shard, length, _ in shards])


class Split:
    """One forward's share for this rank."""

    def __init__(self, mesh: Mesh, samples: int) -> None:
        self.mesh, self.samples = mesh, samples
        self.token_parts = mesh.sequence.size()
        self.batch_parts = mesh.batch.size() if samples > 1 else 1
        # The ranks that share this forward.
        self.group = dist.group.WORLD if self.batch_parts > 1 else mesh.sequence

    def batch(self, x: Tensor) -> Tensor:
        """This rank's samples. x may also hold several batches one after another, or one row that serves all."""
        if self.batch_parts == 1 or len(x) == 1:
            return x
        own, _ = _positions([self.samples] * (len(x) // self.samples), self.batch_parts, self.mesh.batch.rank())
        return x.index_select(0, own.to(x.device))

    def tokens(self, x: Tensor, dim: int, lengths: Sequence[int] | None = None) -> Tensor:
        """This rank's tokens. `lengths` are those of the streams that are joined along `dim`."""
        if self.token_parts == 1 or x.shape[dim] == 1:
            return x
        return x.index_select(dim, self.own_positions(lengths or [x.shape[dim]]).to(x.device))

    def own_positions(self, lengths: Sequence[int]) -> Tensor:
        return _positions(lengths, self.token_parts, self.mesh.sequence.rank())[0]

    def gather_tokens(self, shard: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
        """The inverse of `tokens`."""
        shards = shard.new_empty(self.token_parts, *shard.shape)
        dist.all_gather(list(shards), shard.contiguous(), self.mesh.sequence)
        sizes = [-(-length // self.token_parts) for length in lengths]
        streams = zip(zip(*(x.split(sizes, dim) for x in shards), strict=True), lengths, strict=True)
        return concat([torch.cat(parts, dim).narrow(dim, 0, length) for parts, length in streams], dim)

    def stream(self, x: Tensor) -> Tensor:
        if isinstance(x, Sharded) and x.owner is self and compact_form(x) is x.compact:
            return x.compact
        return self.tokens(self.batch(gathered(x)), 1)

    def gather_samples(self, shard: Tensor) -> Tensor:
        shards = shard.new_empty(self.batch_parts * len(shard), *shard.shape[1:])
        dist.all_gather(list(shards.split(len(shard))), shard.contiguous(), self.mesh.batch)
        return shards[: self.samples]

    def _gather(self, shard: Tensor, tokens: int) -> Tensor:
        shards = shard.new_empty(self.batch_parts * self.token_parts * len(shard), *shard.shape[1:])
        dist.all_gather(list(shards.split(len(shard))), shard.contiguous(), self.group)
        whole = (
            shards.unflatten(0, (self.batch_parts, self.token_parts, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        )
        return whole[: self._samples_of(shard), :tokens]

    def _samples_of(self, shard: Tensor) -> int:
        return self.samples if self.batch_parts > 1 else len(shard)

    def as_sharded(self, shard: Tensor, tokens: int) -> "Sharded":
        like = shard.new_empty(self._samples_of(shard), tokens, shard.shape[2], device="meta")
        sharded: Any = Sharded.of(shard, like, shard.device, lambda: self._gather(shard, tokens))
        sharded.owner = self
        return sharded

    def exchanged_positions(self, lengths: Sequence[int]) -> Tensor:
        """The place in the joined streams of each token of all ranks, one rank after another. -1 is padding."""
        shards = (_positions(lengths, self.token_parts, part) for part in range(self.token_parts))
        return torch.cat([torch.where(is_real, positions, -1) for positions, is_real in shards])

    def exchange(
        self, lengths: Sequence[int], mask: Tensor | None, kernels: Kernels, like: Tensor, queries: Sequence[int] = ()
    ) -> Exchange:
        """The plan of attention across ranks. `mask` is over the joined streams' keys: (batch or 1, 1, 1, keys).

        `queries` are the lengths of their streams, where those are not the keys'.
        """
        ring, ulysses = self.mesh.for_attention(like.device)

        def keys_of(place: int) -> Keys | None:
            parts = range(place * ulysses.size(), (place + 1) * ulysses.size())
            positions, is_real = map(
                torch.cat, zip(*(_positions(lengths, self.token_parts, x) for x in parts), strict=True)
            )
            if not is_real.any():
                return None
            real = None if is_real.all() else is_real.nonzero()[:, 0].to(like.device)
            if mask is None:
                return Keys(real, None)
            theirs = self.batch(mask).index_select(3, positions[is_real].to(mask.device))
            return Keys(
                real,
                kernels.prepare_mask(
                    theirs, like, ulysses.size() * len(self.own_positions(queries or lengths)), theirs.shape[3]
                ),
            )

        turns = turns_for(like.numel() * like.element_size() // ulysses.size(), ring.size())
        hops = [keys_of((ring.rank() - hop) % ring.size()) for hop in range(ring.size())]
        return Exchange(ulysses.group_name, ulysses.size(), ring.group_name, ring.rank(), hops, turns)


class Sharded(LazyTensor):
    """A (batch, tokens, width) stream of which this rank holds a shard. Gathering it takes every rank."""

    owner: Split

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        stream = (
            next((x for x in args[:2] if isinstance(x, cls)), None) if name in _ELEMENTWISE | _ON_EACH_TOKEN else None
        )
        if stream is None or compact_form(stream) is not stream.compact or "out" in kwargs:
            return super().__torch_function__(func, types, args, kwargs)
        split, tokens = stream.owner, stream.shape[1]

        def fits(x: Any) -> bool:
            if not isinstance(x, Tensor) or x.ndim <= 1:
                return True
            return x.ndim == 3 and x.shape[0] in (1, stream.shape[0]) and x.shape[1] in (1, tokens)

        if name in _ELEMENTWISE and all(map(fits, args)):
            shards = (split.stream(x) if isinstance(x, Tensor) and x.ndim == 3 else x for x in args)
            return split.as_sharded(func(*shards, **kwargs), tokens)
        if name in _ON_EACH_TOKEN and stream is args[0] and (name != "layer_norm" or len(args[1]) == 1):
            return split.as_sharded(func(*(x.compact if isinstance(x, cls) else x for x in args), **kwargs), tokens)
        return super().__torch_function__(func, types, args, kwargs)


def gathered(tree: Any) -> Any:
    return tree_map_only(Sharded, lambda x: x.materialized, tree)
