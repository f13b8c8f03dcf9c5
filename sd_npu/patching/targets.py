"""Finds the models and blocks in whatever the user hands over."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..errors import UnsupportedError
from ..families import FAMILIES
from .block import BlockPatch
from .model import ModelPatch
from .patch import Patch
from .session import Session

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


def _refusal(target: Any) -> UnsupportedError:
    what = type(target).__name__
    denoisers = [part for name in _DENOISERS if isinstance(part := getattr(target, name, None), nn.Module)]
    if denoisers:
        what += f" (its model is a {type(denoisers[0]).__name__})"
    families = "; ".join(f"{f.name} ({', '.join(model.__name__ for model in f.models)})" for f in FAMILIES)
    return UnsupportedError(
        f"cannot accelerate {what}. Pass a loaded diffusers pipeline, model or block of a supported family: {families}"
    )


def plan_patches(target: Any, session: Session) -> dict[nn.Module, Patch]:
    """A patch for each supported model and each of its blocks. Changes nothing."""
    target = getattr(target, "_orig_mod", target)  # what torch.compile wraps
    patches: dict[nn.Module, Patch] = {}
    for family in FAMILIES:
        models = [module for _, module in named_modules(target) if isinstance(module, family.models)]
        patches |= {model: ModelPatch(session, family.name) for model in models}
        for module in (target, *(inner for model in models for inner in model.modules())):
            for fused in family.blocks:
                if isinstance(module, fused.stock):
                    patches[module] = BlockPatch(session, family.name, fused)
    if not patches:
        raise _refusal(target)
    return patches
