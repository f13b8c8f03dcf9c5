"""RMSNorm, the adaptive norms and the gated residual."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from ..aten import arguments, aten
from . import fused
from .nodes import (
    Match,
    calls,
    either_order,
    emit,
    is_float,
    is_last_axis,
    is_number,
    is_one,
    multiply_adds,
    operands,
    same,
    shape,
    uncast,
    unscaled,
)


def _averaged(node: Any, dtype: torch.dtype) -> Any:
    """x, where node is its mean over the last axis, which is kept."""
    total, factor = unscaled(node, dtype)
    if not calls(total, aten.mean, aten.sum):
        return None
    given = arguments(total)
    x = given["self"]
    if not (given.get("keepdim") and is_last_axis(given.get("dim"), x)):
        return None
    count = 1 if calls(total, aten.mean) else shape(x)[-1]
    return uncast(x, dtype) if is_number(count) and abs(factor * count - 1) < 1e-12 else None


def _squared(node: Any) -> Any:
    base, exponent = operands(node, aten.pow)
    first, second = map(uncast, operands(node, aten.mul))
    if calls(node, aten.square) or exponent == 2:
        return uncast(node.args[0] if base is None else base)
    return first if first is second else None


def _root_of(node: Any) -> Any:
    base, exponent = operands(node, aten.pow)
    return node.args[0] if calls(node, aten.sqrt) else base if exponent == 0.5 else None


def _inverse_root_of(node: Any, dtype: torch.dtype) -> Any:
    node, factor = unscaled(node, dtype)  # 1 / x is traced as reciprocal(x) * 1
    base, exponent = operands(node, aten.pow)
    if factor != 1:
        return None
    if calls(node, aten.reciprocal):
        return _root_of(uncast(node.args[0], dtype))
    return node.args[0] if calls(node, aten.rsqrt) else base if exponent == -0.5 else None


def _divisions_by_a_root(node: Any, dtype: torch.dtype) -> Iterator[tuple[Any, Any, float]]:
    """Every way to read `node` as x / sqrt(spread + eps)."""
    node = uncast(node, dtype)
    x, divisor = operands(node, aten.div)
    readings = [(x, _root_of(uncast(divisor, dtype)))]
    readings += [(x, _inverse_root_of(factor, dtype)) for x, factor in either_order(node, aten.mul)]
    for x, under_root in readings:
        if under_root is not None and is_float(x):
            under_root = uncast(under_root, dtype)
            sums = [(spread, eps) for spread, eps in either_order(under_root, aten.add) if is_number(eps)]
            spread, eps = sums[0] if sums else (under_root, 0.0)
            yield uncast(x), uncast(spread, dtype), float(eps)


def _is_a_row(node: Any, x: Any) -> bool:
    """Whether `node` has just one value for each channel of x."""
    sizes = shape(node)
    fits = is_float(node) and 0 < len(sizes) <= len(shape(x))
    return fits and same(sizes[-1:], shape(x)[-1:]) and all(map(is_one, sizes[:-1]))


def _rms_norm_parts(node: Any, dtype: torch.dtype) -> tuple[Any, Any, float] | None:
    node = uncast(node, dtype)
    if calls(node, aten.rms_norm):
        given = arguments(node)
        x, eps = given["input"], given["eps"]
        if eps is None:
            eps = torch.finfo(torch.promote_types(x.meta["val"].dtype, torch.float32)).eps
        return (uncast(x), given["weight"], eps) if len(given["normalized_shape"]) == 1 and is_number(eps) else None
    if getattr(node, "target", None) is operator.getitem and str(node.args[0].target) == "npu.npu_rms_norm.default":
        x, weight, eps = arguments(node.args[0]).values()  # diffusers calls it wherever torch_npu is installed
        return (uncast(x), weight, eps) if node.args[1] == 0 and len(shape(weight)) == 1 and is_number(eps) else None
    for numerator, spread, eps in _divisions_by_a_root(node, dtype):
        x = _squared(_averaged(spread, dtype))
        if x is numerator:
            return x, None, eps
        for factor, weight in either_order(uncast(numerator, dtype), aten.mul):
            if x is uncast(factor) and _is_a_row(weight, x):
                return x, weight, eps
    return None


def _weighted_rms_norm(node: Any, dtype: torch.dtype) -> tuple[Any, Any, float] | None:
    parts = _rms_norm_parts(node, dtype)
    for normed, weight in either_order(uncast(node, dtype), aten.mul):
        inner = _rms_norm_parts(normed, dtype)
        if inner is not None and inner[1] is None and _is_a_row(weight, inner[0]):
            parts = inner[0], weight, inner[2]
    return (parts[0], uncast(parts[1]), parts[2]) if parts and same(shape(parts[0]), shape(node)) else None


def match_rms_norm(node: Node, dtype: torch.dtype) -> Match | None:
    return (parts := _weighted_rms_norm(node, dtype)) and Match(fused.rms_norm, parts)


def _centred(node: Any, dtype: torch.dtype) -> Any:
    x, mean = operands(uncast(node, dtype), aten.sub)
    return uncast(x) if x is not None and _averaged(mean, dtype) is uncast(x, dtype) else None


def _variance_of(node: Any, dtype: torch.dtype) -> Any:
    if not calls(node, aten.var):
        return _centred(_squared(_averaged(node, dtype)), dtype)
    given = arguments(node)
    biased = given.get("unbiased") is False or given.get("correction") == 0
    over_rows = given.get("keepdim") and is_last_axis(given.get("dim"), given["self"])
    return uncast(given["self"]) if biased and over_rows else None


def _plain_layer_norm(node: Any, dtype: torch.dtype) -> tuple[Any, float] | None:
    node = uncast(node, dtype)
    if calls(node, aten.layer_norm):
        given = arguments(node)
        plain = given["weight"] is None and given["bias"] is None and len(given["normalized_shape"]) == 1
        return (uncast(given["input"]), given["eps"]) if plain and is_number(given["eps"]) else None
    for numerator, spread, eps in _divisions_by_a_root(node, dtype):
        x = _centred(numerator, dtype)
        if x is not None and x is _variance_of(spread, dtype):
            return x, eps
    return None


def _modulates(node: Any, x: Any) -> bool:
    return is_float(node) and len(shape(node)) > 0 and same(shape(node)[-1:], shape(x)[-1:])


def _match_ada_layer_norm(node: Node, dtype: torch.dtype) -> Match | None:
    for shift, normed, factor in multiply_adds(node, dtype):
        norm = _plain_layer_norm(normed, dtype)
        if not (norm and same(shape(norm[0]), shape(node)) and _modulates(shift, node) and _modulates(factor, node)):
            continue
        new_axes: list[int] = []
        while calls(factor := uncast(factor, dtype), aten.unsqueeze):  # (1 + scale)[:, None]
            new_axes.insert(0, factor.args[1])
            factor = factor.args[0]
        for one, scale in either_order(factor, aten.add):
            if one == 1 and is_float(scale):
                scale = functools.reduce(
                    lambda x, axis: emit(node, aten.unsqueeze.default, x, axis), new_axes, uncast(scale)
                )
                return Match(fused.ada_layer_norm, (norm[0], uncast(shift), scale, norm[1]))
    return None


def _is_one_plus(node: Any, dtype: torch.dtype) -> bool:
    """Whether `node` is 1 + scale, also where each token looks its own up."""
    if calls(node := uncast(node, dtype), aten.unsqueeze, aten.index_select, aten.where):
        return _is_one_plus(node.args[-1 if calls(node, aten.where) else 0], dtype)
    return any(one == 1 for one, _ in either_order(node, aten.add))


def _match_modulated_norm(node: Node, dtype: torch.dtype) -> Match | None:
    """Matches norm(x) * (1 + scale), with or without a shift, for LayerNorm or RMSNorm."""
    products = () if _weighted_rms_norm(node, dtype) else either_order(node, aten.mul)  # the factor is then its weight
    unshifted = ((None, *factors) for factors in products)
    for shift, normed, factor in (*multiply_adds(node, dtype), *unshifted):
        if not (_modulates(factor, node) and _is_one_plus(factor, dtype) and same(shape(normed), shape(node))):
            continue
        if shift is not None and not _modulates(shift, node):
            continue
        if shift is not None and len(normed.users) > 1 and _weighted_rms_norm(normed, dtype):
            return Match(fused.modulate, (normed, uncast(shift), uncast(factor)))  # one norm serves them all
        if parts := _weighted_rms_norm(normed, dtype):
            return Match(fused.ada_rms_norm, (parts[0], uncast(shift), uncast(factor), uncast(parts[1]), parts[2]))
        if norm := _plain_layer_norm(normed, dtype):
            return Match(fused.scaled_layer_norm, (norm[0], uncast(shift), uncast(factor), norm[1]))
    return None


def match_adaln(node: Node, dtype: torch.dtype) -> Match | None:
    return _match_ada_layer_norm(node, dtype) or _match_modulated_norm(node, dtype)


def match_gated_residual(node: Node, dtype: torch.dtype) -> Match | None:
    for residual, gate, x in multiply_adds(node, dtype):
        whole = all(is_float(part) and same(shape(part), shape(node)) for part in (residual, x))
        if whole and _modulates(gate, node):
            return Match(fused.gated_residual, (uncast(residual), uncast(gate), uncast(x)))
    return None
