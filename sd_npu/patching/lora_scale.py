"""Keeps a call's LoRA scale out of graphs.

diffusers applies it by editing every LoRA layer around the forward. Traced, that edit gives a wrong graph.
"""

import inspect
from collections.abc import Callable
from typing import Any

from diffusers.utils import apply_lora_scale

_SCALING_WRAPPER = apply_lora_scale()(lambda: None).__code__


def call_with_scale_outside(
    forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[dict[str, Any]], Any]
) -> Any:
    """`run(kwargs)`, which calls `forward(*args, **kwargs)` in a graph, with the scale taken out and applied here."""
    if getattr(forward, "__code__", None) is not _SCALING_WRAPPER:
        return run(kwargs)
    name = inspect.getclosurevars(forward).nonlocals["kwargs_name"]
    return apply_lora_scale(name)(lambda model, **rest: run(rest))(args[0], **kwargs)
