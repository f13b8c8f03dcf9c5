"""Lowers a graph with npugraph_ex, which captures its kernel launches once and replays them."""

import os
from collections.abc import Callable
from typing import Any

from torch._functorch import config as autograd_config
from torch.fx import GraphModule, Node

from ..errors import UnsupportedError
from .aten import aten, is_random, retrace, source_line
from .dumps import Dump
from .vendor import load_vendor, own_config

# A capture is kept for each block's weight addresses and each shape. At the limit, replay is off for good.
_CAPTURES = 4096
_HOST_SYNCS = (aten.item, aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.is_nonzero)


def obstacle(config: Any) -> str | None:
    if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2":
        return "graph capture raises under TASK_QUEUE_ENABLE=2 (set it to 1)"
    if not hasattr(own_config("npugraph_ex", config), "clone_output"):
        return "this torch_npu's npugraph_ex cannot keep a replay's outputs: upgrade it, or use graph='ge'"
    return None


def _why_not_capturable(node: Node) -> str | None:
    if str(node.target) == "npu.npu_fusion_attention.default":
        return "is documented as not capturable (it serves float32, per-head masks and the 950)"
    if is_random(node):
        return "would replay the same random numbers"
    if getattr(node.target, "overloadpacket", None) in _HOST_SYNCS:
        # Dynamo passes a float that varies as a tensor on the host, and reads it back.
        is_python_float = node.all_input_nodes[0].op == "placeholder" and node.all_input_nodes[0].meta["val"].is_cpu
        return None if is_python_float else "waits for the device"
    return None


def lower(graph: GraphModule, inputs: list[Any], config: Any, dump: Dump) -> Any:
    vendor, graph = load_vendor("npugraph_ex"), retrace(graph)
    for node in graph.graph.nodes:
        if why := _why_not_capturable(node):
            raise UnsupportedError(f"{node.target} {why}; it comes from {source_line(node)}")
    config = own_config("npugraph_ex", config)
    config.clone_output = True  # or the next replay overwrites what the caller holds, as in two-pass guidance
    if int(config.capture_limit.value) == config.capture_limit.default:
        config.capture_limit = _CAPTURES
    with dump.listening_to(vendor.logger):
        compiled = vendor.get_npu_backend(compiler_config=config)(graph, inputs)
    return _without_alias_check(compiled)


def _without_alias_check(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The vendor's attention returns its `out` buffers, and its schema does not say so.

    torch looks for that in a graph's first call with the check on. It warns, or raises where CI is set.
    """
    if not hasattr(autograd_config, "check_custom_op_aliasing"):
        return compiled

    def run(*arguments: Any) -> Any:
        with autograd_config.patch(check_custom_op_aliasing=False):
            return compiled(*arguments)

    return run
