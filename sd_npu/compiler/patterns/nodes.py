"""Questions that the patterns ask of nodes. An argument may be anything, so that a failed question chains as None."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..aten import arguments, aten

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
CASTS = (aten.to, aten._to_copy, aten.type_as, aten.contiguous, aten.clone)
RESHAPES = (aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.unsqueeze, aten.squeeze, aten.view_as,
            aten.reshape_as, aten._unsafe_view)  # fmt: skip

TRANSPOSES = (aten.transpose, aten.swapaxes, aten.swapdims)


class Match(NamedTuple):
    """What a pattern found: the root node equals this function of `fused`, on these arguments."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else None


def emit(before: Node, operator: Any, *args: Any, **kwargs: Any) -> Node:
    """Inserts a call of `operator` ahead of `before`, and returns the new node."""
    with before.graph.inserting_before(before):
        new = before.graph.call_function(operator, args, kwargs)
    given, named = map_arg((args, kwargs), value)
    new.meta = before.meta | {"val": operator(*given, **named)}
    return new


def is_float(node: Any) -> bool:
    return isinstance(value(node), Tensor) and value(node).dtype in FLOATS


def is_number(x: Any) -> bool:
    return isinstance(x, (int, float)) and not isinstance(x, bool)


def calls(node: Any, *operators: Any) -> bool:
    return isinstance(node, Node) and getattr(node.target, "overloadpacket", None) in operators


def shape(node: Any) -> Sequence[Any]:
    return tuple(value(node).shape) if isinstance(value(node), Tensor) else ()


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether sizes are equal for every input that the graph accepts, not only for this one."""
    with disable_proxy_modes_tracing():  # torch 2.9 would record the question, about sizes that its trace may not know
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def is_one(size: Any) -> bool:
    return same([size], [1])


def hint(size: Any) -> int:
    """What a size was when the graph was traced."""
    return size if isinstance(size, int) else size.node.hint or 0


def is_last_axis(dims: Any, node: Any) -> bool:
    return (list(dims) if isinstance(dims, (list, tuple)) else [dims]) in ([-1], [len(shape(node)) - 1])


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


def uncast(node: Any, result: torch.dtype | None = None) -> Any:
    """Looks through casts that lose nothing, or no more than rounding to `result` will lose anyway."""
    while calls(node, *CASTS) and is_float(node) and is_float(node.args[0]):
        after, before = value(node), value(node.args[0])
        harmless = _holds(after.dtype, before.dtype) or (result is not None and _holds(after.dtype, result))
        if not harmless or after.device != before.device:
            break
        node = node.args[0]
    return node


def operands(node: Any, operator: Any) -> tuple[Any, Any]:
    """The two operands, if `node` is a plain call of `operator` (add, sub, mul, div or pow). Else (None, None)."""
    if not calls(node, operator):
        return None, None
    given = arguments(node)
    return node.args[:2] if given.get("alpha", 1) == 1 and given.get("rounding_mode") is None else (None, None)


def either_order(node: Any, operator: Any) -> Iterator[tuple[Any, Any]]:
    first, second = operands(node, operator)
    if first is not None:
        yield first, second
        yield second, first


def multiply_adds(node: Any, result: torch.dtype) -> Iterator[tuple[Any, Any, Any]]:
    """Every way to read `node` as a + b * c."""
    if calls(node, aten.addcmul) and arguments(node)["value"] == 1:
        a, b, c = node.args[:3]
        yield from ((a, b, c), (a, c, b))
    for a, product in either_order(node, aten.add):
        yield from ((a, b, c) for b, c in either_order(uncast(product, result), aten.mul))


def unscaled(node: Any, result: torch.dtype) -> tuple[Any, float]:
    """(x, c) where node is x times the constant c."""
    node = uncast(node, result)
    x, divisor = operands(node, aten.div)
    factors = [(x, 1 / divisor)] if is_number(divisor) and divisor else list(either_order(node, aten.mul))
    for x, factor in factors:
        if is_number(factor) and is_float(x):
            x, more = unscaled(x, result)
            return x, factor * more
    return node, 1.0
