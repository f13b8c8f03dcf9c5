"""RoPE. What a run of slices, stacks and negations does to the channels is found by running it on their numbers."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ...ops.reference import RopeMode
from ..aten import arguments, aten
from . import fused
from .nodes import (
    RESHAPES,
    Match,
    calls,
    either_order,
    is_float,
    is_last_axis,
    is_number,
    is_one,
    multiply_adds,
    operands,
    same,
    shape,
    uncast,
    value,
)

_MOVES = (aten.slice, aten.select, aten.narrow, aten.chunk, aten.split, aten.split_with_sizes, aten.unbind, aten.cat,
          aten.concat, aten.stack, aten.flip)  # fmt: skip
_MODES: tuple[RopeMode, ...] = ("interleaved", "half")


class _NotChannels(Exception):
    pass


def _run_on_numbers(node: Any, x: Node) -> Any:
    lead = len(shape(x)) - 1
    node = uncast(node)
    if isinstance(node, (list, tuple)):
        return [_run_on_numbers(part, x) for part in node]
    if node is x:
        return torch.arange(1, shape(x)[-1] + 1, device="cpu").view(*[1] * lead, -1)
    if not isinstance(node, Node):
        raise _NotChannels
    if node.target is operator.getitem:
        return _run_on_numbers(node.args[0], x)[node.args[1]]
    if calls(node, aten.neg) or operands(node, aten.mul)[1] == -1:
        return -_run_on_numbers(node.args[0], x)
    if calls(node, *RESHAPES) and same(shape(node)[:lead], shape(x)[:lead]) and all(map(is_number, shape(node)[lead:])):
        return _run_on_numbers(node.args[0], x).reshape(*[1] * lead, *shape(node)[lead:])
    if calls(node, *_MOVES) and not _inputs_of(node.args[1:], node.kwargs):
        numbers, given = _run_on_numbers(node.args[0], x), arguments(node)
        rank = (numbers[0] if isinstance(numbers, list) else numbers).ndim + calls(node, aten.stack)
        if all(axis % rank >= lead for axis in given.get("dims") or [given.get("dim", 0)]):
            return node.target(numbers, *node.args[1:], **node.kwargs)  # type: ignore[operator]
    raise _NotChannels


def _inputs_of(*values: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.map_arg(values, found.append)
    return found


def _channels(node: Any, x: Node, rank: int) -> list[int] | None:
    """Which of x's channels `node` holds, numbered from 1 and negative if negated. None if it is anything else."""
    if len(shape(node)) != rank:
        return None
    try:
        with unset_fake_temporarily():
            numbers: Tensor = _run_on_numbers(node, x)
            return numbers.flatten().tolist()
    except _NotChannels:
        return None


def _pairs(width: int, mode: RopeMode) -> tuple[list[int], list[int]]:
    numbers = list(range(1, width + 1))
    return (numbers[::2], numbers[1::2]) if mode == "interleaved" else (numbers[: width // 2], numbers[width // 2 :])


def _turned(width: int, mode: RopeMode) -> list[int]:
    partners: dict[int, int] = {}
    for first, second in zip(*_pairs(width, mode), strict=True):
        partners |= {first: -second, second: first}
    return [partners[number] for number in sorted(partners)]


def _whole(node: Any, root: Node) -> Any:
    """The tensor of the root's shape that `node` was cut from."""
    while isinstance(node := uncast(node), Node):
        if is_float(node) and same(shape(node), shape(root)):
            return node
        if not (node.target is operator.getitem or calls(node, *_MOVES, *RESHAPES, aten.neg)):
            break
        node = node.args[0]
    return None


def _match(x: Node, tables: tuple[Any, ...], width: int, mode: RopeMode) -> Match | None:
    """If all heads share the tables, whose last axis must be `width`. The layout follows from their shape."""
    sizes = shape(tables[0])
    if not (0 < len(sizes) <= len(shape(x)) and same(sizes[-1:], [width]) and same(sizes, shape(tables[-1]))):
        return None
    sizes = (1, 1, 1, *sizes)[-4:]
    heads_first = len(shape(x)) == 4 and not is_one(sizes[2])
    if heads_first and not is_one(sizes[1]):
        return None
    return Match(fused.rope, (x, [uncast(table) for table in tables], mode, heads_first))


def _with_full_tables(node: Node, dtype: torch.dtype, width: int) -> Match | None:
    """x * cos + turned(x) * sin"""
    for straight, turned, sin in multiply_adds(node, dtype):
        for x, cos in either_order(uncast(straight, dtype), aten.mul):
            if is_float(x) and is_float(cos) and is_float(sin) and same(shape(x), shape(node)):
                channels = _channels(turned, uncast(x), len(shape(node)))
                for mode in _MODES:
                    if channels == _turned(width, mode):
                        return _match(uncast(x), (cos, sin), width, mode)
    return None


def _unreshaped(node: Any, dtype: torch.dtype) -> Any:
    while calls(node := uncast(node, dtype), *RESHAPES):
        node = node.args[0]
    return node


def _as_complex(node: Node, dtype: torch.dtype, width: int) -> Match | None:
    """view_as_real(view_as_complex(x in pairs) * table)"""
    real, rank = _unreshaped(node, dtype), len(shape(node))
    if not calls(real, aten.view_as_real) or not same(shape(real)[:-2], shape(node)[:-1]):
        return None
    for number, table in either_order(real.args[0], aten.mul):
        if calls(number, aten.view_as_complex) and shape(table) and value(table).is_complex():
            x = _whole(number.args[0], node)
            if x is not None and _channels(number.args[0], x, rank + 1) == list(range(1, width + 1)):
                return _match(x, (table,), width // 2, "interleaved")
    return None


def _terms(node: Any, root: Node, dtype: torch.dtype) -> dict[tuple[Any, ...], Any]:
    """A sum or difference of two products, as {(x, *signed channels): table}."""
    node, terms = uncast(node, dtype), {}
    is_difference = calls(node, aten.sub)
    products = operands(node, aten.sub if is_difference else aten.add)
    for product, sign in zip(products, (1, -1 if is_difference else 1), strict=True):
        for part, table in either_order(uncast(product, dtype), aten.mul):
            x = _whole(part, root)
            if x is not None and is_float(table) and (channels := _channels(part, x, len(shape(root)))):
                terms[(x, *(sign * channel for channel in channels))] = uncast(table)
    return terms


def _pair_by_pair(node: Node, dtype: torch.dtype, width: int) -> Match | None:
    """a cos - b sin and b cos + a sin, side by side or interleaved"""
    joined = _unreshaped(node, dtype)
    if not calls(joined, aten.cat, aten.concat, aten.stack) or not is_last_axis(arguments(joined)["dim"], joined):
        return None
    parts = joined.args[0]
    if len(parts) != 2 or not all(same(shape(part), (*shape(node)[:-1], width // 2)) for part in parts):
        return None
    mode: RopeMode = "interleaved" if calls(joined, aten.stack) else "half"
    first, second = (_terms(part, node, dtype) for part in parts)
    a, b = _pairs(width, mode)
    for x in {key[0] for key in first}:
        cos, sin = first.get((x, *a)), first.get((x, *(-channel for channel in b)))
        if cos is not None and sin is not None and (second.get((x, *b)), second.get((x, *a))) == (cos, sin):
            return _match(x, (cos, sin), width // 2, mode)
    return None


def match_rope(node: Node, dtype: torch.dtype) -> Match | None:
    sizes = shape(node)
    if len(sizes) not in (3, 4) or not is_number(sizes[-1]) or sizes[-1] % 2:
        return None
    forms = (_with_full_tables, _as_complex, _pair_by_pair)
    return next(filter(None, (form(node, dtype, sizes[-1]) for form in forms)), None)
