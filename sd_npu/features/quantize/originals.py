"""Frees the original weights of quantised layers, after which whatever needs them is refused before it starts."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ...errors import UnsupportedError
from ...runtime.model_parts import ModelParts
from ..refusals import refuse
from .layer import QuantizedLinear

Target = TypeVar("Target")


def _refuse(why: str, name: str, *_: Any, **__: Any) -> None:
    instead = ". sd_npu.save_quantized saves it as it is" * (name == "save_pretrained")
    raise UnsupportedError(f"{name} cannot work on this quantised model, as {why}{instead}")


def _refuse_freed_weights(model: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Refuses a state dict that holds a freed weight. One without, such as a LoRA's, loads."""
    for name, layer in model.named_modules():
        if (
            isinstance(layer, QuantizedLinear)
            and layer.host.original is None
            and f"{prefix}{name}.weight" in state_dict
        ):
            _refuse(layer.host.why_gone, "load_state_dict")


def free(layers: Sequence[QuantizedLinear], owners: Iterable[Any]) -> None:
    """Frees the layers' originals. `owners` are the pipeline and the models that hold them."""
    for layer in layers:
        layer.free_original()
    for owner in owners:
        refuse([owner], partial(_refuse, layers[0].host.why_gone), is_final=True)
        if isinstance(owner, nn.Module):
            owner.register_load_state_dict_pre_hook(_refuse_freed_weights)


def free_originals(target: Target) -> Target:
    """Frees, for good, the original weights that quantised layers keep on the host.

    Call it after a first request, whose check needs them. `restore`, saving and fusing a LoRA need them too, and refuse
    afterwards.
    """
    parts = ModelParts.within(target)
    if not (layers := [module for module in parts.modules if isinstance(module, QuantizedLinear)]):
        raise UnsupportedError(
            f"this {type(target).__name__} has no quantised layers: call accelerate with quantize first"
        )
    free(layers, [target, *(x for x in parts.models if not set(layers).isdisjoint(x.modules()))])
    return target
