"""One patched transformer or ControlNet: opens the forward that its blocks share, or runs it all as one graph."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.graph import Graph
from ..errors import VerificationError
from ..families.base import Arguments, Family, FusedBlock, Preamble
from ..families.binding import Binder, is_hooked, shallow_copy
from ..modulation.tables import Table
from ..ops.reference import Kernels
from ..parallel.mesh import Mesh
from ..parallel.shards import Split
from .block import BlockPatch
from .check import NON_FINITE, attempt
from .compare import Reference, is_finite
from .hooks import hookless_twin
from .lora_scale import call_with_scale_outside
from .patch import Outcome, Patch, is_our_forward, patch_of
from .session import Route, Session, Setup
from .split_model import forward_on_ranks
from .step import Forward, bind, call_block, current_forward

_Bound = dict[nn.Module, tuple[BlockPatch, FusedBlock, Binder]]


class _InlineBlock:
    """Stands in for a block while the model's own loop is traced."""

    def __init__(
        self, module: nn.Module, block: FusedBlock, kernels: Kernels, fast_gelu: bool, forward: Forward
    ) -> None:
        self.block, self.kernels, self.fast_gelu, self.forward = block, kernels, fast_gelu, forward
        self.context_pre_only = getattr(module, "context_pre_only", None)  # SD3's loop reads it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = {self.block.parameters[index]: value for index, value in enumerate(args)} | kwargs
        return call_block(self.block, arguments, self.kernels, self.fast_gelu, self.forward)


def _run_model(model: nn.Module, hidden_states: Tensor, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """The function that is compiled."""
    output = type(model).forward(model, hidden_states, *args, **kwargs)
    model.__dict__["_sd_npu_forward"].forget()  # or the graph would return every table and mask too
    return output


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or not is_our_forward(module.forward))


def _attention_kwargs(kwargs: Arguments) -> Arguments:
    return kwargs.get("joint_attention_kwargs") or kwargs.get("attention_kwargs") or {}


def _by_name(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs


class PreamblePatch(Patch):
    def __init__(self, session: Session, family: str, preamble: type[Preamble]) -> None:
        super().__init__(session, family)
        self.preamble = preamble

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = current_forward.get()
        is_wanted = forward is not None and forward.all_blocks_fused and not torch.is_grad_enabled()
        return (self.preamble.run if is_wanted else type(module).forward)(module, *args, **kwargs)


class ModelPatch(Patch):
    def __init__(self, session: Session, family: Family) -> None:
        super().__init__(session, family.name)
        self._overflows_in_fp16, self._denoiser = family.overflows_in_fp16, family.models[0]
        self._embed = family.embed

    def denoises(self, module: nn.Module) -> bool:
        """False for a ControlNet."""
        return isinstance(module, self._denoiser)

    def warn_of(self, dtype: torch.dtype) -> None:
        if self._overflows_in_fp16 and dtype == torch.float16:
            advice = "overflows in float16, which gives black pictures: use bfloat16 or float32"
            self.session.fall_back("float16", f"{self.family} {advice}")

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if self.session.cache and self.denoises(module) and isinstance(x, Tensor) and Setup.of(x).has_values:
            given = _by_name(module, args, kwargs)
            return self.session.cache.call(module, given, lambda: self._compute(module, x, args, kwargs))
        return self._compute(module, x, args, kwargs)

    def _compute(self, module: nn.Module, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(x, Tensor):
            self.warn_of(x.dtype)
            if (mesh := self.session.mesh) and Setup.of(x).has_values and not torch.is_grad_enabled():
                return self._on_ranks(mesh, module, args, kwargs)
        rest = {name: value for name, value in kwargs.items() if name != "hidden_states"}
        whole = self.session.options.compile == "model" and not torch.is_grad_enabled()
        if whole and isinstance(x, Tensor) and self.session.runner(Setup.of(x)):
            if self.session.modulation:
                why = "has modulation weights on the host"
            elif bound := self._bind_all(module, rest):
                if Setup.of(x).has_values and any(patch.awaits_int8_check for patch, _, _ in bound.values()):
                    self._block_by_block(module, args, kwargs, Forward(compile_blocks=False))  # it may change layers
                    bound = self._bind_all(module, rest) or bound
                return self._as_one_graph(module, bound, x, args[1:], rest)
            else:
                why = "has hooks or stock parts inside"
            self.session.note(
                f"{type(module).__name__} {why}, which one graph cannot hold: it ran as with compile='blocks'"
            )
        return self._block_by_block(module, args, kwargs, Forward())

    def _on_ranks(self, mesh: Mesh, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        def run(split: Split | None) -> Any:
            forward = Forward()
            forward.split = split
            return self._block_by_block(module, args, kwargs, forward)

        if self.session.options.compile == "model":
            self.session.note("On several ranks it runs as with compile='blocks'")
        given = _by_name(module, args, kwargs)
        return forward_on_ranks(mesh, self.session.branches, module, self.denoises(module), given, run)

    def _block_by_block(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments, forward: Forward) -> Any:
        lists = (child for child in module.children() if isinstance(child, nn.ModuleList))
        patches = [patch for blocks in lists for block in blocks if (patch := patch_of(block))]
        forward.all_blocks_fused = bool(patches) and all(isinstance(patch, BlockPatch) for patch in patches)
        if self.session.modulation and self._embed:
            forward.table_for = functools.partial(self._table, module, _by_name(module, args, kwargs))
        token = current_forward.set(forward)
        try:
            output = type(module).forward(module, *args, **kwargs)
        finally:
            current_forward.reset(token)
        # Overflow usually starts deeper than the blocks that are checked. Only a checking forward may sync.
        if forward.ran_check and not is_finite(output):
            self.session.fall_back("non-finite", f"{type(module).__name__} gave {NON_FINITE}")
        return output

    def _table(self, model: nn.Module, given: Arguments, temb: Tensor) -> Table:
        tables, embed, setup = self.session.modulation, self._embed, Setup.of(temb)
        if tables is None or embed is None or not setup.has_values:
            return lambda layer: temb.new_empty(len(temb), layer.out_features)
        twin = functools.cache(lambda: hookless_twin(model.get_submodule("time_text_embed")))
        return tables.table(model, given.get("timestep"), lambda t: embed(model, twin(), given, t), setup, temb)

    def _bind_all(self, model: nn.Module, kwargs: Arguments) -> _Bound | None:
        """Every block, bound; None if anything inside the model has to run outside a graph."""
        bound: _Bound = {}
        extras = {key: None for key in _attention_kwargs(kwargs) if key != "scale"}
        for child in model.children():
            members = list(child) if isinstance(child, nn.ModuleList) else [child]
            for member in members:
                patch = patch_of(member)
                if patch is not None and (_has_hooks(member) or patch.session is not self.session):
                    return None
                if not isinstance(patch, BlockPatch):
                    inside = list(member.modules())[isinstance(patch, PreamblePatch) :]
                    if any(is_hooked(inner) or patch_of(inner) for inner in inside):
                        return None
                    continue
                if patch.obstacle(member):
                    return None
                block, binder = bind(patch.fused, member, {"joint_attention_kwargs": extras})
                if not binder.traceable:
                    return None
                bound[member] = (patch, block, binder)
        return bound

    def _as_one_graph(
        self, model: nn.Module, bound: _Bound, x: Tensor, args: tuple[Any, ...], kwargs: Arguments
    ) -> Any:
        session = self.session
        given = inspect.signature(type(model).forward).bind(model, x, *args, **kwargs).arguments
        masks = _attention_kwargs(kwargs).get("attention_mask"), given.get("encoder_hidden_states_mask")
        masked = any(mask is not None for mask in masks)
        variant = (id(model), masked, *(layer for _, _, binder in bound.values() for layer in binder.layers))
        route = session.route(type(model).__name__, Setup.of(x), variant, _run_model)

        def call(graph: Graph | None, x: Tensor = x) -> Any:
            if graph is None:
                return self._block_by_block(model, (x, *args), kwargs, Forward(compile_blocks=False))
            run = functools.partial(graph, _with_inline_blocks(model, bound, route, given), x, args)
            output = call_with_scale_outside(type(model).forward, (model,), kwargs, run)
            for patch, block, binder in bound.values():
                patch.last = Outcome(None, block.kind, binder.fusions, binder.called, route)
            return output

        def needs_check() -> bool:
            return route.graph is not None and session.needs_check(route, model, len(x) > 1)

        if not needs_check():
            output = session.run(route, len(x) > 1, call)
            if not needs_check():  # that call may have recompiled
                return output
        # The uncompiled run checks the blocks against stock, and is then the reference for the graph.
        reference = Reference(
            lambda inputs: call(None, inputs["hidden_states"]), {"hidden_states": x}, (), session.precision(route.setup)
        )
        if not is_finite(reference.output):
            return reference.output
        if any(patch.last is not None and patch.last.left_stock for patch, _, _ in bound.values()):
            session.drop_graph(route, "check", "some of its blocks run stock", VerificationError)
            return reference.output
        output, problem = attempt(lambda: call(route.graph))
        outcomes = [(patch, patch.last) for patch, _, _ in bound.values()]
        if problem := problem or reference.mismatch(output):
            session.drop_graph(route, "check", f"the graph failed the first-call check: {problem}", VerificationError)
            return call(None)
        for patch, outcome in outcomes:  # measuring the noise may have run the blocks one by one again
            patch.last = outcome
        route.passed[len(x) > 1].add(id(model))
        return output


def _with_inline_blocks(model: nn.Module, bound: _Bound, route: Route, given: Arguments) -> nn.Module:
    twin, forward = shallow_copy(model), Forward()
    twin.__dict__["_sd_npu_forward"] = forward
    for name, child in model.named_children():
        if isinstance(patch := patch_of(child), PreamblePatch):
            del twin._modules[name]
            twin.__dict__[name] = patch.preamble.inline(child, given)
        elif isinstance(child, nn.ModuleList) and any(member in bound for member in child):
            del twin._modules[name]
            twin.__dict__[name] = [
                _InlineBlock(member, bound[member][1], route.kernels, route.fast_gelu, forward)
                if member in bound
                else member
                for member in child
            ]
    return twin
