"""What the patterns put in a graph: each function brings its arguments into the form that `ops` takes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.formats import FORMATS, EncodedWeight
from ...ops.reference import GeluForm, Kernels, RopeMode, RopeTables


@dataclass
class Site:
    """Where a fused function runs."""

    kernels: Kernels
    fast_gelu: bool
    dtype: torch.dtype  # of the result
    prepared: dict[Hashable, Any]  # tables and masks, which one graph shares
    attend: Callable[..., Tensor]  # `Kernels.attention`, or what a feature puts in its place

    def widen(self, *tensors: Tensor) -> list[Tensor]:
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors), self.dtype)
        return [_cast(x, self.dtype if dtype == torch.float64 else dtype) for x in tensors]

    def once(self, sources: Sequence[Tensor], form: tuple[Any, ...], prepare: Callable[[], Any]) -> Any:
        key = (*map(id, sources), self.kernels.name, *map(str, form))
        if key not in self.prepared:
            self.prepared[key] = (prepare(), sources)  # the sources are kept so that their ids stay theirs
        return self.prepared[key][0]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _row(weight: Tensor | None) -> Tensor | None:
    return weight if weight is None or weight.ndim == 1 else weight.flatten()


def rms_norm(site: Site, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    (x,) = site.widen(x)
    return site.kernels.rms_norm(x, _row(weight), eps)


def ada_layer_norm(site: Site, x: Tensor, shift: Tensor, scale: Tensor, new_axes: Sequence[int], eps: float) -> Tensor:
    (x,), scale = site.widen(x), functools.reduce(torch.unsqueeze, new_axes, scale)
    return site.kernels.ada_layer_norm(x, _with_rank(shift, x.ndim), _with_rank(scale, x.ndim), eps)


def gated_residual(site: Site, residual: Tensor, gate: Tensor, x: Tensor) -> Tensor:
    if max(part.itemsize for part in (residual, gate, x)) < site.dtype.itemsize:
        residual = residual.to(site.dtype)
    return site.kernels.gated_residual(residual, _with_rank(gate, x.ndim), x)


def gelu(site: Site, x: Tensor, form: GeluForm) -> Tensor:
    (x,) = site.widen(x)
    return site.kernels.gelu(x, "fast" if site.fast_gelu else form)


def linear(site: Site, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None, gelu: GeluForm | None) -> Tensor:
    return site.kernels.linear(inputs, weight, bias, "fast" if gelu and site.fast_gelu else gelu)


def encoded_linear(
    site: Site,
    inputs: Sequence[Tensor],
    weight: tuple[str, Sequence[Tensor], int],
    bias: Tensor | None,
    gelu: GeluForm | None,
) -> Tensor:
    """A quantised layer. `weight` is its format's name, that format's tensors, and the number of outputs."""
    format, inputs = FORMATS[weight[0]], [_cast(x, site.dtype) for x in inputs]
    encoded = EncodedWeight(format, dict(zip(format.tensors, weight[1], strict=True)), bias, weight[2])
    prepared = site.once(inputs, (format.name,), lambda: encoded.prepare(site.kernels, inputs))
    return encoded.multiply(site.kernels, prepared, "fast" if gelu and site.fast_gelu else gelu, inputs[0])


def _tables(site: Site, tables: Sequence[Tensor], like: Tensor, tokens: int, mode: RopeMode) -> RopeTables:
    """RoPE tables from cos and sin, at full or half width, or from one complex table."""

    def full(table: Tensor) -> Tensor:
        if table.shape[-1] != like.shape[-1]:
            table = torch.stack([table, table], -1 if mode == "interleaved" else -2).flatten(-2)
        return table.expand(-1, tokens, -1)

    def prepare() -> RopeTables:
        real = torch.view_as_real(tables[0].resolve_conj()).unbind(-1) if len(tables) == 1 else tables
        # Of a 4-D table's two middle axes, one is the heads', with size 1.
        flat = (_with_rank(x, 4).flatten(1, 2) if like.ndim == 4 else _with_rank(x, 3) for x in real)
        cos, sin = map(full, flat)
        return site.kernels.rope_tables(cos, sin, like, mode)

    return site.once(tables, (mode, like.dtype, like.ndim, like.shape[-1], tokens), prepare)


def rope(site: Site, x: Tensor, tables: Sequence[Tensor], mode: RopeMode, heads_first: bool) -> Tensor:
    (x,) = site.widen(x)
    prepared = _tables(site, tables, x, x.shape[2 if heads_first else 1], mode)
    if x.ndim == 3:
        return site.kernels.rope(x.unsqueeze(2), prepared, mode).squeeze(2)
    if heads_first:
        return site.kernels.rope(x.transpose(1, 2), prepared, mode).transpose(1, 2)
    return site.kernels.rope(x, prepared, mode)


def norm_rope(
    site: Site,
    streams: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    eps: float,
    tables: Sequence[Tensor],
    mode: RopeMode,
) -> Tensor:
    streams = site.widen(*streams)
    prepared = _tables(site, tables, streams[0], sum(stream.shape[1] for stream in streams), mode)
    return site.kernels.norm_rope(streams, [_row(weight) for weight in weights], eps, prepared, mode)


def attention(
    site: Site, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, inverted: bool = False
) -> Tensor:
    """Attention on (batch, heads, tokens, head size), or on the same without heads."""
    headless = query.ndim == 3
    query, key, value = (x.unsqueeze(2) if headless else x.transpose(1, 2) for x in site.widen(query, key, value))
    sizes = query.shape[1], key.shape[1]

    def prepare(mask: Tensor) -> Any:
        mask = ~mask if inverted and mask.dtype == torch.bool else mask
        mask = _with_rank(mask, 3).unsqueeze(1) if headless else _with_rank(mask, 4)
        return site.kernels.prepare_mask(mask, query, *sizes)

    form = (inverted, headless, query.dtype, query.shape[0], *sizes)
    prepared = None if mask is None else site.once([mask], form, lambda: prepare(mask))
    out = site.attend(site.kernels, query, key, value, prepared, scale)
    return out.squeeze(2) if headless else out.transpose(1, 2)


def softmax_attention(
    site: Site, query: Tensor, transposed_key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Attention as it is written out, where a bool mask is True for the keys that are left out."""
    return attention(site, query, transposed_key.transpose(-1, -2), value, mask, scale, inverted=True)
