"""Follows the axis of the tokens through the operators that move or reshape other axes. Axes count from the last."""

import math
from typing import Any

from torch.fx import Node

from .aten import arguments, aten
from .patterns.nodes import TRANSPOSES, calls, same, shape, value

SIZED_RESHAPES = (aten.reshape, aten.view, aten._unsafe_view)
_ALONG_AN_AXIS = (aten.slice, aten.select, aten.narrow, aten.chunk, aten.split, aten.split_with_sizes, aten.unbind,
                  aten.squeeze, aten.unflatten, aten.mean, aten.sum, aten.softmax, aten.cat, aten.concat)  # fmt: skip


def _rank(node: Any) -> int:
    first = value(node)[0] if isinstance(value(node), (list, tuple)) else value(node)
    return first.ndim


def touched_axes(node: Node, rank: int) -> list[int] | None:
    """The axes of its first input that an operator works along, counted from the first. None if that is not known."""
    given = arguments(node) if hasattr(node.target, "_schema") else {}
    if calls(node, aten.flatten):
        return list(range(given["start_dim"] % rank, given["end_dim"] % rank + 1))
    if calls(node, aten.pad):
        return list(range(rank - len(given["pad"]) // 2, rank))
    dims = given.get("dim") if calls(node, *_ALONG_AN_AXIS) else None
    return (
        [x % rank for x in (dims if isinstance(dims, (list, tuple)) else [dims])] or None if dims is not None else None
    )


def axis_after(node: Node, source: Node, axis: int) -> int | None:
    """Where that axis of `source` is in the result. None if the operator mixes or moves the tokens, or is unknown."""
    before, after = _rank(source), _rank(node) if node.users and value(node) is not None else 0
    place, sizes = axis + before, shape(source)
    given: Any = node.args
    if calls(node, *TRANSPOSES):
        first, second = (x % before for x in given[1:3])
        return {first: second, second: first}.get(place, place) - after
    if calls(node, aten.permute):
        return [x % before for x in given[1]].index(place) - after
    if calls(node, aten.unsqueeze, aten.stack):
        return axis if arguments(node)["dim"] % after <= place else axis - 1
    if calls(node, aten.expand):
        return axis
    if calls(node, *SIZED_RESHAPES) and node.target is not aten.view.dtype:
        ahead = math.prod(sizes[:place]), sizes[place]
        fits = (x for x in range(after) if same((math.prod(shape(node)[:x]), shape(node)[x]), ahead))
        return next((x - after for x in fits), None)
    if (touched := touched_axes(node, before)) is None or place in touched or min(touched) < place < max(touched):
        return None
    return axis if touched[0] < place else place - after
