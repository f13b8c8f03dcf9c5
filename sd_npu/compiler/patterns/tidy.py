"""Removes differences of spelling before matching. Nothing here changes a result."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from ..aten import arguments, aten, storage
from .nodes import CASTS, RESHAPES, calls, same, shape, value


def is_barrier(node: Node) -> bool:
    """No read may be moved past it: it writes to a tensor, or is not an operator (autocast, say) at all."""
    if node.op != "call_function":
        return False
    schema = getattr(node.target, "_schema", None)
    return schema.is_mutable if schema else getattr(node.target, "__module__", "") not in ("_operator", "torch", "math")


def _takes_any_layout(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten" and not calls(node, aten.view_as_complex)


def _drop_no_ops(graph: Graph) -> None:
    for node in list(graph.nodes):
        if calls(node, *CASTS, *RESHAPES, aten.dropout, aten.slice, aten.alias, aten.expand):
            # After a change of layout it would be a no-op no longer, and these users need it.
            if calls(node, aten.contiguous) and any(not _takes_any_layout(user) for user in node.users):
                continue
            x: Any = node.args[0]
            after, before = value(node), value(x)
            alike = same(after.shape, before.shape) and same(after.stride(), before.stride())
            if alike and after.dtype == before.dtype and storage(node) == storage(x):
                node.replace_all_uses_with(x)
                graph.erase_node(node)


def _write_out_of_place(graph: Graph) -> None:
    """`x += y` on a tensor that nothing else can see is `x + y`."""
    aliases: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        seen = aliases[storage(node)]
        if is_barrier(node) and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            packet = getattr(aten, node.target.overloadpacket.__name__.removesuffix("_"), None)
            plain = getattr(packet, node.target._overloadname, None)
            private = seen == [node.args[0]] and seen[0].op == "call_function"
            alike = all(value(x).dtype in (value(node).dtype, torch.bool) for x in node.all_input_nodes if shape(x))
            if plain is not None and not plain._schema.is_mutable and private and alike:
                node.target = plain
                seen.clear()
        seen.append(node)


def _share_views(graph: Graph) -> None:
    """Blocks reshape the same table or mask again and again. As one node, it is prepared once."""
    known: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if calls(node, aten.unsqueeze, aten.slice, aten.select, aten.view, aten.expand):
            first = known.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _einsum_as_matmul(graph: Graph, node: Node) -> None:
    given = arguments(node)
    terms, arrow, out = given["equation"].replace(" ", "").partition("->")
    if not arrow or "." in terms or len(given["tensors"]) != 2:
        return
    left, right = terms.split(",")
    batch = [axis for axis in out if axis in left and axis in right]
    rows, columns = ([axis for axis in out if axis in term and axis not in batch] for term in (left, right))
    summed = [axis for axis in left if axis in right and axis not in out]
    if not (len(rows) == len(columns) == len(summed) == 1 and len(left) == len(right) == len(out)):
        return
    first, second = given["tensors"]
    if not same([shape(first)[left.index(summed[0])]], [shape(second)[right.index(summed[0])]]):
        return

    def emit(operator: Any, *args: Any) -> Node:
        new = graph.call_function(operator, args)
        new.meta = node.meta | {"val": operator(*(value(x) if isinstance(x, Node) else x for x in args))}
        return new

    def arranged(x: Node, have: Any, want: Any) -> Node:
        return x if list(have) == list(want) else emit(aten.permute.default, x, [have.index(axis) for axis in want])

    with graph.inserting_before(node):
        factors = arranged(first, left, batch + rows + summed), arranged(second, right, batch + summed + columns)
        node.replace_all_uses_with(arranged(emit(aten.matmul.default, *factors), batch + rows + columns, out))
    graph.erase_node(node)


def _reads_strides(node: Node) -> bool:
    return node.target is aten.view.dtype or calls(node, aten.as_strided, aten.sym_stride)


def tidy(graph: Graph) -> bool:
    """Returns whether layouts are free to change: true unless the graph writes to a tensor or reads its strides."""
    _drop_no_ops(graph)
    _write_out_of_place(graph)
    if any(is_barrier(node) or _reads_strides(node) for node in graph.nodes):
        return False
    _share_views(graph)
    for node in list(graph.nodes):
        if calls(node, aten.einsum):
            _einsum_as_matmul(graph, node)
        elif node.target in (aten.view.default, aten._unsafe_view.default, aten.view_as.default):
            node.target = aten.reshape_as.default if node.target is aten.view_as.default else aten.reshape.default
    return True
