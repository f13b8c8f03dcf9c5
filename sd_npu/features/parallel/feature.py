"""Opens each forward of a model on several ranks, and decides how it is split."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ...devices.config import DeviceConfig
from ...devices.stack import require_concurrent_collectives
from ...errors import UnsupportedError
from ...interop.copies import holds_objects
from ...options.memory import AUTO
from ...options.parallel import Parallel
from ...runtime.calls import BlockCall, DenoiserCall, first_float
from ...runtime.model_parts import ModelParts
from ...runtime.patch import patch_of
from ...verify.fallback import FallbackChain
from ..base import Change, Feature
from .batch import run_own_samples, samples_of
from .block import run_own_tokens
from .cfg import CfgParallel
from .mesh import Mesh, all_reduce_max, mesh_for, naming_lost_ranks, require_same, world_size
from .shards import Split, gathered
from .vae import can_share_tiles, set_tile_sharing, tile_sharing

_split: ContextVar[Split | None] = ContextVar("sd_npu_split", default=None)  # of the model that is running


def _splits_batch_in_blocks(model: nn.Module) -> bool:
    """Whether the role of each argument of each block is known, so that the blocks can split the batch themselves."""
    patches = (patch_of(x) for child in model.children() if isinstance(child, nn.ModuleList) for x in child)
    return patch_of(model).has_family and all(x.roles for x in patches if x and x.is_block)  # type: ignore[union-attr]


def _compared(call: DenoiserCall) -> dict[str, Any]:
    """What all ranks must have been given alike, by what to call it in an error."""
    spec, given = call.spec, call.arguments
    named = {"starting noise or latents": call.latent, "timesteps": call.timestep, "guidance": given.get("guidance")}
    return named | {f"prompts ({name})": first_float(given.get(name)) for name in spec.prompts}


def _output_kind(call: DenoiserCall) -> tuple[Any, ...]:
    """A key of what the output's structure and shapes depend on."""
    shapes = [x.shape for name in call.spec.latents for x in tree_leaves(call.arguments.get(name)) if x is not None]
    switches = [(name, x) for name, x in call.arguments.items() if isinstance(x, (bool, str))]
    return id(call.module), DeviceConfig.of(call.latent), *shapes, *switches


class SeveralRanks(Feature):
    needs_blocks = "runs on several ranks"
    spans_processes = True

    @property
    def is_on(self) -> bool:
        return self.options.parallel is not None and self.options.parallel.ranks > 1

    @property
    def _mesh(self) -> Mesh:
        return mesh_for(self.options.parallel)  # type: ignore[arg-type]

    @cached_property
    def _cfg(self) -> CfgParallel:
        return CfgParallel(self._mesh, self.log.note)

    def plan(self, parts: ModelParts) -> list[Change]:
        changes, settings = [], self.options.parallel
        if settings is not None:
            self._refuse_what_cannot_be_split(parts, splits_tokens=settings.ulysses * settings.ring > 1)
        if self.is_on and self.options.shards_weights:
            require_concurrent_collectives()
        if settings is not None and (self.is_on or world_size() > 1):
            devices = {weight.device for module in parts.patches for weight in module.parameters()}
            changes.append(Change(partial(self._connect, settings, devices), lambda: None))
        for vae in parts.vaes:
            if self.is_on and not can_share_tiles(vae):
                self.log.note(f"Every rank decodes the whole image: the tiles of a {type(vae).__name__} are not shared")
            wanted, before = settings if self.is_on else None, tile_sharing(vae)
            changes.append(Change(partial(set_tile_sharing, vae, wanted), partial(set_tile_sharing, vae, before)))
        return changes

    def _connect(self, settings: Parallel, devices: set[torch.device]) -> None:
        mesh = mesh_for(settings, devices)
        if self.options.memory == AUTO:  # which takes what is free, so the communicators' buffers must exist by then
            mesh.start_communicators()

    @staticmethod
    def _refuse_what_cannot_be_split(parts: ModelParts, splits_tokens: bool) -> None:
        if not (parts.models or parts.vaes):
            raise UnsupportedError(f"parallel needs a pipeline or a transformer, UNet or VAE, not a {parts.name}")
        for model in parts.models if splits_tokens else ():
            if not parts.models[model].splits_tokens:
                raise UnsupportedError(
                    f"ulysses and ring cannot split the tokens of a {type(model).__name__}, for which diffusers has no "
                    "`_cp_plan`: use Parallel(batch=...)"
                )

    def weight_group(self) -> Any:
        return self._mesh.weights

    def all_reduce_max(self, values: list[float]) -> list[float]:
        with naming_lost_ranks():
            return all_reduce_max(values)

    def around_denoiser(self, call: DenoiserCall, inner: Callable[[DenoiserCall], Any]) -> Any:
        if not call.has_values or torch.is_grad_enabled():
            return inner(call)
        mesh, split = self._mesh, Split(self._mesh, samples_of(call))
        with mesh.in_step():
            if not self._cfg.waiting:  # or the groups would wait for each other
                require_same(_compared(call))
            if mesh.batch.size() == split.batch_parts or call.spec.is_controlnet:
                return self._compute(call, split, inner)
            if self.options.shards_weights and split.token_parts == 1:
                self.log.note("Guidance was not split, because ranks that share the weights must make the same calls")
                return self._compute(call, split, inner)
            # Another caller may use the result on one rank alone, and a cache among the arguments is filled on one.
            if call.loop.scheduler is None or holds_objects(call.arguments):
                self._cfg.nothing_to_split()
                return self._compute(call, split, inner)
            return self._cfg.call(_output_kind(call), call.latent.device, partial(self._compute, call, split, inner))

    def _compute(self, call: DenoiserCall, split: Split, inner: Callable[[DenoiserCall], Any]) -> Any:
        """The model's output, whole on every rank that has shared the work."""
        if split.token_parts * split.batch_parts == 1:
            return inner(call)
        if _splits_batch_in_blocks(call.module):
            return self._split_in_blocks(split, inner, call)
        if split.token_parts > 1:
            inner = partial(self._split_in_blocks, Split(self._mesh, 1), inner)
        return run_own_samples(self.session, call, split, inner) if split.batch_parts > 1 else inner(call)

    @staticmethod
    def _split_in_blocks(split: Split, inner: Callable[[DenoiserCall], Any], call: DenoiserCall) -> Any:
        token = _split.set(split)
        try:
            return gathered(inner(call))
        finally:
            _split.reset(token)

    def around_block(self, call: BlockCall, inner: Callable[[BlockCall], Any]) -> Any:
        return inner(call) if (split := _split.get()) is None else run_own_tokens(call, split, inner, self.log)

    def notes(self, modules: Sequence[nn.Module], ran: Sequence[FallbackChain]) -> list[str]:
        is_untiled = any(tile_sharing(module) and not module.use_tiling for module in modules)
        advice = "Every rank decodes the whole image: vae.enable_tiling() gives them tiles to share"
        return self.log.notes + [advice] * is_untiled
