"""Finds the denoisers, blocks, VAEs and text encoders in whatever the user hands over, and picks each one's patch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from diffusers import ModelMixin
from torch import nn
from transformers import PreTrainedModel

from ..errors import UnsupportedError
from ..models.family import Family, fused_block_for, is_family_block, load_family
from ..models.spec import DenoiserSpec, blocks_of, is_vae, parts_of, spec_of
from ..models.text_encoders import layer_kind
from .denoiser import DenoiserPatch, TracedDenoiserPatch
from .fused_block import FusedBlockPatch
from .part import PartPatch
from .patch import Patch
from .session import Session
from .spatial import VaePatch, plan_layers
from .text_layers import TextLayerPatch
from .traced import BY_PATTERNS, TracedPatch
from .whole_model import InputEmbedderPatch, WholeModelPatch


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
    """A pipeline's modules by name, or the module itself, from inside any torch.compile."""
    if isinstance(target, nn.Module):
        return {type(target).__name__: getattr(target, "_orig_mod", target)}
    return {name: getattr(x, "_orig_mod", x) for name, x in named_modules(target) if "." not in name}


def _models_in(module: nn.Module) -> Iterator[tuple[nn.Module, DenoiserSpec]]:
    if spec := spec_of(type(module)):
        yield module, spec
    elif not is_vae(type(module)) and not isinstance(module, PreTrainedModel):
        for child in module.children():
            yield from _models_in(child)


def denoisers_of(target: Any) -> list[nn.Module]:
    """A pipeline's denoisers, without its ControlNets; or the module itself."""
    if isinstance(target, nn.Module):
        return [target]
    if not (parts := list(ModelParts.within(target).denoisers)):
        raise UnsupportedError(f"expected a module, or a pipeline with a denoiser, not a {type(target).__name__}")
    return parts


@dataclass
class ModelParts:
    """What a target is made of."""

    target: Any
    modules: list[nn.Module]
    models: dict[nn.Module, DenoiserSpec] = field(default_factory=dict)  # the denoisers and ControlNets
    blocks: dict[nn.Module, DenoiserSpec | None] = field(default_factory=dict)  # each with its model's spec
    vaes: list[nn.Module] = field(default_factory=list)
    text_encoders: list[nn.Module] = field(default_factory=list)
    components: list[nn.Module] = field(default_factory=list)
    layers: dict[nn.Module, nn.Module] = field(default_factory=dict)  # of the other components, each with its own
    patches: dict[nn.Module, Patch] = field(default_factory=dict)
    planned_bytes: dict[nn.Module, int] = field(default_factory=dict)  # on the device, of each weight that will change

    @classmethod
    def within(cls, target: Any) -> "ModelParts":
        parts = cls(target, [module for _, module in named_modules(target)])
        for name, part in components_of(target).items():
            parts.components.append(part)
            parts.models |= (models := dict(_models_in(part)))
            if not models and isinstance(part, (PreTrainedModel, ModelMixin)):
                parts.layers |= dict.fromkeys(parts_of(part), part)
            if is_vae(type(part)):
                parts.vaes.append(part)
            elif isinstance(part, PreTrainedModel) and (
                isinstance(target, nn.Module) or name.startswith("text_encoder")
            ):
                parts.text_encoders.append(part)
            elif isinstance(target, nn.Module) and not parts.models and is_family_block(part):
                parts.blocks[part] = None
        for model, spec in parts.models.items():
            parts.blocks |= dict.fromkeys(blocks_of(model, spec.blocks), spec)
        return parts

    @property
    def name(self) -> str:
        return type(self.target).__name__

    @property
    def denoisers(self) -> dict[nn.Module, DenoiserSpec]:
        return {model: spec for model, spec in self.models.items() if not spec.is_controlnet}


def _unless_it_fails(session: Session, load: Any, argument: Any) -> Any:
    """Loads a family or a fused block, or logs a fallback and returns None.

    One that does not fit this diffusers costs only its own blocks their fused form.
    """
    try:
        return load(argument)
    except UnsupportedError as error:
        session.log.fall_back("family", f"Graph patterns take over, because {error}")
        return None


def _block_patch(session: Session, block: nn.Module) -> Patch:
    if fused := _unless_it_fails(session, fused_block_for, block):
        return FusedBlockPatch(session, fused[0].name, fused[1], block)
    return TracedPatch(session, BY_PATTERNS, block)


def _plan_model(session: Session, model: nn.Module, spec: DenoiserSpec) -> dict[nn.Module, Patch]:
    blocks = {block: _block_patch(session, block) for block in blocks_of(model, spec.blocks)}
    family: Family | None = spec.family and _unless_it_fails(session, load_family, spec.family)  # type: ignore[assignment]
    is_whole, patches = session.options.compile == "model", dict[nn.Module, Patch]()
    if is_whole and blocks and session.options.moves_weights:
        session.log.note(f"{type(model).__name__} streams its weights, so it runs as with compile='blocks'")
        is_whole = False
    if is_whole and blocks and not family and (why := session.needs_blocks):
        session.log.note(f"{type(model).__name__} {why}, so it runs as with compile='blocks'")
        is_whole = False
    if family:
        patches[model] = (WholeModelPatch if is_whole else DenoiserPatch)(session, family.name, spec)
        if (embedder := family.input_embedder) and (child := model._modules.get(embedder.name)) is not None:
            patches[child] = InputEmbedderPatch(session, family.name, embedder())
        return patches | blocks
    is_whole = is_whole or not (blocks or spec.is_convolutional)
    if is_whole or not any(isinstance(patch, FusedBlockPatch) for patch in blocks.values()):
        name = type(model).__name__
        session.log.note(f"{name} has no fused blocks of its own: its operators are found by graph patterns")
    if is_whole:
        return {model: TracedDenoiserPatch(session, spec, model)}
    layers = plan_layers(session, "UNet", model, skip=blocks) if spec.is_convolutional else {}
    return {model: DenoiserPatch(session, BY_PATTERNS, spec)} | blocks | layers


def _halves(module: nn.Module) -> Iterator[nn.Module]:
    """The children of a VAE that its methods call: an encoder and a decoder, mostly."""
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from _halves(child)
        elif child._modules:
            yield child


def plan_patches(parts: ModelParts, session: Session) -> None:
    """Picks a patch for each of the parts that were found. It changes none of them."""
    for model, spec in parts.models.items():
        parts.patches |= _plan_model(session, model, spec)
    parts.patches |= {block: _block_patch(session, block) for block, spec in parts.blocks.items() if spec is None}
    if not (parts.patches or (isinstance(parts.target, nn.Module) and (parts.vaes or parts.text_encoders))):
        raise UnsupportedError(
            f"cannot accelerate {parts.name}. Pass a loaded diffusers pipeline, transformer, UNet, ControlNet, VAE or "
            "text encoder, or a block of Flux, SD3, Qwen-Image or Wan. For any other module, use sd_npu.compile"
        )
    for half in (half for vae in parts.vaes for half in _halves(vae)):
        if layers := plan_layers(session, "VAE", half):
            parts.patches |= {half: VaePatch(session, "VAE")} | layers
    for encoder in parts.text_encoders:
        parts.patches |= {x: TextLayerPatch(session, "text encoder") for x in encoder.modules() if layer_kind(x)}
    if session.options.moves_weights or session.options.quantize_text_encoder:
        parts.patches |= {part: PartPatch(session, "text encoder") for part in parts.layers}
