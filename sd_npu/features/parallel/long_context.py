"""Attention across ranks as a module, for code that splits its own sequence. It is called as yunchang's is."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...blocks.attention import DENSE, AttentionSite
from ...errors import UnsupportedError
from ...ops.selection import select_kernels
from .attention import Exchange, Keys
from .mesh import naming_lost_ranks


def _groups() -> tuple[Any, Any]:
    """The Ulysses and ring groups: those that the program has set up with yunchang, or else all ranks."""
    chosen = getattr(sys.modules.get("yunchang.globals"), "PROCESS_GROUP", None)
    if getattr(chosen, "ULYSSES_PG", None) is not None:
        return chosen.ULYSSES_PG, chosen.RING_PG  # type: ignore[union-attr]
    return dist.group.WORLD if dist.is_initialized() else None, None


class LongContextAttention(nn.Module):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
    ) -> Tensor:
        """Attends over all ranks' tokens. All tensors are (batch, this rank's tokens, heads, head size)."""
        needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
        lacking = {"dropout": dropout_p, "windows": tuple(window_size) != (-1, -1), "softcap": softcap}
        lacking |= {"ALiBi": alibi_slopes is not None, "probabilities": return_attn_probs, "gradients": needs_gradients}
        lacking["causal mask for unequal lengths"] = causal and query.shape[1] != key.shape[1]
        if asked := [name for name, is_asked in lacking.items() if is_asked]:
            raise UnsupportedError(f"long-context attention is for inference, and has no {asked[0]}")
        ulysses, ring = _groups()
        ranks, (place, places) = ulysses.size() if ulysses else 1, (ring.rank(), ring.size()) if ring else (0, 1)
        kernels, tokens = select_kernels("auto", query.device, query.dtype), ranks * query.shape[1]
        if (groups := query.shape[2] // key.shape[2]) > 1:
            key, value = key.repeat_interleave(groups, 2), value.repeat_interleave(groups, 2)
        hops: list[Keys | None] = [None if causal and hop > place else Keys(None, None) for hop in range(places)]
        if causal:
            earlier = torch.ones(1, 1, tokens, tokens, dtype=torch.bool, device=query.device).tril()
            hops[0] = Keys(None, kernels.prepare_mask(earlier, query, tokens, tokens))
        exchange = Exchange(ulysses.group_name if ulysses else "", ranks, ring.group_name if ring else "", place, hops)
        site = AttentionSite("joint", softmax_scale or query.shape[-1] ** -0.5, None)
        with naming_lost_ranks():
            return exchange(DENSE, kernels, query, key, value, site)
