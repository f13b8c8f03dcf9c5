"""Drops transposes that undo each other. They are free views in PyTorch, but each is a node that moves data in GE."""

from typing import Any

from torch.fx import Graph

from ...aten import aten


def _order(node: Any) -> list[int] | None:
    """The axes of its input, in the order that `node` gives them. None if it is no transpose."""
    if node.target not in (aten.permute.default, aten.transpose.int) or not (rank := node.meta["val"].ndim):
        return None
    if node.target is aten.permute.default:
        return [axis % rank for axis in node.args[1]]
    first, second = (axis % rank for axis in node.args[1:])
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


def cancel_transposes(graph: Graph) -> None:
    """Such pairs surround attention: the model puts the heads first for SDPA, and our kernel wants them back."""
    for node in list(graph.nodes):
        if (outer := _order(node)) is None or any(user.op == "output" for user in node.users):
            continue
        (source,) = node.all_input_nodes
        if (inner := _order(source)) is not None and [inner[axis] for axis in outer] == sorted(outer):
            node.replace_all_uses_with(source.all_input_nodes[0])
            graph.erase_node(node)
            if not source.users:
                graph.erase_node(source)
