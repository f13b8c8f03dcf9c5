"""A block's active LoRAs as plain tensors of a few shapes, so that they are inputs of its graph.

Names, scales and the number of adapters then cost no compile. The tensors are made anew for each call: nothing counts
a hot-swap, which writes through `.data`.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..interop.copies import descendants
from ..interop.lora import Adapter, active_adapters, base_of, is_wrapper
from .host_linear import HostLinear

_SMALL_RANK, _RANK_STEP = 32, 128


class LowRank(NamedTuple):
    """All adapters of one layer side by side, scaled, and padded with zeros."""

    down: Tensor
    up: Tensor
    bias: Tensor | None


def _linear_layers(module: nn.Module) -> list[nn.Module]:
    """The linear layers in `module`. PEFT's wrappers count as such, and what they hold does not."""
    if isinstance(base_of(module), nn.Linear):
        return [module]
    return [layer for child in module.children() for layer in _linear_layers(child)]


class BlockAdapters:
    """A block's active LoRAs, padded to a few shapes so that calls can share a graph.

    Up to rank 128 they take one of three forms: on the block's attention alone, or on all its layers in two ranks. A
    layer that has no adapter of its own gets zeros.
    """

    def __init__(self, block: nn.Module) -> None:
        modules = descendants(block)
        wrappers = [x for x in modules if is_wrapper(x)]
        self._active = {x: found for x in wrappers if (found := active_adapters(x)) is not None}
        self._covered: set[nn.Module] = set()
        self.form: Hashable = None  # calls that differ in it cannot share a graph
        if adapted := {layer for layer, found in self._active.items() if found}:
            attention = {layer for x in modules if hasattr(x, "processor") for layer in _linear_layers(x)}
            self._covered = attention if adapted <= attention else set(_linear_layers(block))
            most = max(sum(len(x.down) for x in found) for found in self._active.values())
            is_small = most <= _SMALL_RANK and not adapted <= attention
            self._rank = _SMALL_RANK if is_small else _RANK_STEP * math.ceil(most / _RANK_STEP)
            self._has_bias = any(x.bias is not None for found in self._active.values() for x in found)
            self.form = adapted <= attention, self._rank, self._has_bias

    def base_of(self, layer: nn.Module) -> nn.Module:
        """The layer inside PEFT's wrapper, if we stand in for that. Else the layer itself."""
        return base_of(layer) if layer in self._active else layer

    def of(self, layer: nn.Module) -> LowRank | None:
        """The layer's adapters, to add to its base layer's result. None if they do not cover it."""
        if layer not in self._covered:
            return None
        base: Any = base_of(layer)
        like, found = base.placement if isinstance(base, HostLinear) else base.weight, self._active.get(layer, [])
        adapters = [Adapter(x.down.to(like), x.up.to(like), x.bias, x.scale) for x in found]
        spare = self._rank - sum(len(x.down) for x in adapters)
        down = torch.cat([*(x.down for x in adapters), like.new_zeros(spare, base.in_features)])
        up = torch.cat([*(x.up * x.scale for x in adapters), like.new_zeros(base.out_features, spare)], 1)
        biases = (x.bias.to(like) * x.scale for x in adapters if x.bias is not None)
        bias = sum(biases, like.new_zeros(base.out_features)) if self._has_bias else None
        return LowRank(down.detach(), up.detach(), None if bias is None else bias.detach())
