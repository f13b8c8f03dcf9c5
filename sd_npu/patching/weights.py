"""Turns the blocks' linear layers into int8 or host layers, and back."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..errors import UnsupportedError
from ..families.base import FusedBlock
from ..families.binding import PLAIN_TENSORS
from ..families.stand_in import FREED, StandInLinear
from ..modulation.layer import HostModulation
from ..options import KernelChoice, Options
from ..quantize.layer import ERROR_LIMIT, Int8Linear
from . import hooks

Plan = dict[nn.Linear, type[nn.Linear]]
NO_MODULATION = (
    "offload_modulation needs a pipeline or a transformer of Flux, SD3 or Qwen-Image whose layers no other tool has "
    "quantised. Wan's blocks have no such projections"
)
_NEED_ORIGINALS = ("save_pretrained", "fuse_lora", "unfuse_lora")


def _linear_layers(module: nn.Module) -> Iterator[Any]:
    """The model's own: not those of a LoRA, of an attention processor or of another quantiser."""
    if isinstance(module, StandInLinear) or (type(module) is nn.Linear and type(module.weight) in PLAIN_TENSORS):
        yield module
    elif "base_layer" in module._modules:
        yield from _linear_layers(module.get_submodule("base_layer"))
    else:
        for name, child in module.named_children():
            yield from () if name == "processor" else _linear_layers(child)


def plan_layers(modules: Iterable[nn.Module], blocks: Mapping[nn.Module, type[FusedBlock]], options: Options) -> Plan:
    """The class that each layer is to have. It changes nothing, and refuses what `convert` could not do."""
    modules = list(modules)
    plan: Plan = {layer: nn.Linear for layer in modules if isinstance(layer, StandInLinear)}
    for block, fused in blocks.items() if options.quantize or options.offload_modulation else ():
        modulations = {layer for name in fused.modulations for layer in _linear_layers(block.get_submodule(name))}
        for layer in _linear_layers(block):
            # Every token would take an int8 modulation's error, and it would save no time.
            if layer in modulations and options.offload_modulation:
                plan[layer] = HostModulation
            elif layer not in modulations and options.quantize and Int8Linear.fits(layer):
                plan[layer] = Int8Linear
    if options.quantize and Int8Linear not in plan.values():
        raise UnsupportedError(
            "quantize needs blocks of Flux, SD3, Qwen-Image or Wan whose layers no other tool has quantised"
        )
    if options.offload_modulation and HostModulation not in plan.values():
        raise UnsupportedError(NO_MODULATION)
    changing = {layer for layer, cls in plan.items() if type(layer) is not cls}
    if any(isinstance(layer, StandInLinear) and layer.kept.original is None for layer in changing):
        raise UnsupportedError(f"this model must stay in int8, as {FREED}")
    if changing and (hook := hooks.owner_of_weights(modules, any(type(x) is nn.Linear for x in changing))):
        raise UnsupportedError(
            f"{hook} has taken over the weights, so quantize and offload_modulation cannot change now: "
            "set them before it is enabled"
        )
    return plan


def _become(layer: Any, cls: type[nn.Linear], encoded: Any = None) -> None:
    if type(layer) is cls:
        return
    if cls is nn.Linear:
        state = layer.stock_state(stays_on_host=hooks.is_offloaded_sequentially(layer))
        vars(layer).clear()
        vars(layer).update(state)
    elif isinstance(layer, StandInLinear):
        layer.drop_stand_in()
    else:
        StandInLinear.take_weight(layer)
    hooks.change_class(layer, cls)
    if isinstance(layer, Int8Linear):
        layer.start(encoded)
    hooks.relist_tensors(layer)


def _configure(layer: nn.Linear, with_activations: bool, kernels: KernelChoice) -> None:
    if isinstance(layer, Int8Linear):
        layer.coding.with_activations, layer.coding.kernels = with_activations, kernels


@torch.no_grad()
def convert(
    plan: Plan, with_activations: bool = True, kernels: KernelChoice = "auto", parked: Mapping[Any, Any] | None = None
) -> None:
    """A layer at a time, each giving up its device memory first. If that fails, all are as they were."""
    before = {layer: (type(layer), vars(layer).get("coding")) for layer in plan}
    try:
        for layer, cls in plan.items():
            _become(layer, cls, (parked or {}).get(layer))
    except BaseException:
        for layer, (cls, coding) in before.items():
            _become(layer, cls)
            if coding is not None:
                _configure(layer, coding.with_activations, coding.kernels)
        raise
    for layer in plan:
        _configure(layer, with_activations, kernels)


def step_down_sensitive(
    block: nn.Module, run_twin: Callable[[], bool], agree: Callable[[list[float]], list[float]]
) -> dict[nn.Module, str] | None:
    """Measures the block's int8 layers during `run_twin`, and gives the worst their weights back.

    Returns those with the reason, or None if `run_twin` says that its input was of no use. `agree` gives the
    largest of each value over the ranks.
    """
    layers = [layer for layer in block.modules() if isinstance(layer, Int8Linear)]
    for layer in layers:
        layer.coding.is_measured, layer.coding.error = True, None
    try:
        is_conclusive = run_twin()
    finally:
        for layer in layers:
            layer.coding.is_measured = False
    is_inconclusive, *measured = agree([not is_conclusive, *(min(x.coding.error or 0, 1) for x in layers)])
    errors = [
        x for x, error in zip(layers, measured, strict=True) if error > ERROR_LIMIT and x.kept.original is not None
    ]
    if is_inconclusive and not errors:
        return None
    # An offload hook would not know a new parameter.
    cls = StandInLinear if hooks.owner_of_weights(block.modules(), True) else nn.Linear
    convert(dict.fromkeys(errors, cls))
    return dict.fromkeys(errors, f"is too sensitive for int8 (over {ERROR_LIMIT:.0%} off)")


def _refuse(name: str, *_: Any, **__: Any) -> None:
    raise UnsupportedError(f"{name} cannot work on this int8 model, as {FREED}")


def _refuse_freed_weights(model: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A LoRA is loaded this way too."""
    for name, layer in model.named_modules():
        if isinstance(layer, Int8Linear) and layer.kept.original is None and f"{prefix}{name}.weight" in state_dict:
            _refuse("load_state_dict")


def free(owners: Iterable[Any], layers: Iterable[Int8Linear]) -> None:
    """`owners` are the pipeline and its models. They refuse at once what would otherwise fail half way."""
    for layer in layers:
        layer.free_original()
    for owner in owners:
        vars(owner).update({name: functools.partial(_refuse, name) for name in _NEED_ORIGINALS if hasattr(owner, name)})
        if isinstance(owner, nn.Module):
            owner.register_load_state_dict_pre_hook(_refuse_freed_weights)
