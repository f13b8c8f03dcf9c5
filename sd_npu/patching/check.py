"""The first-call check of a block: run stock on the same input, and step down until the two agree."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models import activations
from torch import Tensor, nn

from ..compiler.graph import Graph
from ..errors import Error, VerificationError, one_line
from ..families.base import Arguments, FusedBlock
from ..ops.reference import Kernels
from .compare import Reference, is_finite
from .hooks import hookless_twin
from .session import Route, Session
from .step import Forward, bind, call_block

NON_FINITE = "non-finite values (if this is float16 overflow, use bfloat16 or float32)"


class InconclusiveError(Exception):
    """There was no usable reference, so the check can neither pass nor fail."""

    def __init__(self, why: str, lasting: bool) -> None:
        super().__init__(why)
        self.lasting = lasting  # whether it would be the same with any other input


def attempt(run: Callable[[], Any]) -> tuple[Any, str | None]:
    """The result, or why there is none. Running out of memory says nothing of a path, so that is raised."""
    try:
        return run(), None
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        return None, f"it raised {type(error).__name__}: {one_line(error)}"


class _FastGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return Kernels().gelu(x, "fast")


def _plain_twin(module: nn.Module, processor: type, fast_gelu: bool = False) -> nn.Module:
    """The block with its weights and LoRAs, but with no user's hook or attention processor that could notice a run."""
    twin = hookless_twin(module)
    for inner in list(twin.modules()):
        if hasattr(inner, "processor"):
            inner._modules.pop("processor", None)
            inner.__dict__["processor"] = processor()
        if fast_gelu:
            inner._modules.update({name: _FastGelu() for name, x in inner._modules.items() if type(x) is nn.GELU})
            if type(inner) is activations.GELU:
                inner.__dict__["gelu"] = _FastGelu().forward
    return twin


def _without_extras(arguments: Arguments) -> Arguments:
    """The call without what only a user's attention processor would read."""
    extras = arguments.get("joint_attention_kwargs")
    if not extras:
        return arguments
    return arguments | {"joint_attention_kwargs": {key: extras[key] for key in extras if key == "attention_mask"}}


def runs_to_finite(module: nn.Module, fused: type[FusedBlock], arguments: Arguments) -> bool:
    """Runs the block so that it calls each layer, unnoticed. Where stock cannot run here, the fused one does."""
    twin, arguments = _plain_twin(module, fused.processor), _without_extras(arguments)
    try:
        return is_finite(twin(**arguments))
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception:
        for layer in twin.modules():
            if isinstance(layer, nn.Linear):  # a hooked layer is called
                layer.__dict__["_forward_hooks"] = {0: lambda *_: None}
        return is_finite(call_block(bind(fused, twin, arguments)[0], arguments, Kernels(), False, Forward()))


class BlockCheck:
    def __init__(
        self, session: Session, route: Route, module: nn.Module, arguments: Arguments, forward: Forward
    ) -> None:
        self.session, self.route, self.module, self.forward = session, route, module, forward
        self.arguments = _without_extras(arguments)

    def run(self, block: FusedBlock, repeatable: bool) -> Any:
        """Leaves the route on a path that agrees with stock.

        A block that calls the user's code is not `repeatable`: its twin is checked instead. Returns the block's
        output where the check has computed it, and otherwise None.
        """
        plain_block, reference = self._prepare(type(block))
        output = self._step_down(block if repeatable else plain_block, reference)
        return output if repeatable else None

    def problem_of(self, block: FusedBlock, exchange: Any) -> str | None:
        """With the uncompiled block. It changes no route."""
        _, reference = self._prepare(type(block))
        output, problem = attempt(lambda: self.route.call(block, self.arguments, self.forward, None, exchange))
        return problem or reference.mismatch(output)

    def _prepare(self, fused: type[FusedBlock]) -> tuple[FusedBlock, Reference]:
        plain_block, _ = bind(fused, _plain_twin(self.module, fused.processor), self.arguments)
        reference = self._reference(plain_block)
        if not is_finite(reference.output):
            raise InconclusiveError(f"stock itself gives {NON_FINITE}", lasting=False)
        return plain_block, reference

    def _reference(self, plain_block: FusedBlock) -> Reference:
        """Stock's result; where stock cannot run on this device, that of the plain torch kernels."""
        route = self.route
        stock = _plain_twin(self.module, plain_block.processor, route.fast_gelu)
        precision = self.session.precision(route.setup)

        def result_of(run: Callable[[Arguments], Any]) -> tuple[Reference, str | None]:
            return attempt(lambda: Reference(run, self.arguments, plain_block.streams, precision))

        reference, problem = result_of(lambda given: stock(**given))
        if problem is None:
            return reference
        reference, other = result_of(
            lambda given: call_block(plain_block, given, Kernels(), route.fast_gelu, Forward())
        )
        if other is not None:
            raise InconclusiveError(f"the first-call check has no reference: {problem}", lasting=True)
        self.session.note(f"{route.label}: checked against kernels='torch', as stock cannot run here: {problem}")
        return reference

    def _step_down(self, block: FusedBlock, reference: Reference) -> Any:
        route = self.route

        def trial(graph: Graph | None) -> tuple[Any, str | None]:
            output, problem = attempt(lambda: route.call(block, self.arguments, self.forward, graph))
            return output, problem or reference.mismatch(output)

        output, problem = trial(route.graph)
        if problem is None:
            return output
        if route.graph is not None:
            output, eager_problem = trial(None)
            if eager_problem is None:
                why = f"the graph failed the first-call check: {problem}"
                self.session.drop_graph(route, "check", why, VerificationError)
                return output
            problem = eager_problem
        why = f"the {route.kernels.name} kernels failed the first-call check: {problem}"
        self.session.refuse_stock_if_named(route.label, why, VerificationError)
        self.session.leave_stock(route, why)
        return None
