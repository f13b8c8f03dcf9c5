"""Attention as a chain of objects, so that a feature can wrap another's: ranks around sparse around dense."""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from ..ops.reference import Kernels, Mask

# What attends to what: the block's streams joined, its latent stream alone, or that stream to a context.
Role = Literal["joint", "latent", "cross"]


@dataclass(frozen=True)
class AttentionSite:
    role: Role
    scale: float
    mask: Mask | None


class Attention(Protocol):
    """Computes attention on (batch, tokens, heads, head size) tensors. It is traced into the block's graph."""

    def __call__(self, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite) -> Tensor: ...


class LocalAttention(Attention, Protocol):
    """Attention within one rank, which a ring can run on each part of the keys."""

    def with_lse(
        self, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite
    ) -> tuple[Tensor, Tensor]: ...


class DenseAttention:
    def __call__(self, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite) -> Tensor:
        return kernels.attention(query, key, value, site.mask, site.scale)

    def with_lse(
        self, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, site: AttentionSite
    ) -> tuple[Tensor, Tensor]:
        return kernels.attention_with_lse(query, key, value, site.mask, site.scale)


DENSE = DenseAttention()
