"""Runs a family's block in its fused form. Where that does not fit this diffusers, graph patterns take over."""

from dataclasses import dataclass
from functools import partial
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
from ..errors import Error, GraphError, is_out_of_memory, one_line
from ..interop.copies import hookless_copy
from ..interop.digests import Trust
from ..interop.hooks import has_global_hooks
from ..ops.reference import TORCH, Kernels
from ..verify.checked_call import CallKey, CheckedCall
from ..verify.compare import Reference
from ..verify.fallback import UNCHECKED, CheckPolicy, FallbackChain
from .calls import BlockCall, NeedsAllTokens
from .patch import GRADIENTS, REPLACED_FORWARD, UNEXPECTED, Outcome
from .session import Session
from .traced import TracedPatch, note_users_code

# On ranks a recompile may come at different times, so checks follow the sizes: by the third, all are dynamic.
_SIZES_CHECKED_ON_RANKS = 3
_USUAL = CheckPolicy()


class _FastGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return TORCH.gelu(x, "fast")


@dataclass(slots=True)
class _BoundCall:
    """A call of a block, with the fused block that serves it."""

    call: BlockCall
    block: FusedBlock
    binder: Binder
    arguments: Arguments
    config: DeviceConfig
    embedding: Tensor
    rows: Tensor | None
    mask: Tensor | None


def _key_of(bound: _BoundCall) -> CallKey:
    block, arguments, shard = bound.block, bound.arguments, bound.call.shard
    # The inputs of its graph that have tokens, and those that vary apart from them.
    sized = (*map(arguments.get, (*block.streams, *block.contexts)), bound.embedding, bound.rows, bound.mask)
    shapes = tuple([x.shape for x in sized if x is not None])
    if shard is not None:
        return CallKey(id(bound.call.module), shard.sizes, shapes, shard.sizes)
    is_batched = arguments[block.latent].shape[0] > 1  # one sample takes other kernels
    return CallKey(id(bound.call.module), is_batched, shapes)


class FusedBlockPatch(TracedPatch):
    def __init__(self, session: Session, family: str, fused: type[FusedBlock], module: nn.Module) -> None:
        super().__init__(session, family, module)
        self.fused = self.roles = fused
        self._cached: BindingCache | None = None

    def forget_module(self) -> None:
        self._cached = None

    def _bind(self, call: BlockCall, arguments: Arguments) -> tuple[FusedBlock, Binder]:
        key, cached = self.fused.binding_key(arguments), self._cached
        if cached is not None and call.modulation is None and (bound := cached.get(call.module, key)):
            return bound
        block, binder = self.fused.bind(call.module, arguments, call.modulation)
        self._cached = BindingCache(call.module, key, block, binder) if binder.can_be_kept else None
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
        config, is_lossy = DeviceConfig.of(arguments[block.latent]), session.options.gelu == "fast"
        bound = _BoundCall(
            call, block, binder, arguments, config, *block.conditioning(arguments), block.mask(arguments)
        )
        tries_fast_gelu, key = session.tries_fast_gelu(session.kernels(config)), _key_of(bound)
        chain = self._chain(bound, fast_gelu=is_lossy or tries_fast_gelu)
        if tries_fast_gelu and not chain.admits_fast_gelu(key, partial(self._checked_call, bound, key, chain)):
            chain = self._chain(bound, fast_gelu=False)
        self.last = Outcome(None, block.kind, binder.fusions, binder.called, [chain])
        if known := chain.verified(key):
            try:
                output = block.call(
                    arguments, known.kernels, chain.fast_gelu, call.forward, known.graph, call.attention
                )
                if known.graph is None or chain.stands(key, known):
                    return output
            except GraphError:
                pass  # the chain meets it again, and falls back
        return session.run(chain, self._checked_call(bound, key, chain))

    def _chain(self, bound: _BoundCall, fast_gelu: bool) -> FallbackChain:
        session, call, binder, kind = self.session, bound.call, bound.binder, bound.block.kind
        variant = [bound.mask is not None, bound.rows is not None, bound.embedding.ndim, type(call.attention)]
        policy = _USUAL
        if call.shard is not None:
            variant.append(call.shard.variant)
            policy = policy._replace(cases=_SIZES_CHECKED_ON_RANKS)
        if binder.untrusted:
            # The change may lie in a branch that only another argument takes.
            variant += [*binder.untrusted, *(name for name, x in bound.arguments.items() if x is not None)]
            policy = policy._replace(is_forced=True, substitute="by graph patterns")
            session.log.note(
                f"{', '.join(binder.untrusted)} differs from the diffusers releases that sd_npu was written against, "
                f"so {kind} blocks are checked against it whatever `verify` says"
            )
        if not binder.traceable and session.backend(bound.config):
            session.log.note(self.UNCOMPILED)
        return session.chain(
            f"{kind} blocks",
            bound.config,
            (*variant, *binder.layers),
            to_compile=run_block if binder.traceable and call.forward.compiles_blocks else None,
            policy=policy,
            fast_gelu=fast_gelu,
            autotunes=True,
        )

    def _checked_call(self, bound: _BoundCall, key: CallKey, chain: FallbackChain) -> CheckedCall:
        """The call with its references, for a chain that may have to check it."""
        call, block, arguments, fast_gelu = bound.call, bound.block, bound.arguments, chain.fast_gelu
        module, shard, inner = call.module, call.shard, call.attention
        plain, is_lossy = self._for_stock_processor(arguments), self.session.options.gelu == "fast"

        def run(kernels: Kernels, graph: Any, given: Arguments = arguments) -> Any:
            attention = inner if shard is None else shard.attention(inner, kernels)
            return block.call(given, kernels, fast_gelu, call.forward, graph, attention)

        def dry_run(kernels: Kernels, graph: Any = None, given: Arguments = plain, fast: bool = fast_gelu) -> Any:
            if shard is None or kernels is TORCH:
                copied, attention = self.fused.bind(self._stock_copy(module), plain)[0], inner
                return copied.call(given, kernels, fast, ForwardContext(), None, attention)
            return block.call(given, kernels, fast, ForwardContext(), None, shard.attention_alone(inner, kernels))

        def reference(function: Any, given: Arguments = plain) -> Reference:
            return Reference(function, given, self.session.precision(chain.config), block.streams, block.activations())

        def last_level() -> Any:
            if chain.left_stock and chain.policy.substitute:
                return self._run_by_patterns(call, "failed the first-call check")
            return self.run_stock(call, f"fell back: {chain.left_stock}" if chain.left_stock else UNCHECKED)

        def uncompiled() -> Reference:
            return reference(lambda given: run(chain.kernels, None, given), arguments)

        references = [
            lambda: reference(lambda given: self._stock_copy(module, is_lossy)(**given)),
            lambda: reference(lambda given: dry_run(TORCH, None, given, is_lossy)),
        ]
        if shard is None:
            return CheckedCall(run, last_level, references, key, None if bound.binder.traceable else dry_run)
        return CheckedCall(run, last_level, references, key, dry_run, uncompiled, shard.all_reduce_max)
