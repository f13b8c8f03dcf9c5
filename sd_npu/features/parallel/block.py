"""Runs a block on this rank's shard of the streams. Whatever decides between paths is the same on all ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...blocks.attention import Attention, LocalAttention
from ...blocks.base import Arguments, FusedBlock
from ...blocks.context import ForwardContext
from ...interop.lazy import Rows, compact_form
from ...ops.reference import Kernels
from ...runtime.calls import BlockCall, NeedsAllTokens
from ...runtime.patch import UNEXPECTED
from ...verify.log import Log
from .attention import RingOfOne, SequenceParallel
from .mesh import all_reduce_max
from .shards import Split, gathered
from .traced import run_traced


def _key_mask(fused: type[FusedBlock], arguments: Arguments) -> Tensor | None:
    """The block's mask as (batch or 1, 1, 1, keys). One for each query or head cannot be split."""
    if (given := fused.mask(arguments)) is None:
        return None
    mask = fused.joint_mask(given, *(arguments[name] for name in fused.streams))
    mask = mask[:, None, None] if mask.ndim == 2 and len(mask) == arguments[fused.latent].shape[0] else mask
    mask = mask[(None,) * (4 - mask.ndim)]
    if mask.shape[1:] != (1, 1, sum(arguments[name].shape[1] for name in fused.streams)):
        raise NeedsAllTokens("has a mask for each query or head")
    return mask


class _Shard:
    """One call's shard for this rank."""

    def __init__(self, fused: type[FusedBlock], arguments: Arguments, forward: ForwardContext, split: Split) -> None:
        self._fused, self.whole, self._forward, self._split = fused, arguments, forward, split
        self._mask, self._lengths = _key_mask(fused, arguments), [arguments[x].shape[1] for x in fused.attended()]
        shared = {name: x for name, x in arguments.items() if name not in fused.streams}
        compact = map(compact_form, tree_leaves(shared))
        leaves = (leaf for x in compact for leaf in ((x.rows, x.index) if isinstance(x, Rows) else (x,)))
        sources = tuple(x for x in leaves if isinstance(x, Tensor))
        key = "pieces", len(sources), *self._lengths
        shards = forward.once(key, sources, lambda: fused.split_arguments(arguments, split, self._lengths))
        # A call that the stock block could take too.
        self.arguments = shared | shards | {name: split.stream(arguments[name]) for name in fused.streams}
        self.variant: Any = "split", split.batch_parts
        self.sizes: Any = len(self.arguments[fused.latent]), *self._lengths

    def all_reduce_max(self, values: list[float]) -> list[float]:
        return all_reduce_max(values, self._split.group)

    def attended_positions(self, lengths: Sequence[int]) -> Tensor:
        return self._split.exchanged_positions(lengths)

    def attention(self, inner: LocalAttention, kernels: Kernels) -> Attention:
        if self._split.token_parts == 1:
            return inner
        like, given_mask = self.arguments[self._fused.latent], self._fused.mask(self.whole)

        def exchanges() -> dict[str, Any]:
            streams = {
                "joint": (self._lengths, self._mask),
                "latent": ([self.whole[self._fused.latent].shape[1]], None),
            }
            return {role: self._split.exchange(*x, kernels, like) for role, x in streams.items()}

        sources = () if given_mask is None else (given_mask,)
        key = "exchange", len(sources), like.dtype, like.shape, kernels.name, *self._lengths
        return SequenceParallel(inner, self._forward.once(key, sources, exchanges))

    def attention_alone(self, inner: LocalAttention, kernels: Kernels) -> Attention:
        return RingOfOne(inner) if self._split.mesh.ring.size() > 1 else inner

    def as_sharded(self, output: Any) -> Any:
        """The block's output, as tensors that stand for the whole streams."""
        streams = self._fused.streams
        shards = zip(output if len(streams) > 1 else [output], streams, strict=True)
        whole = tuple(None if x is None else self._split.as_sharded(x, self.whole[name].shape[1]) for x, name in shards)
        return whole if len(whole) > 1 else whole[0]


def run_own_tokens(call: BlockCall, split: Split, inner: Callable[[BlockCall], Any], log: Log) -> Any:
    """The block's output. A block that cannot be split runs whole on every rank."""
    try:
        if call.patch.roles is None:
            return run_traced(call, split, inner, log)
        if (arguments := call.arguments) is None:
            raise NeedsAllTokens(UNEXPECTED)
        shard, lookup = _Shard(call.patch.roles, arguments, call.forward, split), call.modulation
        modulation = None if lookup is None else lambda layer: split.batch(lookup(layer))
        return shard.as_sharded(
            inner(replace(call, args=(), kwargs=shard.arguments, modulation=modulation, shard=shard))
        )
    except NeedsAllTokens as unsupported_reason:
        why, runs_stock = str(unsupported_reason), unsupported_reason.runs_stock
    log.fall_back("parallel", f"Every rank computes all of a {type(call.module).__name__} that {why}")
    args, kwargs = gathered((call.args, call.kwargs))
    whole = replace(call, args=args, kwargs=kwargs)
    return call.patch.run_stock(whole, why) if runs_stock else inner(whole)
