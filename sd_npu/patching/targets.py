"""Finds the models and blocks in whatever the user hands over."""

from collections.abc import Iterator
from typing import Any

from diffusers import ModelMixin
from torch import nn
from transformers import PreTrainedModel

from ..errors import UnsupportedError
from ..families import FAMILIES
from ..families.text_encoders import layer_kind
from ..families.vae import VAES
from .block import BlockPatch
from .components import CoderPatch, TextLayerPatch
from .model import ModelPatch, PreamblePatch
from .patch import Patch
from .session import Session
from .traced import TracedPatch

NO_FAMILY = "graph patterns"
_DENOISERS = ("unet", "transformer", "prior")


def named_modules(target: Any) -> Iterator[tuple[str, nn.Module]]:
    """Every module of a pipeline or a model, once, named from the target."""
    if isinstance(target, nn.Module):
        yield from target.named_modules()
        return
    components = getattr(target, "components", None)
    seen: set[nn.Module] = set()
    for name, component in components.items() if isinstance(components, dict) else ():
        if isinstance(component, nn.Module):
            yield from component.named_modules(seen, name)


def components_of(target: Any) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {type(target).__name__: getattr(target, "_orig_mod", target)}
    return {name: getattr(x, "_orig_mod", x) for name, x in named_modules(target) if "." not in name}


def denoisers_of(target: Any) -> list[nn.Module]:
    """A pipeline's transformers, or the module itself."""
    if isinstance(target, nn.Module):
        return [target]
    found = [module for name, module in components_of(target).items() if name.startswith("transformer")]
    if not found:
        raise UnsupportedError(f"expected a module, or a pipeline with a transformer, not a {type(target).__name__}")
    return found


def _refusal(target: Any) -> UnsupportedError:
    what = type(target).__name__
    denoisers = [part for name in _DENOISERS if isinstance(part := getattr(target, name, None), nn.Module)]
    if denoisers:
        what += f" (its model is a {type(denoisers[0]).__name__})"
    families = "; ".join(f"{f.name} ({', '.join(model.__name__ for model in f.models)})" for f in FAMILIES)
    return UnsupportedError(
        f"cannot accelerate {what}. Pass a loaded diffusers pipeline, transformer or VAE, or a block of {families}. "
        "For any other module, use sd_npu.compile"
    )


def _is_other_transformer(module: Any) -> bool:
    known = isinstance(module, tuple(model for family in FAMILIES for model in family.models))
    from_diffusers = any(cls.__module__.startswith("diffusers.models.transformers.") for cls in type(module).__mro__)
    return isinstance(module, ModelMixin) and from_diffusers and not known


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of its lists that have attention inside."""
    for child in module.children():
        attends = any("att" in type(inner).__name__.lower() for inner in child.modules())
        if isinstance(module, nn.ModuleList) and attends and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from blocks_of(child)


def _plan_traced(model: nn.Module, session: Session) -> dict[nn.Module, Patch]:
    name = type(model).__name__
    if not session.options.compile:
        raise UnsupportedError(
            f"{name} has no fused blocks, and its operators can only be found in a graph: leave compile on. "
            "graph='none' runs that graph uncompiled"
        )
    session.note(f"{name} has no fused blocks of its own: its operators are found by graph patterns")
    blocks = list(blocks_of(model)) if session.options.compile == "blocks" else []
    return {module: TracedPatch(session, NO_FAMILY) for module in blocks or [model]}


def plan_components(target: Any, session: Session) -> dict[nn.Module, Patch]:
    """For the target's VAE and text encoders, or for the target if it is one."""
    patches: dict[nn.Module, Patch] = {}
    for name, part in components_of(target).items():
        if isinstance(part, VAES):
            patches |= {x: CoderPatch(session, "VAE") for x in (part.encoder, part.decoder) if x is not None}
        elif isinstance(part, PreTrainedModel) and (part is target or name.startswith("text_encoder")):
            patches |= {x: TextLayerPatch(session, "text encoder") for x in part.modules() if layer_kind(x)}
    return patches


def plan_patches(target: Any, session: Session) -> dict[nn.Module, Patch]:
    """A patch for each supported model and each of its blocks. Changes nothing."""
    target = getattr(target, "_orig_mod", target)  # what torch.compile wraps
    patches: dict[nn.Module, Patch] = {}
    for family in FAMILIES:
        models = [module for _, module in named_modules(target) if isinstance(module, family.models)]
        patches |= {model: ModelPatch(session, family) for model in models}
        if preamble := family.preamble:
            patches |= {getattr(x, preamble.name): PreamblePatch(session, family.name, preamble) for x in models}
        for module in (target, *(inner for model in models for inner in model.modules())):
            for fused in family.blocks:
                if isinstance(module, fused.stock):
                    patches[module] = BlockPatch(session, family.name, fused)
    for name, module in named_modules(target):
        is_outermost = module is target or (not isinstance(target, nn.Module) and "." not in name)
        if is_outermost and _is_other_transformer(module):
            patches |= _plan_traced(module, session)
    # Beside a UNet they would hide that the model itself is not supported.
    if patches or isinstance(target, nn.Module):
        patches |= plan_components(target, session)
    if not patches:
        raise _refusal(target)
    return patches
