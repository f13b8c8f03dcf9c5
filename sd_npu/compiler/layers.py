"""Linear layers that a graph cannot trace, as single nodes: offloaded, cast for each call, or quantised.

A graph names such a layer by its slot among those of the running block, so blocks of one kind still share the graph.
"""

from collections.abc import Sequence
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ..ops.formats import product_dtype

running_layers: ContextVar[Sequence[nn.Module]] = ContextVar("sd_npu_layers")


def _call(x: Tensor, slot: int, outputs: int) -> Tensor:
    return running_layers.get()[slot](x).contiguous()


def _call_encoded(
    x: Tensor, slot: int, outputs: int, format: str, encoded: list[Tensor], bias: Tensor | None
) -> Tensor:
    return _call(x, slot, outputs)


# The layer is called as it is, hooks and all.
called_linear = torch.library.custom_op("sd_npu::called_linear", _call, mutates_args=())
# One of our own. The patterns replace this by the kernels of its format, so only stock's reference calls the layer.
encoded_linear = torch.library.custom_op("sd_npu::encoded_linear", _call_encoded, mutates_args=())
for _operator in (called_linear, encoded_linear):
    _operator.register_fake(lambda x, slot, outputs, *_: x.new_empty(*x.shape[:-1], outputs, dtype=product_dtype(x)))


def calls_layers(graph: GraphModule) -> bool:
    return bool(graph.graph.find_nodes(op="call_function", target=torch.ops.sd_npu.called_linear.default))
