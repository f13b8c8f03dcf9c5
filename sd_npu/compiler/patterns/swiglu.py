"""SwiGLU, and the linear layers whose output is only ever cut into parts."""

import operator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..aten import arguments, aten
from . import fused
from .nodes import Match, calls, either_order, emit, is_float, is_last_axis, is_number, is_one, same, shape, uncast


class Channels(NamedTuple):
    source: Any
    start: int
    stop: int


def channels_of(node: Any) -> Channels | None:
    """Which run of another tensor's channels `node` is, however it was cut. One that was not cut is its own."""
    sizes, start = shape(node), None
    if not (sizes and is_number(sizes[-1])):
        return None
    cut = node.args[0] if node.target is operator.getitem else node
    if calls(cut, aten.slice, aten.chunk, aten.split, aten.split_with_sizes) and is_number(shape(cut.args[0])[-1]):
        given = arguments(cut)
        if is_last_axis(given["dim"], cut.args[0]) and cut is not node:
            start = sum(part.shape[-1] for part in cut.meta["val"][: node.args[1]])
        elif is_last_axis(given["dim"], cut.args[0]) and given["step"] == 1 and is_number(given["start"] or 0):
            start = slice(given["start"], None).indices(shape(cut.args[0])[-1])[0]
    if not is_number(start) or (whole := channels_of(cut.args[0])) is None:
        return Channels(node, 0, sizes[-1])
    return Channels(whole.source, whole.start + start, whole.start + start + sizes[-1])  # type: ignore[operator]


def _under_silu(node: Any, dtype: torch.dtype) -> Any:
    if calls(node := uncast(node, dtype), aten.silu):
        return uncast(node.args[0])
    for x, curve in either_order(node, aten.mul):
        if calls(curve := uncast(curve, dtype), aten.sigmoid) and uncast(curve.args[0]) is uncast(x):
            return uncast(x)
    return None


def match_swiglu(node: Node, dtype: torch.dtype) -> Match | None:
    for activated, up in either_order(node, aten.mul):
        gate, up = _under_silu(activated, dtype), uncast(up)
        if not all(is_float(x) and same(shape(x), shape(node)) for x in (gate, up)):
            continue
        first, second = channels_of(gate), channels_of(up)
        if first and second and (first.source, first.stop) == (second.source, second.start):
            return Match(fused.swiglu, (emit(node, aten.slice.Tensor, first.source, -1, first.start, second.stop),))
        return Match(fused.silu_gate, (gate, up))
    return None


def _parts_of(node: Node, source: Node) -> dict[Node, Channels] | None:
    """The runs of channels that are read. None if anything reads `source` whole."""
    parts: dict[Node, Channels] = {}
    for user in node.users:
        for piece in user.users if isinstance(user.meta.get("val"), (list, tuple)) else [user]:
            if (run := channels_of(piece)) is None or run.source is not source:
                return None
            parts |= _parts_of(piece, source) or ({piece: run} if piece.users else {})
    return parts


def split_linear(node: Node) -> dict[Node, Match]:
    """Matches a linear layer whose output is only read in parts, as a layer for each part.

    Each uses a view of the weight. Kernels would first copy a part that is cut out of each token.
    """
    if node.target is not fused.linear or len(shape(node)) != 3 or is_one(shape(node)[1]):
        return {}
    inputs, weight, bias, gelu = node.args
    parts = _parts_of(node, node) or {}
    if len(parts) < 2 or any(first.stop > second.start for first, second in pairwise(sorted(parts.values()))):
        return {}

    def rows(x: Any, run: Channels) -> Any:
        return x and emit(node, aten.slice.Tensor, x, 0, run.start, run.stop)

    return {part: Match(fused.linear, (inputs, rows(weight, x), rows(bias, x), gelu)) for part, x in parts.items()}
