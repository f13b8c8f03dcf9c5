"""Moves the modulation layers' weights to the host, and hands each block its step's projections."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...blocks import parts
from ...blocks.host_linear import HostLinear
from ...devices.config import DeviceConfig
from ...errors import UnsupportedError
from ...interop.copies import hookless_copy
from ...interop.known_code import untrusted_code
from ...models.declarations import Modulation
from ...models.family import load_family
from ...models.spec import DenoiserSpec
from ...runtime.calls import BlockCall, DenoiserCall
from ...runtime.model_parts import ModelParts
from ...runtime.session import Session
from ..base import Change, Feature
from ..layers import Form, linear_layers, plan_conversions
from .tables import SLOW, Lookup, ModulationTables


class HostModulation(HostLinear):
    def part(self, modulation: Lookup | None) -> parts.PrecomputedModulation | None:
        return None if modulation is None else parts.PrecomputedModulation(modulation(self))


def _modulation_of(spec: DenoiserSpec, patch: Any) -> Modulation | None:
    if patch is None or (roles := patch.roles) is None:
        return None if patch is None else spec.modulation
    if spec.family is None or not roles.modulations:
        return None
    return Modulation(roles.modulations, roles.embedding, *load_family(spec.family).timestep_embedder)  # type: ignore[misc]


def _parts(block: nn.Module, paths: Iterable[str]) -> list[nn.Module]:
    """The block's submodules at these paths, leaving out any that this kind of block lacks."""
    return [block.get_submodule(path) for path in paths if block._modules.get(path.partition(".")[0]) is not None]


@functools.cache
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


class OffloadModulation(Feature):
    needs_blocks = "has modulation weights on the host"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._tables = ModulationTables(self.log.note)

    @property
    def is_on(self) -> bool:
        return self.options.offload_modulation

    def plan(self, parts: ModelParts) -> list[Change]:
        forms = {layer: Form() for layer in parts.modules if isinstance(layer, HostModulation)}
        wanted = [
            layer
            for block, spec in parts.blocks.items()
            if self.is_on and spec and (modulation := _modulation_of(spec, parts.patches.get(block)))
            for part in _parts(block, modulation.layers)
            for _, layer in linear_layers(part)
        ]
        if self.is_on and not wanted:
            raise UnsupportedError(
                "offload_modulation needs a pipeline or a transformer of Flux, SD3, Qwen-Image, Z-Image, HunyuanVideo "
                "1.5 or MiniMax-H3 whose layers no other tool has quantised. Wan's blocks have no such projections, "
                "nor have those of FLUX.2, Qwen-Image 2.1, LTX-2 or Chroma"
            )
        return plan_conversions(forms | dict.fromkeys(wanted, Form(HostModulation)), parts)

    def around_block(self, call: BlockCall, inner: Callable[[BlockCall], Any]) -> Any:
        if (model_call := call.forward.call) is None or not (modulation := _modulation_of(model_call.spec, call.patch)):
            return inner(call)
        if (embedding := self._embedding(call, modulation)) is None:
            return inner(call)
        lookup = call.forward.once("modulation", (embedding,), lambda: self._lookup(model_call, modulation, embedding))
        return inner(replace(call, modulation=lookup))

    def _embedding(self, call: BlockCall, modulation: Modulation) -> Tensor | None:
        """The embedding that the block's modulations are given, if that is certain."""
        if call.patch.roles is not None:
            return (call.arguments or {}).get(modulation.embedding)
        parents = _parts(call.module, [path.rpartition(".")[0] for path in modulation.layers])
        if parents and any(map(untrusted_code, (call.module, *parents))):
            self.log.note(f"{SLOW}: {type(call.module).__name__} is not as in the diffusers releases that we know")
            return None
        given = dict(zip(_parameters(type(call.module).forward), call.args, strict=False)) | call.kwargs
        return given.get(modulation.embedding) if parents else None

    def _lookup(self, call: DenoiserCall, modulation: Modulation, embedding: Tensor) -> Lookup:
        config, model = DeviceConfig.of(embedding), call.module
        if not config.has_values:
            return lambda layer: embedding.new_empty(len(embedding), layer.out_features, dtype=layer.placement.dtype)
        copied = functools.cache(lambda: hookless_copy(model.get_submodule(modulation.embedder)))
        embed = lambda timestep: modulation.embed(model, copied(), call.arguments, timestep)  # noqa: E731
        return self._tables.lookup(call, embed, config, embedding, F.silu if modulation.has_silu else Tensor.clone)

    def stats(self, modules: Sequence[nn.Module]) -> dict[str, Any]:
        sizes = [module.original().nbytes for module in modules if isinstance(module, HostModulation)]
        return {
            "modulation": {"layers": len(sizes), "host_bytes": sum(sizes), "passes": self._tables.passes}
            if sizes
            else None
        }
