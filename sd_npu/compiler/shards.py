"""The nodes by which a traced graph deals with other ranks. They ask whoever runs it, so all ranks have one graph."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor


class Ranks(Protocol):
    """The ranks that share a call of a traced block. `lengths` are those of the streams joined along an axis."""

    parts: int
    attending: Sequence[int] | None  # the lengths of the self-attention that is being exchanged

    def all_reduce_max(self, values: list[float]) -> list[float]:
        """The largest of each value over the ranks."""

    def own_tokens(self, x: Tensor, axis: int, lengths: Sequence[int]) -> Tensor:
        """This rank's shard, in memory of its own. x may be a stand-in."""

    def all_tokens(self, shard: Tensor, axis: int, lengths: Sequence[int]) -> Tensor: ...

    def attended_positions(self, lengths: Sequence[int]) -> Tensor: ...

    def attention(
        self, qkv: Sequence[Tensor], mask: Tensor | None, scale: float, queries: Sequence[int], keys: Sequence[int],
        dropped: Sequence[str],
    ) -> Tensor:  # fmt: skip
        """This rank's queries on the keys of all. `mask` is over all keys; `dropped` names kernels not to use."""

    def stand_in(self, x: Any) -> Any:
        """For a stream that is spread over the ranks, a plain tensor of its whole shape. Otherwise x itself."""

    def whole(self, x: Any) -> Any:
        """The tensor that x stands in for, or x itself."""

    def as_whole(self, shard: Tensor, tokens: int) -> Tensor:
        """A tensor that passes for the whole stream, and is gathered when it has to be."""

    def cannot_split(self, why: str) -> None:
        """Records why a graph runs whole on every rank."""


running_ranks: ContextVar[Ranks] = ContextVar("sd_npu_ranks")


def _resized(x: Tensor, axis: int, size: Any) -> Tensor:
    return x.new_empty([size if index == axis % x.ndim else own for index, own in enumerate(x.shape)])


def shard_length(lengths: Sequence[Any], parts: int) -> Any:
    return sum((length + parts - 1) // parts for length in lengths)


def python_operator(name: str, function: Callable[..., Any]) -> Any:
    """An operator whose Python must run on every call, so no CUDA graph may hold it. torch 2.7 has no such tag."""
    settings: Any = {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
    return torch.library.custom_op(name, function, mutates_args=(), **settings)


def _node(fake: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    def define(function: Callable[..., Tensor]) -> Any:
        operator = python_operator(f"sd_npu::{function.__name__}", function)
        operator.register_fake(fake)
        return operator

    return define


@_node(lambda x, axis, lengths, parts: _resized(x, axis, shard_length(lengths, parts)))
def own_tokens(x: Tensor, axis: int, lengths: Sequence[int], parts: int) -> Tensor:
    return running_ranks.get().own_tokens(x, axis, lengths).contiguous()


@_node(lambda shard, axis, lengths: _resized(shard, axis, sum(lengths)))
def all_tokens(shard: Tensor, axis: int, lengths: Sequence[int]) -> Tensor:
    return running_ranks.get().all_tokens(shard, axis, lengths).contiguous()


@_node(lambda qkv, *_: qkv[0].new_empty(qkv[0].shape))
def exchanged_attention(
    qkv: Sequence[Tensor], mask: Tensor | None, scale: float, queries: Sequence[int], keys: Sequence[int], dropped: str
) -> Tensor:
    return running_ranks.get().attention(qkv, mask, scale, queries, keys, dropped.splitlines()).contiguous()
