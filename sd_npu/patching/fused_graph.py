"""One graph of plain PyTorch that Dynamo captured: fused by patterns, lowered, checked, and run."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from ..compiler import aten
from ..compiler.dumps import Dump
from ..compiler.patterns import Fused, FusedInterpreter
from ..compiler.patterns.nodes import FLOATS
from ..compiler.runners import GraphError
from ..errors import Error, UnsupportedError, VerificationError, one_line
from ..ops.reference import Kernels
from .check import NON_FINITE, attempt
from .compare import GraphReference, is_finite
from .session import CHECKED_BLOCKS, GRADIENTS, Session, Setup

_clock = itertools.count()
# For each graph's first weight, the graph that last ran with it. This is how a report finds a model's graphs.
last_graph_of: Any = WeakIdKeyDictionary()


def _setup_of(graph: GraphModule) -> Setup:
    """From the largest of the device's tensors."""
    values = [x for node in graph.graph.nodes if isinstance(x := node.meta.get("example_value"), Tensor)]
    floats = [x for x in values if x.dtype in FLOATS[:3]] or [torch.empty(0)]
    like = min(floats, key=lambda x: (x.device.type == "cpu", x.itemsize))
    return Setup(like.device, like.dtype, autocast=False, has_values=like.device.type != "meta")


class FusedGraph:
    """Built while Dynamo is compiling, where an error would come out wrapped. So problems wait for the first call."""

    def __init__(self, session: Session, label: str, stock: GraphModule, inputs: list[Any]) -> None:
        self.session, self.label, self.setup = session, label, _setup_of(stock)
        self.fusions: Counter[str] = Counter()
        self.kernels, self.fast_gelu = Kernels(), False
        self.runner: str | None = None
        self.left_stock: str | None = None
        self.passed: set[int] = set()  # the first weight of each block that has passed the check
        self.last_run = -1
        self._stock = stock
        self._uncompiled: Callable[..., Any] = stock
        self._compiled: Callable[..., Any] | None = None
        self._weight = next((index for index, x in enumerate(inputs) if isinstance(x, nn.Parameter)), None)
        self._needs_check = False
        self._waiting: list[Callable[[], None]] = []
        self._dump = Dump(session.options.debug, label)
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
            self._waiting.append(lambda: self._leave_stock(GRADIENTS, f"it {GRADIENTS}"))
            return
        try:
            self._fuse()
        except RestartAnalysis:
            raise
        except Exception as error:
            self._waiting.append(lambda error=error: self._fusing_failed(error))  # type: ignore[misc]
        else:
            self._lower(inputs)

    @property
    def checked(self) -> bool:
        return bool(self.passed)

    def _choose(self, result: Tensor) -> tuple[Kernels, bool]:
        return self.session.kernels_for(result, self.setup), self.fast_gelu

    def _fuse(self) -> None:
        self.kernels = self.session.find_kernels(self.setup)
        self._waiting.append(lambda: self.session.announce(self.kernels))
        self.fast_gelu = self.session.uses_fast_gelu(self.kernels)
        aten.pin_floats(self._stock)
        self._plain = aten.retrace(self._stock)
        self._written = aten.written_inputs(self._plain)
        fused = Fused(self._plain)
        self._dump.graph("fx-before-patterns", self._plain)
        self._dump.graph("fx-after-patterns", fused.graph)
        self._dump.log(f"fused: {dict(fused.counts)}")
        self._uncompiled = aten.retrace(fused.graph, FusedInterpreter(fused, self._choose))
        self.fusions = fused.counts
        self._needs_check = self.session.options.verify and self.setup.has_values
        if self._needs_check and any(map(aten.is_random, self._plain.graph.nodes)):
            self._needs_check = False
            self.session.note(f"{self.label} draws random numbers, so it cannot be checked against stock")

    def _fusing_failed(self, error: Exception) -> None:
        if isinstance(error, Error):
            raise error
        self._leave_stock("patterns", f"its graph could not be fused: {one_line(error)}", UnsupportedError)

    def _lower(self, inputs: list[Any]) -> None:
        runner = self.session.runner(self.setup)
        if runner is None:
            return
        try:
            why = runner.obstacle(self.setup.device)
            if why is None:
                graph = aten.copy_of(self._uncompiled)  # type: ignore[arg-type]
                self._compiled, self.runner = runner.lower(graph, inputs, self._dump), runner.name
                return
        except RestartAnalysis:
            raise
        except Exception as error:
            why = f"compiling failed: {one_line(getattr(error, 'inner_exception', error))}"
        self._waiting.append(lambda: self._drop_graph("compiler", why))

    def _drop_graph(self, cause: str, why: str, error: type[Error] = UnsupportedError) -> None:
        self._dump.log(why)
        self.session.refuse_or_warn_uncompiled(self.label, cause, why, error)
        self._compiled = self.runner = None

    def _leave_stock(self, cause: str, why: str, error: type[Error] | None = None) -> None:
        self._dump.log(why)
        if error is not None:
            self.session.refuse_stock_if_named(self.label, why, error)
        self.session.fall_back(cause, f"{self.label}: running stock, because {why}")
        self._compiled, self.runner, self._uncompiled = None, None, self._stock
        self.left_stock, self.fusions, self._needs_check = why, Counter(), False

    def __call__(self, *inputs: Any) -> Any:
        while self._waiting:
            self._waiting[0]()  # if it raises, it does so on every call
            self._waiting.pop(0)
        self.last_run, block = next(_clock), 0
        if self._weight is not None:
            last_graph_of[inputs[self._weight]], block = self, id(inputs[self._weight])
        is_due = self._needs_check and len(self.passed) < CHECKED_BLOCKS and block not in self.passed
        if is_due and (output := self._check(inputs, block)) is not None:
            return output
        if self._compiled is not None:
            try:
                return self._compiled(*inputs)
            except GraphError as error:
                self._drop_graph("compiler", f"compiling failed: {error}")
        return self._uncompiled(*inputs)

    def _harmless(self, function: Callable[..., Any]) -> Callable[[Sequence[Any]], list[Any]]:
        """`function` on copies of the inputs that it writes to, which count as further outputs."""

        def run(inputs: Sequence[Any]) -> list[Any]:
            copies = [x.clone() if index in self._written else x for index, x in enumerate(inputs)]
            return [*function(*copies), *(copies[index] for index in self._written)]

        return run

    def _reference(self, inputs: Sequence[Any]) -> GraphReference:
        """Stock, with the same GELU formula. Where stock cannot run on the device, the plain torch kernels."""

        def with_torch_kernels(*names: Sequence[str]) -> GraphReference:
            run = FusedInterpreter(Fused(self._plain, *names), lambda _: (Kernels(), self.fast_gelu)).run
            return GraphReference(self._harmless(run), inputs, self.setup.dtype)

        def stock() -> GraphReference:
            if self.fast_gelu:
                return with_torch_kernels(["gelu"])
            return GraphReference(self._harmless(self._stock), inputs, self.setup.dtype)

        reference, problem = attempt(stock)
        if problem is not None:
            reference = with_torch_kernels()  # if the input is at fault, this raises
            self.session.note(f"{self.label}: checked against kernels='torch', as stock cannot run here: {problem}")
        return reference

    def _check(self, inputs: Sequence[Any], block: int) -> Any:
        """Steps down until the result agrees with stock's. Returns it, unless it has to be computed again."""
        reference = self._reference(inputs)
        if not is_finite(reference.output):
            self.session.fall_back("non-finite", f"{self.label}: stock itself gives {NON_FINITE}")
            return self._stock(*inputs)

        def trial(function: Callable[..., Any]) -> tuple[Any, str | None]:
            output, problem = attempt(lambda: self._harmless(function)(inputs))
            return output, problem or reference.mismatch(output)

        output, problem = trial(self._compiled or self._uncompiled)
        if problem is not None and self._compiled is not None:
            graph_problem, (output, problem) = problem, trial(self._uncompiled)
            if problem is None:
                self._drop_graph("check", f"the graph failed the first-call check: {graph_problem}", VerificationError)
        if problem is not None:
            why = f"the {self.kernels.name} kernels failed the first-call check: {problem}"
            self._leave_stock("check", why, VerificationError)
            return None
        self._dump.log("passed the first-call check")
        self.passed.add(block)
        return None if self._written else output
