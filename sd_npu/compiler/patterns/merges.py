"""Joins neighbouring fused nodes that a device can run as one kernel."""

from typing import Any

from torch.fx import Node

from ..aten import arguments, aten
from . import fused
from .nodes import Match, calls, is_last_axis, shape, value


def _is_only_for(node: Any, function: Any, user: Node) -> bool:
    return node.target is function and len(node.users) == 1 and value(node).dtype == value(user).dtype


def _parts(node: Any, axis: int) -> list[Any]:
    """What `node` joins along `axis`, if nothing else needs them joined."""
    if calls(node, aten.cat, aten.concat) and len(node.users) == 1:
        dim, parts = arguments(node)["dim"], list(node.args[0])
        alike = all(value(part).dtype == value(node).dtype and len(shape(part)) == len(shape(node)) for part in parts)
        if alike and (is_last_axis(dim, node) if axis == -1 else dim % len(shape(node)) == axis):
            return parts
    return [node]


def match_merge(node: Node) -> Match | None:
    args: Any = node.args
    for linear in (fused.linear, fused.encoded_linear):
        if node.target is fused.gelu and _is_only_for(args[0], linear, node) and args[0].args[3] is None:
            return Match(linear, (*args[0].args[:3], args[1]))
        if node.target is linear and len(args[0]) == 1 and len(parts := _parts(args[0][0], -1)) > 1:
            return Match(linear, (parts, *args[1:]))
    if node.target is fused.rope and len(shape(node)) == 4 and not args[3]:
        norms = _parts(args[0], 1)
        if all(_is_only_for(norm, fused.rms_norm, node) for norm in norms):
            streams, weights, epsilons = zip(*(norm.args for norm in norms), strict=True)
            if len(set(epsilons)) == 1:
                return Match(fused.norm_rope, (list(streams), list(weights), epsilons[0], args[1], args[2]))
    return None
