"""Moves the modulation layers' weights to the host, and hands each block its step's projections."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...blocks import parts
from ...blocks.host_linear import HostLinear
from ...devices.setup import Setup
from ...errors import UnsupportedError
from ...executors.calls import BlockCall, Change, DenoiserCall, Feature
from ...executors.discovery import Found
from ...executors.fused_block import FusedBlockPatch
from ...executors.session import Session
from ...interop.copies import hookless_twin
from ...models.family import load_family
from ..layers import Form, linear_layers, plan_conversions
from .tables import Lookup, ModulationTables


class HostModulation(HostLinear):
    def part(self, modulation: Lookup | None) -> parts.PrecomputedModulation | None:
        return None if modulation is None else parts.PrecomputedModulation(modulation(self))


class OffloadModulation(Feature):
    needs_blocks = "has modulation weights on the host"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._tables = ModulationTables(self.log.note)

    @property
    def is_on(self) -> bool:
        return self.options.offload_modulation

    def plan(self, found: Found) -> list[Change]:
        forms = {layer: Form() for layer in found.modules if isinstance(layer, HostModulation)}
        wanted = [
            layer
            for block, spec in found.blocks.items()
            if self.is_on and spec and spec.family and isinstance(patch := found.patches.get(block), FusedBlockPatch)
            for name in patch.fused.modulations
            for _, layer in linear_layers(block.get_submodule(name))
        ]
        if self.is_on and not wanted:
            raise UnsupportedError(
                "offload_modulation needs a pipeline or a transformer of Flux, SD3 or Qwen-Image whose layers no other "
                "tool has quantised. Wan's blocks have no such projections"
            )
        return plan_conversions(forms | dict.fromkeys(wanted, Form(HostModulation)), found.modules)

    def around_block(self, call: BlockCall, inner: Callable[[BlockCall], Any]) -> Any:
        fused, model_call = getattr(call.patch, "fused", None), call.forward.call
        arguments = fused.by_name(call.args, call.kwargs) if fused and fused.modulations and model_call else None
        if arguments is None or model_call.spec.family is None:
            return inner(call)
        embedding = arguments[fused.embedding]  # type: ignore[union-attr]
        lookup = call.forward.once("modulation", (embedding,), lambda: self._lookup(model_call, embedding))
        return inner(replace(call, modulation=lookup))

    def _lookup(self, call: DenoiserCall, embedding: Tensor) -> Lookup:
        setup, model = Setup.of(embedding), call.module
        if not setup.has_values:
            return lambda layer: embedding.new_empty(len(embedding), layer.out_features)
        child, embed = load_family(call.spec.family).timestep_embedder  # type: ignore[misc]
        twin = functools.cache(lambda: hookless_twin(model.get_submodule(child)))
        return self._tables.lookup(
            call, lambda timestep: embed(model, twin(), call.arguments, timestep), setup, embedding
        )

    def figures(self, modules: Sequence[nn.Module]) -> dict[str, Any]:
        sizes = [module.original().nbytes for module in modules if isinstance(module, HostModulation)]
        return {
            "modulation": {"layers": len(sizes), "host_bytes": sum(sizes), "passes": self._tables.passes}
            if sizes
            else None
        }
