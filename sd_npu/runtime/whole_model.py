"""What only a family's model has: its blocks inlined in one graph, and a cheaper form of their inputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

from ..blocks.base import Arguments, FusedBlock
from ..blocks.binding import Binder
from ..blocks.context import ForwardContext, current_forward
from ..devices.config import DeviceConfig
from ..errors import VerificationError
from ..interop.copies import descendants, shallow_copy
from ..interop.hooks import Wrapping, wrapping
from ..interop.known_code import is_unmodified
from ..interop.lora import call_with_scale_outside
from ..models.family import InputEmbedder
from ..ops.reference import Kernels
from ..verify.checked_call import CallKey, CheckedCall
from ..verify.compare import Reference, reference_on
from ..verify.coverage import shapes_in
from ..verify.fallback import UNCHECKED
from .calls import DenoiserCall
from .denoiser import DenoiserPatch
from .fused_block import FusedBlockPatch
from .patch import Outcome, Patch, patch_of
from .session import Session

_Bound = dict[nn.Module, tuple[FusedBlockPatch, FusedBlock, Binder]]


class InputEmbedderPatch(Patch):
    def __init__(self, session: Session, family: str, embedder: InputEmbedder) -> None:
        super().__init__(session, family)
        self.embedder = embedder

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_wanted = current_forward.get() is not None and not torch.is_grad_enabled()
        return (self.embedder.run if is_wanted else type(module).forward)(module, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Patch:
        copied: Any = super().__deepcopy__(memo)
        copied.embedder = type(self.embedder)()
        return copied


class _InlineBlock:
    """Stands in for a block while the model's own loop is traced."""

    def __init__(self, module: nn.Module, block: FusedBlock, kernels: Kernels, fast_gelu: bool, forward: Any) -> None:
        self.block, self.kernels, self.fast_gelu, self.forward = block, kernels, fast_gelu, forward
        vars(self).update({name: getattr(module, name) for name in block.read_by_model})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = {self.block.parameters[index]: value for index, value in enumerate(args)} | kwargs
        return self.block.call(arguments, self.kernels, self.fast_gelu, self.forward)


def _run_model(model: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Runs the whole model's forward. This is the function that is compiled."""
    output = type(model).forward(model, *args, **kwargs)
    model.__dict__["_sd_npu_forward"].forget()  # or the graph would return every table and mask too
    return output


def _with_inline_blocks(call: DenoiserCall, bound: _Bound, kernels: Kernels, fast_gelu: bool) -> nn.Module:
    copied, forward = shallow_copy(call.module), ForwardContext()
    copied.__dict__["_sd_npu_forward"] = forward
    for name, child in call.module.named_children():
        if isinstance(patch := patch_of(child), InputEmbedderPatch):
            del copied._modules[name]
            copied.__dict__[name] = patch.embedder.inline(child, call.arguments)
        elif isinstance(child, nn.ModuleList) and any(member in bound for member in child):
            del copied._modules[name]
            inlined = {x: _InlineBlock(x, bound[x][1], kernels, fast_gelu, forward) for x in child if x in bound}
            copied.__dict__[name] = [inlined.get(member, member) for member in child]
    return copied


def _with_latent(call: DenoiserCall, x: Tensor) -> DenoiserCall:
    if call.args:
        return replace(call, args=(x, *call.args[1:]))
    return replace(call, kwargs=call.kwargs | {call.spec.latents[0]: x})


class WholeModelPatch(DenoiserPatch):
    """Runs a family's model as one graph, for compile="model".

    The uncompiled run checks the blocks against stock, and is the reference for the graph.
    """

    def run_model(self, call: DenoiserCall, compiles_blocks: bool = True) -> Any:
        session, config = self.session, DeviceConfig.of(call.latent)
        if torch.is_grad_enabled() or not session.backend(config):
            return super().run_model(call)
        why = session.needs_blocks
        if why is None and (bound := self._bind_all(call)):
            if config.has_values and not all(feature.has_seen(bound) for feature in session.features_on):
                super().run_model(call, compiles_blocks=False)  # a feature may change layers
                bound = self._bind_all(call) or bound
            return self._as_one_graph(call, bound, config)
        why = why or "has hooks, stock parts or changed code inside"
        session.log.note(
            f"{type(call.module).__name__} {why}, which one graph cannot hold: it ran as with compile='blocks'"
        )
        return super().run_model(call)

    def _bind_all(self, call: DenoiserCall) -> _Bound | None:
        """Every block, bound. None if anything inside the model has to run outside a graph."""
        if not is_unmodified(call.module, allowing=Wrapping.OTHER):  # its own wrappers run above this
            return None
        bound: _Bound = {}
        extras = {key: None for key in call.arguments.get(call.spec.attention_kwargs or "") or () if key != "scale"}
        for child in call.module.children():
            for member in child if isinstance(child, nn.ModuleList) else [child]:
                patch = patch_of(member)
                if patch is not None and (wrapping(member) > Wrapping.OUR_PATCH or patch.session is not self.session):
                    return None
                if not isinstance(patch, FusedBlockPatch):
                    allowed = Wrapping.OUR_PATCH if isinstance(patch, InputEmbedderPatch) else Wrapping.NONE
                    if not (is_unmodified(member, allowing=allowed) and is_unmodified(*descendants(member)[1:])):
                        return None
                    continue
                if patch.unsupported_reason(member):
                    return None
                try:
                    block, binder = patch.fused.bind(member, {patch.fused.extras or "": extras})
                except AttributeError:
                    return None
                if not binder.traceable or binder.untrusted:
                    return None
                bound[member] = (patch, block, binder)
        return bound

    def _as_one_graph(self, call: DenoiserCall, bound: _Bound, config: DeviceConfig) -> Any:
        session, model, x = self.session, call.module, call.latent
        given = [keystr(path) for path, leaf in tree_leaves_with_path(call.arguments) if isinstance(leaf, Tensor)]
        variant = tuple[Any, ...](name for name in given if "mask" in name)
        variant += tuple(layer for _, _, binder in bound.values() for layer in binder.layers)
        fast_gelu = session.options.gelu == "fast"
        name, shapes = type(model).__name__, shapes_in(call.arguments)
        chain = session.chain(name, config, variant, to_compile=_run_model, owner=id(model), fast_gelu=fast_gelu)

        def block_by_block(x: Any) -> Any:
            return DenoiserPatch.run_model(self, _with_latent(call, x), compiles_blocks=False)

        def run(kernels: Kernels, graph: Any) -> Any:
            if graph is None:
                return block_by_block(x)

            def compiled(kwargs: Arguments) -> Any:
                is_scaled = "scale" in (call.arguments.get(call.spec.attention_kwargs or "") or ())
                blocks = (is_scaled and self._bind_all(call)) or bound  # a binding holds the adapters as scaled
                return graph(_with_inline_blocks(call, blocks, kernels, fast_gelu), call.args, kwargs)

            return call_with_scale_outside(type(model).forward, (model,), call.kwargs, compiled)

        def uncompiled() -> Reference:
            reference = reference_on(block_by_block, x, session.precision(config))
            chain.change_kernels(session.kernels(config))  # without any that the blocks have found wrong
            if any(patch.last and patch.last.left_stock not in (None, UNCHECKED) for patch, _, _ in bound.values()):
                chain.drop_graph("check", "some of its blocks run stock", VerificationError)
            return reference

        sizes = tuple(leaf for leaf in tree_leaves(call.arguments) if type(leaf) is int)  # such as an image's rows
        key = CallKey(None, len(x) > 1, shapes, sizes)
        output = session.run(chain, CheckedCall(run, lambda: block_by_block(x), (), key, graph_reference=uncompiled))
        if chain.last_backend != "none" and (chain.checked or not session.options.verify or not config.has_values):
            for patch, block, binder in bound.values():
                patch.record(Outcome(None, block.kind, binder.fusions, binder.called, [chain]))
        return output
