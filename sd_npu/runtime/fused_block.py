"""Runs a family's block in its fused form. Where that does not fit this diffusers, graph patterns take over."""

from typing import Any

import torch
from diffusers.models import activations
from torch import Tensor, nn

from ..blocks.base import Arguments, FusedBlock, run_block
from ..blocks.binding import Binder
from ..blocks.binding_cache import BindingCache
from ..blocks.context import ForwardContext
from ..devices.config import DeviceConfig
from ..devices.runtime import require_alive
from ..errors import Error, is_out_of_memory, one_line
from ..interop.copies import hookless_copy
from ..interop.digests import Trust
from ..interop.hooks import has_global_hooks
from ..ops.reference import TORCH, Kernels
from ..verify.compare import Reference
from ..verify.fallback import UNCHECKED, CheckedCall, FallbackChain
from .calls import BlockCall, NeedsAllTokens
from .patch import GRADIENTS, REPLACED_FORWARD, Outcome
from .session import Session
from .traced import TracedPatch, note_users_code

UNEXPECTED = "was called with unexpected arguments"
# On ranks a recompile may come at different times, so checks follow the sizes: by the third, all are dynamic.
_SIZES_CHECKED_ON_RANKS = 3


class _FastGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return TORCH.gelu(x, "fast")


class FusedBlockPatch(TracedPatch):
    def __init__(self, session: Session, family: str, fused: type[FusedBlock], module: nn.Module) -> None:
        super().__init__(session, family, module)
        self.fused = fused
        self._kept: BindingCache | None = None

    def forget_module(self) -> None:
        self._kept = None

    def _bind(self, call: BlockCall, arguments: Arguments) -> tuple[FusedBlock, Binder]:
        key, kept = self.fused.binding_key(arguments), self._kept
        if kept is not None and call.modulation is None and (bound := kept.get(call.module, key)):
            return bound
        block, binder = self.fused.bind(call.module, arguments, call.modulation)
        self._kept = BindingCache(call.module, key, block, binder) if binder.can_be_kept else None
        return block, binder

    def unsupported_reason(self, module: nn.Module) -> str | None:
        """Why the whole block must run stock."""
        if type(module) is not self.fused.stock:
            return f"is a subclass, {type(module).__name__}"
        if not self.installed:
            return REPLACED_FORWARD
        if has_global_hooks():
            return "runs under global module hooks, which must see every submodule"
        return self.fused.unsupported_reason(module)

    def outcome(self, module: nn.Module) -> Outcome:
        if self.last is not None:
            return self.last
        if why := self.unsupported_reason(module):
            return Outcome(why)
        try:
            block, binder = self.fused.bind(module, {})
        except AttributeError:
            return super().outcome(module)
        return Outcome(None, block.kind, binder.fusions, binder.called)

    def _stock_copy(self, module: nn.Module, fast_gelu: bool = False) -> nn.Module:
        """The block with its weights and LoRAs, but with no user's hook or processor that could notice a run."""
        copied = hookless_copy(module)
        for inner in list(copied.modules()):
            if hasattr(inner, "processor"):
                inner._modules.pop("processor", None)
                inner.__dict__["processor"] = self.fused.processor()
            if fast_gelu:
                inner._modules.update({name: _FastGelu() for name, x in inner._modules.items() if type(x) is nn.GELU})
                if type(inner) is activations.GELU:
                    inner.__dict__["gelu"] = _FastGelu().forward
        return copied

    def _for_stock_processor(self, arguments: Arguments) -> Arguments:
        """The call without what only a user's attention processor would read."""
        name = self.fused.extras
        if name is None or not arguments.get(name):
            return arguments
        return arguments | {name: {key: x for key, x in arguments[name].items() if key in self.fused.kept_extras}}

    def dry_run(self, call: BlockCall) -> Any:
        if (arguments := self.fused.by_name(call.args, call.kwargs)) is None:
            return None
        copied, arguments = self._stock_copy(call.module), self._for_stock_processor(arguments)
        try:
            return copied(**arguments)
        except Exception as error:  # where stock cannot run on this device, the fused block does
            if (config := DeviceConfig.of(arguments[self.fused.latent])).has_values:
                require_alive(config.device)
            if isinstance(error, Error) or is_out_of_memory(error):
                raise
        for layer in copied.modules():
            if isinstance(layer, nn.Linear):  # a hooked layer is called
                layer.__dict__["_forward_hooks"] = {0: lambda *_: None}
        return self.fused.bind(copied, arguments)[0].call(arguments, TORCH, False, ForwardContext())

    def run_stock(self, call: BlockCall, why: str) -> Any:
        if call.shard is not None:
            raise NeedsAllTokens(why, runs_stock=True)
        self.last = Outcome(why)
        note_users_code(call)
        return call.stock()

    def _run_by_patterns(self, call: BlockCall, why: str) -> Any:
        if call.shard is not None:
            raise NeedsAllTokens(why)
        self.session.log.note(f"{type(call.module).__name__} is fused by graph patterns: it {why}")
        note_users_code(call)
        return super().run(call)

    def run(self, call: BlockCall) -> Any:
        session, module, name = self.session, call.module, type(call.module).__name__
        if why := self.unsupported_reason(module):
            return self.run_stock(call, why)
        if torch.is_grad_enabled():
            session.log.fall_back(GRADIENTS, f"{name} runs stock: it {GRADIENTS}")
            return self.run_stock(call, GRADIENTS)
        if (arguments := self.fused.by_name(call.args, call.kwargs)) is None:
            return self._run_by_patterns(call, UNEXPECTED)
        try:
            block, binder = self._bind(call, arguments)
        except AttributeError as error:
            return self._run_by_patterns(
                call, f"is not built as in the diffusers releases that we know ({one_line(error)})"
            )
        if Trust.REPLACED in binder.untrusted.values():
            replaced = [name for name, trust in binder.untrusted.items() if trust is Trust.REPLACED]
            return self._run_by_patterns(call, f"calls {', '.join(replaced)}, which other code has replaced")
        if not binder.traceable and call.shard is not None:
            raise NeedsAllTokens("has hooks, offloaded layers or other code inside, which may need all tokens")
        if not binder.traceable:
            note_users_code(call)
        bound, config = (call, block, binder, arguments), DeviceConfig.of(arguments[block.latent])
        if session.tries_fast_gelu(session.kernels(config)):
            chain = self._chain(*bound, config, fast_gelu=True)
            is_open = id(module) not in chain.without_fast_gelu
            if is_open and chain.admits_fast_gelu(checked_call := self._checked_call(*bound, chain)):
                return chain.run(checked_call)
        chain = self._chain(*bound, config, fast_gelu=session.options.gelu == "fast")
        return chain.run(self._checked_call(*bound, chain))

    def _chain(
        self,
        call: BlockCall,
        block: FusedBlock,
        binder: Binder,
        arguments: Arguments,
        config: DeviceConfig,
        fast_gelu: bool,
    ) -> FallbackChain:
        session = self.session
        embedding, rows = block.conditioning(arguments)
        variant = [block.mask(arguments) is not None, rows is not None, embedding.ndim, type(call.attention)]
        settings: dict[str, Any] = {"fast_gelu": fast_gelu, "autotune": session.autotune}
        if call.shard is not None:
            variant.append(call.shard.variant)
            settings["cases"] = _SIZES_CHECKED_ON_RANKS
        if binder.untrusted:
            # The change may lie in a branch that only another argument takes.
            variant += [*binder.untrusted, *(name for name, x in arguments.items() if x is not None)]
            settings |= {"forces_check": True, "substitute": "by graph patterns"}
            session.log.note(
                f"{', '.join(binder.untrusted)} differs from the diffusers releases that sd_npu was written against, "
                f"so {block.kind} blocks are checked against it whatever `verify` says"
            )
        if not binder.traceable and session.backend(config):
            session.log.note(self.UNCOMPILED)
        to_compile = run_block if binder.traceable and call.forward.compiles_blocks else None
        return session.chain(
            f"{block.kind} blocks", config, (*variant, *binder.layers), to_compile=to_compile, **settings
        )

    def _checked_call(
        self, call: BlockCall, block: FusedBlock, binder: Binder, arguments: Arguments, chain: FallbackChain
    ) -> CheckedCall:
        module, shard, inner, fast_gelu = call.module, call.shard, call.attention, chain.fast_gelu
        plain, is_lossy = self._for_stock_processor(arguments), self.session.options.gelu == "fast"
        self.last = Outcome(None, block.kind, binder.fusions, binder.called, [chain])

        def run(kernels: Kernels, graph: Any, given: Arguments = arguments) -> Any:
            attention = inner if shard is None else shard.attention(inner, kernels)
            return block.call(given, kernels, fast_gelu, call.forward, graph, attention)

        def run_copy(kernels: Kernels, graph: Any = None, given: Arguments = plain, fast: bool = fast_gelu) -> Any:
            copied = self.fused.bind(self._stock_copy(module), plain)[0] if shard is None or kernels is TORCH else block
            attention = inner if shard is None or kernels is TORCH else shard.attention_alone(inner, kernels)
            return copied.call(given, kernels, fast, ForwardContext(), None, attention)

        def reference(function: Any, given: Arguments = plain) -> Reference:
            return Reference(function, given, self.session.precision(chain.config), block.streams, block.activations())

        def last_level() -> Any:
            if chain.left_stock and chain.substitute:
                return self._run_by_patterns(call, "failed the first-call check")
            return self.run_stock(call, f"fell back: {chain.left_stock}" if chain.left_stock else UNCHECKED)

        references = [
            lambda: reference(lambda given: self._stock_copy(module, is_lossy)(**given)),
            lambda: reference(lambda given: run_copy(TORCH, None, given, is_lossy)),
        ]
        # The inputs of its graph that have tokens, and those that vary apart from them.
        sized = (*map(arguments.get, (*block.streams, *block.contexts)), *block.conditioning(arguments))
        shapes = tuple([x.shape for x in (*sized, block.mask(arguments)) if x is not None])
        if shard is None:
            batched = arguments[block.latent].shape[0] > 1  # one sample takes other kernels
            dry_run = None if binder.traceable else run_copy
            return CheckedCall(run, last_level, references, id(module), batched, dry_run, shapes=shapes)

        def uncompiled() -> Reference:
            return reference(lambda given: run(chain.kernels, None, given), arguments)

        on_ranks = shard.sizes, run_copy, uncompiled, shard.all_reduce_max
        return CheckedCall(run, last_level, references, id(module), *on_ranks, shapes=shapes, scalars=shard.sizes)
