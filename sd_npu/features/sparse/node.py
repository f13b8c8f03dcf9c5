"""Self-attention as one node of a block's graph, which asks the feature how to run.

So one graph serves every layer, and dense and sparse steps alike.
"""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

from ...blocks.attention import AttentionSite, DenseAttention
from ...compiler.shards import python_operator
from ...ops.reference import TORCH, Kernels, Mask
from ...ops.registry import is_traced

# Takes the query, the key, the value, the mask, the scale, the role, and the kernels: from a graph, the names of
# those that were dropped.
Attend = Callable[[Tensor, Tensor, Tensor, Mask | None, float, str, Kernels | list[str]], Tensor]
running: ContextVar[Attend] = ContextVar("sd_npu_sparse")
_SEPARATOR = "\n"


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: list[Tensor], scale: float, role: str, dropped: str
) -> Tensor:
    names = dropped.split(_SEPARATOR) if dropped else []
    return running.get()(query, key, value, Mask(*mask) if mask else None, scale, role, names).contiguous()


_node = python_operator("sd_npu::self_attention", _attend)
_node.register_fake(lambda query, *_: query.new_empty(query.shape))


class SparseAttention(DenseAttention):
    def __call__(self, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite) -> Tensor:
        if site.role == "cross" or kernels is TORCH:  # the second is a check's reference
            return super().__call__(kernels, query, key, value, site)
        if not is_traced():
            return running.get()(query, key, value, site.mask, site.scale, site.role, kernels)
        mask = [] if site.mask is None else [x for x in site.mask if x is not None]
        dropped = _SEPARATOR.join(kernels.dropped)
        return _node(query, key, value, mask, site.scale, site.role, dropped)


SPARSE = SparseAttention()
