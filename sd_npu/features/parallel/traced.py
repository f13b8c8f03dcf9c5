"""Runs a block that is fused by graph patterns on this rank's shard of its tokens: see `compiler/split.py`.

Dynamo traces the block at its whole size. A stream that is spread over the ranks is given to it as a stand-in.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...blocks.attention import AttentionSite
from ...compiler.shards import running_ranks
from ...devices.config import DeviceConfig
from ...interop.lazy import compact_form
from ...runtime.calls import BlockCall, NeedsAllTokens
from ...verify.log import Log
from .mesh import all_reduce_max
from .shards import Sharded, Split


class _Ranks:
    def __init__(self, call: BlockCall, split: Split, log: Log) -> None:
        self._call, self._split, self._log = call, split, log
        self._streams: dict[int, Sharded] = {}  # by the address of their stand-in
        self.parts = split.token_parts
        self.attending: Sequence[int] | None = None

    def stand_in(self, stream: Any) -> Any:
        """A whole-size placeholder of a sharded stream, for Dynamo. It is NaN, so it cannot pass for the stream."""
        is_ours = isinstance(stream, Sharded) and stream.owner is self._split
        if not is_ours or compact_form(stream) is not stream.compact:
            return stream
        key = "stand-in", len(self._streams), stream.shape, stream.dtype
        x = self._call.forward.once(key, (), lambda: stream.compact.new_full(stream.shape, math.nan))
        self._streams[x.data_ptr()] = stream
        return x

    def stream_for(self, x: Any) -> Any:
        return self._streams.get(x.data_ptr(), x) if type(x) is Tensor else x

    def whole(self, x: Any) -> Any:
        return x if (stream := self.stream_for(x)) is x else stream.materialized.contiguous()

    def as_whole(self, shard: Tensor, tokens: int) -> Tensor:
        return self._split.as_sharded(shard, tokens)

    def all_reduce_max(self, values: list[float]) -> list[float]:
        return all_reduce_max(values, self._split.group)

    def cannot_split(self, why: str) -> None:
        self._log.fall_back("parallel", f"Every rank computes all of a {type(self._call.module).__name__} that {why}")

    def own_tokens(self, x: Tensor, axis: int, lengths: Sequence[int]) -> Tensor:
        if (stream := self.stream_for(x)) is not x:
            return stream.compact.clone()
        own = self._call.forward.once(
            ("own", x.device, *lengths), (), lambda: self._split.own_positions(lengths).to(x.device)
        )
        return x.index_select(axis, own)

    def all_tokens(self, shard: Tensor, axis: int, lengths: Sequence[int]) -> Tensor:
        return self._split.gather_tokens(shard, axis, lengths)

    def attended_positions(self, lengths: Sequence[int]) -> Tensor:
        return self._split.exchanged_positions(lengths)

    def attention(
        self, qkv: Sequence[Tensor], mask: Tensor | None, scale: float, queries: Sequence[int], keys: Sequence[int],
        dropped: Sequence[str],
    ) -> Tensor:  # fmt: skip
        call, query = self._call, qkv[0]
        kernels = call.patch.session.kernels(DeviceConfig.of(query)._replace(dtype=query.dtype))
        kernels = kernels.without(dropped)

        def plan() -> Any:
            whole = None if mask is None else mask.expand(-1, -1, -1, sum(keys))
            return self._split.exchange(keys, whole, kernels, query, queries)

        key = "exchange", query.shape, query.dtype, kernels.name, mask is None, tuple(queries), tuple(keys)
        exchange = call.forward.once(key, () if mask is None else (mask if mask._base is None else mask._base,), plan)
        self.attending = keys if list(queries) == list(keys) else None
        try:
            site = AttentionSite("cross" if self.attending is None else "joint", scale, None)
            return exchange(call.attention, kernels, *qkv, site)
        finally:
            self.attending = None


def run_traced(call: BlockCall, split: Split, inner: Callable[[BlockCall], Any], log: Log) -> Any:
    if split.batch_parts > 1:
        raise NeedsAllTokens("has no fused form, in a model whose batch is split")
    ranks = _Ranks(call, split, log)
    token = running_ranks.set(ranks)
    try:
        output = inner(replace(call, ranks=ranks))
    finally:
        running_ranks.reset(token)
    return tree_map_only(Tensor, ranks.stream_for, output)  # a stream that the block only hands on
