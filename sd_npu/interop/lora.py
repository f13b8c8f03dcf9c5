"""The places where fused code meets PEFT's LoRA layers."""

import inspect
from collections.abc import Callable
from typing import Any

from diffusers.utils import apply_lora_scale
from torch import Tensor, nn

from .copies import descendants, shallow_copy
from .hooks import is_hooked

_SCALING_WRAPPER = apply_lora_scale()(lambda: None).__code__


def call_with_scale_outside(
    forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[dict[str, Any]], Any]
) -> Any:
    """`run(kwargs)`, which calls `forward(*args, **kwargs)` in a graph, with the LoRA scale applied here.

    diffusers applies it by editing every LoRA layer around the forward. Traced, that edit gives a wrong graph.
    """
    if getattr(forward, "__code__", None) is not _SCALING_WRAPPER:
        return run(kwargs)
    name = inspect.getclosurevars(forward).nonlocals["kwargs_name"]
    return apply_lora_scale(name)(lambda model, **rest: run(rest))(args[0], **kwargs)


class _GivenResult(nn.Module):
    """In place of a LoRA's base layer: PEFT passes its extra arguments on, and the result is one of them."""

    def forward(self, x: Tensor, result: Tensor) -> Tensor:
        return result


_GIVEN_RESULT = _GivenResult()


def reads_base_weight(layer: Any) -> bool:
    """Whether PEFT's wrapper needs more of its base layer than a result, as DoRA and unmerging do."""
    is_lora = type(layer).__module__.startswith("peft.tuners.lora.")
    return not is_lora or bool(getattr(layer, "lora_variant", True)) or (layer.merged and layer.disable_adapters)


def adapters_of(layer: Any) -> nn.Module | None:
    """A twin of a plain LoRA layer that is called with the input and the base layer's result. None for any other."""
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear") or reads_base_weight(
        layer
    ):
        return None
    adapters = shallow_copy(layer)
    adapters._modules["base_layer"] = _GIVEN_RESULT
    is_dropping = any(isinstance(x, nn.Dropout) and x.training and x.p > 0 for x in descendants(adapters))
    return None if is_dropping or any(map(is_hooked, descendants(adapters))) else adapters


def adapter_state(layer: Any) -> str:
    """The settings of PEFT's wrapper that a result depends on."""
    return repr([getattr(layer, name, None) for name in ("active_adapters", "disable_adapters", "merged", "scaling")])
