"""Runs a family's block in its fused form. Where that does not fit this diffusers, graph patterns take over."""

from typing import Any

import torch
from diffusers.models import activations
from torch import Tensor, nn

from ..blocks.base import Arguments, FusedBlock, run_block
from ..blocks.binding import Binder
from ..blocks.binding_cache import KeptBinding
from ..blocks.context import ForwardContext
from ..devices.runtime import require_alive
from ..devices.setup import Setup
from ..errors import Error, is_out_of_memory, one_line
from ..interop.copies import hookless_twin
from ..interop.digests import Trust
from ..interop.hooks import has_global_hooks
from ..ops.reference import TORCH, Kernels
from ..verify.compare import Reference
from ..verify.fallback import UNCHECKED, Candidate, Ladder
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
        self._kept: KeptBinding | None = None

    def forget_module(self) -> None:
        self._kept = None

    def _bind(self, call: BlockCall, arguments: Arguments) -> tuple[FusedBlock, Binder]:
        key, kept = self.fused.binding_key(arguments), self._kept
        if kept is not None and call.modulation is None and (bound := kept.get(call.module, key)):
            return bound
        block, binder = self.fused.bind(call.module, arguments, call.modulation)
        self._kept = KeptBinding(call.module, key, block, binder) if binder.can_be_kept else None
        return block, binder

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the whole block must run stock."""
        if type(module) is not self.fused.stock:
            return f"is a subclass, {type(module).__name__}"
        if not self.installed:
            return REPLACED_FORWARD
        if has_global_hooks():
            return "runs under global module hooks, which must see every submodule"
        return self.fused.obstacle(module)

    def outcome(self, module: nn.Module) -> Outcome:
        if self.last is not None:
            return self.last
        if why := self.obstacle(module):
            return Outcome(why)
        try:
            block, binder = self.fused.bind(module, {})
        except AttributeError:
            return super().outcome(module)
        return Outcome(None, block.kind, binder.fusions, binder.called)

    def _stock_twin(self, module: nn.Module, fast_gelu: bool = False) -> nn.Module:
        """The block with its weights and LoRAs, but with no user's hook or processor that could notice a run."""
        twin = hookless_twin(module)
        for inner in list(twin.modules()):
            if hasattr(inner, "processor"):
                inner._modules.pop("processor", None)
                inner.__dict__["processor"] = self.fused.processor()
            if fast_gelu:
                inner._modules.update({name: _FastGelu() for name, x in inner._modules.items() if type(x) is nn.GELU})
                if type(inner) is activations.GELU:
                    inner.__dict__["gelu"] = _FastGelu().forward
        return twin

    def _for_stock_processor(self, arguments: Arguments) -> Arguments:
        """The call without what only a user's attention processor would read."""
        name = self.fused.extras
        if name is None or not arguments.get(name):
            return arguments
        return arguments | {name: {key: x for key, x in arguments[name].items() if key in self.fused.kept_extras}}

    def rehearse(self, call: BlockCall) -> Any:
        if (arguments := self.fused.by_name(call.args, call.kwargs)) is None:
            return None
        twin, arguments = self._stock_twin(call.module), self._for_stock_processor(arguments)
        try:
            return twin(**arguments)
        except Exception as error:  # where stock cannot run on this device, the fused block does
            if (setup := Setup.of(arguments[self.fused.latent])).has_values:
                require_alive(setup.device)
            if isinstance(error, Error) or is_out_of_memory(error):
                raise
        for layer in twin.modules():
            if isinstance(layer, nn.Linear):  # a hooked layer is called
                layer.__dict__["_forward_hooks"] = {0: lambda *_: None}
        return self.fused.bind(twin, arguments)[0].call(arguments, TORCH, False, ForwardContext())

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
        if why := self.obstacle(module):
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
        bound, setup = (call, block, binder, arguments), Setup.of(arguments[block.latent])
        if session.tries_fast_gelu(session.kernels(setup)):
            ladder = self._ladder(*bound, setup, fast_gelu=True)
            is_open = id(module) not in ladder.without_fast_gelu
            if is_open and ladder.admits_fast_gelu(candidate := self._candidate(*bound, ladder)):
                return ladder.run(candidate)
        ladder = self._ladder(*bound, setup, fast_gelu=session.options.gelu == "fast")
        return ladder.run(self._candidate(*bound, ladder))

    def _ladder(
        self, call: BlockCall, block: FusedBlock, binder: Binder, arguments: Arguments, setup: Setup, fast_gelu: bool
    ) -> Ladder:
        session = self.session
        embedding, rows = block.conditioning(arguments)
        variant = [block.mask(arguments) is not None, rows is not None, embedding.ndim, type(call.attention)]
        settings: dict[str, Any] = {"fast_gelu": fast_gelu, "race": session.race}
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
        if not binder.traceable and session.runner(setup):
            session.log.note(self.UNCOMPILED)
        to_compile = run_block if binder.traceable and call.forward.compiles_blocks else None
        return session.ladder(
            f"{block.kind} blocks", setup, (*variant, *binder.layers), to_compile=to_compile, **settings
        )

    def _candidate(
        self, call: BlockCall, block: FusedBlock, binder: Binder, arguments: Arguments, ladder: Ladder
    ) -> Candidate:
        module, shard, inner, fast_gelu = call.module, call.shard, call.attention, ladder.fast_gelu
        plain, is_lossy = self._for_stock_processor(arguments), self.session.options.gelu == "fast"
        self.last = Outcome(None, block.kind, binder.fusions, binder.called, [ladder])

        def run(kernels: Kernels, graph: Any, given: Arguments = arguments) -> Any:
            attention = inner if shard is None else shard.attention(inner, kernels)
            return block.call(given, kernels, fast_gelu, call.forward, graph, attention)

        def run_twin(kernels: Kernels, graph: Any = None, given: Arguments = plain, fast: bool = fast_gelu) -> Any:
            twin = self.fused.bind(self._stock_twin(module), plain)[0] if shard is None or kernels is TORCH else block
            attention = inner if shard is None or kernels is TORCH else shard.attention_alone(inner, kernels)
            return twin.call(given, kernels, fast, ForwardContext(), None, attention)

        def reference(function: Any, given: Arguments = plain) -> Reference:
            return Reference(function, given, self.session.precision(ladder.setup), block.streams, block.activations())

        def last_rung() -> Any:
            if ladder.left_stock and ladder.substitute:
                return self._run_by_patterns(call, "failed the first-call check")
            return self.run_stock(call, f"stepped down: {ladder.left_stock}" if ladder.left_stock else UNCHECKED)

        references = [
            lambda: reference(lambda given: self._stock_twin(module, is_lossy)(**given)),
            lambda: reference(lambda given: run_twin(TORCH, None, given, is_lossy)),
        ]
        # The inputs of its graph that have tokens, and those that vary apart from them.
        sized = (*map(arguments.get, (*block.streams, *block.contexts)), *block.conditioning(arguments))
        shapes = tuple([x.shape for x in (*sized, block.mask(arguments)) if x is not None])
        if shard is None:
            batched = arguments[block.latent].shape[0] > 1  # one sample takes other kernels
            rehearse = None if binder.traceable else run_twin
            return Candidate(run, last_rung, references, id(module), batched, rehearse, shapes=shapes)

        def uncompiled() -> Reference:
            return reference(lambda given: run(ladder.kernels, None, given), arguments)

        on_ranks = shard.sizes, run_twin, uncompiled, shard.agree
        return Candidate(run, last_rung, references, id(module), *on_ranks, shapes=shapes, scalars=shard.sizes)
