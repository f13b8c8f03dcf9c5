"""One patched block: decides on each call how it runs."""

import functools
from typing import Any

import torch
from torch import nn

from ..families.base import Arguments, FusedBlock
from ..families.binding import UNVETTED, Binder
from ..families.vetted import is_vetted
from ..parallel.mesh import largest
from ..parallel.shards import Split, gathered
from .check import BlockCheck, InconclusiveError, runs_to_finite
from .hooks import has_global_hooks
from .patch import Outcome, Patch
from .session import GRADIENTS, Route, Session, Setup
from .split_block import SplitBlock, key_mask, local_arguments
from .step import Forward, bind, by_name, current_forward, run_fused
from .weights import step_down_sensitive

_UNEXPECTED, _STEPPED_DOWN = "was called with unexpected arguments", "failed the first-call check"


class BlockPatch(Patch):
    def __init__(self, session: Session, family: str, fused: type[FusedBlock]) -> None:
        super().__init__(session, family)
        self.fused = fused
        # Unlike the kernels, sensitivity to int8 is each block's own.
        self.awaits_int8_check = bool(session.options.quantize and session.options.verify)

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the whole block must run stock."""
        if type(module) is not self.fused.stock:
            return f"is a subclass, {type(module).__name__}"
        if not self.installed:
            return "has a forward that other code replaced"
        if not is_vetted(type(module).forward):
            return UNVETTED
        if has_global_hooks():
            return "runs under global module hooks, which must see every submodule"
        return self.fused.obstacle(module)

    def outcome(self, module: nn.Module) -> Outcome:
        if self.last is not None:
            return self.last
        if why := self.obstacle(module):
            return Outcome(why)
        block, binder = bind(self.fused, module, {})
        return Outcome(None, block.kind, binder.fusions, binder.called)

    def _check_int8(self, module: nn.Module, arguments: Arguments, split: Split | None) -> None:
        setup = Setup.of(arguments["hidden_states"])
        self.session.find_kernels(setup).require_int8(self.session.options.quantize == "int8", setup.dtype)
        if self.awaits_int8_check and setup.has_values:
            agree = list if split is None else functools.partial(largest, group=split.group)
            found = step_down_sensitive(module, lambda: runs_to_finite(module, self.fused, arguments), agree)
            self.awaits_int8_check = found is None
            self.session.left_stock.update(found or {})

    def _route(self, block: FusedBlock, binder: Binder, arguments: Arguments, forward: Forward, *more: Any) -> Route:
        temb, rows = block.conditioning(arguments)
        variant = (block.mask(arguments) is not None, rows is not None, temb.ndim, *binder.layers, *more)
        to_compile = run_fused if binder.traceable and forward.compile_blocks else None
        return self.session.route(f"{block.kind} blocks", Setup.of(arguments["hidden_states"]), variant, to_compile)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = current_forward.get() or Forward()
        if forward.split is None:
            return self._whole(module, args, kwargs, forward)
        output, why = self._on_ranks(module, by_name(self.fused, args, kwargs), forward, forward.split)
        if why is None:
            return output
        self.session.fall_back("parallel", f"Every rank computes all of a {type(module).__name__} that {why}")
        args, kwargs = gathered((args, kwargs))
        if why == _STEPPED_DOWN:
            return type(module).forward(module, *args, **kwargs)
        return self._whole(module, args, kwargs, forward)

    def _on_ranks(
        self, module: nn.Module, arguments: Arguments | None, forward: Forward, split: Split
    ) -> tuple[Any, str | None]:
        """The output, or why the block cannot be split."""
        if (why := self.obstacle(module)) or arguments is None:
            return None, why or _UNEXPECTED
        if not key_mask(self.fused, arguments)[1]:
            return None, "has a mask for each query or head"
        local = local_arguments(self.fused, arguments, forward, split)
        if self.session.options.quantize:
            self._check_int8(module, local, split)
        table = forward.table(arguments["temb"])
        block, binder = bind(self.fused, module, local, table and (lambda layer: split.batch(table(layer))))
        if not binder.traceable:
            return None, "has hooks, offloaded layers or other code inside, which may need all tokens"
        route = self._route(block, binder, local, forward, "split", split.batch_parts)
        output = SplitBlock(self.session, route, block, forward, split).run(module, arguments, local)
        if route.left_stock:
            self.last = Outcome(f"stepped down: {route.left_stock}")
            return None, _STEPPED_DOWN
        self.last = Outcome(None, block.kind, binder.fusions, binder.called, route)
        return output, None

    def _whole(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], forward: Forward) -> Any:
        session = self.session

        def stock(why: str) -> Any:
            self.last = Outcome(why)
            return type(module).forward(module, *args, **kwargs)

        arguments = by_name(self.fused, args, kwargs)
        if session.options.quantize and arguments is not None and not torch.is_grad_enabled():
            self._check_int8(module, arguments, forward.split)
        if why := self.obstacle(module) or (GRADIENTS if torch.is_grad_enabled() else None):
            if why in (UNVETTED, GRADIENTS):
                session.fall_back(why, f"{type(module).__name__} runs stock: it {why}")
            return stock(why)
        if arguments is None:
            return stock(_UNEXPECTED)

        x = arguments["hidden_states"]
        block, binder = bind(self.fused, module, arguments, forward.table(arguments["temb"]))
        for part, why in binder.called:
            if why.endswith(UNVETTED):
                session.fall_back(UNVETTED, f"{type(part).__name__} runs stock: it {why}")
        if not binder.traceable and session.runner(Setup.of(x)):
            session.note("Blocks with hooks, offloaded layers or other code of yours inside run fused but uncompiled")
        route = self._route(block, binder, arguments, forward)

        def fused() -> Any:
            return session.run(route, batched, lambda graph: route.call(block, arguments, forward, graph))

        batched = len(x) > 1
        output = None if route.left_stock or session.needs_check(route, module, batched) else fused()
        if session.needs_check(route, module, batched):  # asked again, since that call may have recompiled
            forward.ran_check = True
            try:
                output = BlockCheck(session, route, module, arguments, forward).run(block, binder.traceable)
            except InconclusiveError as problem:
                output = stock(f"is unchecked: {problem}")  # if the input is at fault, this raises
                if problem.lasting:
                    session.leave_stock(route, str(problem))
                else:
                    session.fall_back("non-finite", f"{route.label}: {problem}")
                return output
            route.passed[batched].add(id(module))
        if route.left_stock:
            return stock(f"stepped down: {route.left_stock}")
        self.last = Outcome(None, block.kind, binder.fusions, binder.called, route)
        return fused() if output is None else output
