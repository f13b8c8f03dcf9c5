"""Lowers a graph with npugraph_ex, which captures its kernel launches once and replays them."""

import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch._functorch import config as autograd_config
from torch.fx import GraphModule, Node

from ...errors import UnsupportedError
from ..aten import aten, copy_of, is_random, retrace, source_line
from ..dumps import Dump
from .vendor import load_vendor, own_config

# Each takes one of a card's 2,048 streams, and running out ends the process. There is one for each block and shape.
MOST_CAPTURES = 1500
_HOST_SYNCS = (aten.item, aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.is_nonzero)


def unsupported_reason(config: Any, device: torch.device) -> str | None:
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
        config.capture_limit = MOST_CAPTURES
    with dump.listening_to(vendor.logger):
        compiled = vendor.get_npu_backend(compiler_config=config)(copy_of(graph), inputs)
    weights = [index for index, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)]
    return _Captures(_without_alias_check(compiled), graph, weights)


class _Captures:
    """Keeps the captures of all graphs under the limit. The vendor's own limit is for each graph apart."""

    _all: ClassVar["weakref.WeakSet[_Captures]"] = weakref.WeakSet()

    def __init__(self, compiled: Callable[..., Any], uncaptured: GraphModule, weights: list[int]) -> None:
        self._compiled, self._uncaptured, self._weights = compiled, uncaptured, weights
        self._addresses: set[tuple[int, ...]] = set()
        self.limit: str | None = None
        self._all.add(self)

    def __call__(self, *inputs: Any) -> Any:
        if (addresses := tuple(inputs[index].data_ptr() for index in self._weights)) not in self._addresses:
            if sum(len(graph._addresses) for graph in self._all) >= MOST_CAPTURES:
                self.limit = f"the limit of {MOST_CAPTURES} captures was hit"
                return self._uncaptured(*inputs)
            self._addresses.add(addresses)
        return self._compiled(*inputs)


def _without_alias_check(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `compiled` so that it runs with torch's check for aliasing in custom operators off.

    The vendor's attention returns its `out` buffers, and its schema does not say so.
    torch looks for that in a graph's first call with the check on. It warns, or raises where CI is set.
    """
    if not hasattr(autograd_config, "check_custom_op_aliasing"):
        return compiled

    def run(*arguments: Any) -> Any:
        with autograd_config.patch(check_custom_op_aliasing=False):
            return compiled(*arguments)

    return run
