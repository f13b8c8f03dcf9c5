"""GELU. A formula that is written out is recognised by its values, however it is arranged."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ...ops.reference import GeluForm, Kernels
from ..aten import arguments, aten
from . import fused
from .nodes import Match, calls, is_float, uncast

_CURVES = (aten.tanh, aten.erf, aten.sigmoid)
# All smooth, so that agreeing at every probe means agreeing between them.
_SMOOTH = (*_CURVES, aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.pow, aten.square, aten.neg)
_MAX_NODES = 16
_FORMS: tuple[GeluForm, ...] = ("none", "tanh", "fast")


def _formulas(root: Node, dtype: torch.dtype) -> list[Node]:
    """Every node that `root` is a formula of, and of nothing else, with one of the curves on the way."""
    found: list[Node] = []
    frontier, curved = {root}, False
    for _ in range(_MAX_NODES):
        node = max(frontier)  # the latest in the graph
        if not (calls(node, *_SMOOTH) and is_float(node)) or arguments(node).get("rounding_mode"):
            break
        curved = curved or calls(node, *_CURVES)
        frontier = frontier - {node} | {uncast(x, dtype) for x in node.all_input_nodes}
        if len(frontier) == 1 and curved:
            found += frontier
    return found


def _evaluate(node: Any, x: Node, probe: Tensor, dtype: torch.dtype) -> Any:
    node = uncast(node, dtype)
    if node is x or not isinstance(node, Node):
        return probe if node is x else node
    return node.target(*(_evaluate(arg, x, probe, dtype) for arg in node.args), **node.kwargs)  # type: ignore[operator]


def match_gelu(node: Node, dtype: torch.dtype) -> Match | None:
    if calls(node, aten.gelu):
        return Match(fused.gelu, (uncast(node.args[0]), arguments(node)["approximate"]))
    for x in _formulas(node, dtype):
        with unset_fake_temporarily():
            probe = torch.linspace(-4, 4, 200, dtype=torch.float64, device="cpu").sinh()
            got = _evaluate(node, x, probe, dtype)
            for form in _FORMS:
                if is_float(x) and torch.allclose(got, Kernels().gelu(probe, form), rtol=0, atol=2e-6):
                    return Match(fused.gelu, (x, form))
    return None
