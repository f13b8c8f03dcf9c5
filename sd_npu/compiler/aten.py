"""Traces to ATen before dispatch, where every spelling of an operator has one name and composites are still whole."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

aten: Any = torch.ops.aten
_TORCH_FOLDER = torch.__file__.removesuffix("__init__.py")


def examples(graph: GraphModule) -> list[Any]:
    """Stand-ins for a traced graph's inputs, with their symbolic sizes."""
    values = [node.meta.get("val", node.meta.get("example_value")) for node in graph.graph.find_nodes(op="placeholder")]
    mode = getattr(torch._guards.TracingContext.try_get(), "fake_mode", None) or detect_fake_mode(values)
    return [mode.from_tensor(x) if isinstance(x, Tensor) and x.fake_mode is not mode else x for x in values]  # type: ignore[attr-defined, union-attr]


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> GraphModule:
    with preserve_node_meta():
        return make_fx(function, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)(*inputs)


def retrace(graph: GraphModule, interpreter: Interpreter | None = None) -> GraphModule:
    """`graph`, as `interpreter` runs it, in plain ATen. A compiler can take the result in its place."""
    run = (interpreter or Interpreter(graph)).run
    traced = trace(lambda *inputs: run(*inputs), examples(graph))
    traced.graph.set_codegen(torch.fx.graph.CodeGen())
    # What Dynamo knows of each input, above all whether it is a weight, whose address a capture may rely on.
    for old, new in zip(*(x.graph.find_nodes(op="placeholder") for x in (graph, traced)), strict=True):
        new.name = new.target = old.name
        new.meta.update({key: old.meta[key] for key in ("tensor_dict",) if key in old.meta})
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    if hasattr(graph, "_param_name_to_source"):
        traced._param_name_to_source = graph._param_name_to_source
    traced.recompile()
    return traced


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    return bool(given.get("train", True) and given.get("dropout_p", 1))


def source_line(node: Node) -> str:
    """The innermost line outside torch that produced `node`."""
    frames = re.findall(r'File "(.+)", line (\d+).*\n *(.*)', node.meta.get("stack_trace") or "")
    lines = [f"{file}:{number}: {code}" for file, number, code in frames if not file.startswith(_TORCH_FOLDER)]
    return lines[-1] if lines else "an unknown line"
