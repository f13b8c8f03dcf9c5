"""The first-call check, and the fallback chain that a path falls back when it fails.

The levels are: the graph, the kernels uncompiled, the kernels without the wrong ones, and stock. Every executor
describes its call as a `CheckedCall`, and nothing else in the package decides what runs after a mismatch.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..compiler.static import StaticGraphs, is_warming
from ..devices.config import DeviceConfig
from ..devices.runtime import require_alive, seconds_of
from ..errors import Error, GraphError, UnsupportedError, VerificationError, is_out_of_memory, one_line
from ..options import Options
from .compare import Reference, is_finite
from .coverage import Coverage, Shapes
from .dry_run import dry_running
from .log import Log

NON_FINITE = "non-finite values (if this is float16 overflow, use bfloat16 or float32)"
UNCHECKED = "is unchecked: stock itself gives no usable result"
Run = Callable[[Any, Any], Any]  # takes a kernel table, and a graph or None
AllReduceMax = Callable[[list[float]], list[float]]  # gives the largest of each value over the ranks
_ELSEWHERE = "on another rank"
_TIMED_ROUNDS = 3
_GELU_MARGIN = 0.8  # the share of the allowed error that fast_gelu may use. The rest is for a graph's own rounding


def attempt(run: Callable[[], Any], device: torch.device | None) -> tuple[Any, str | None]:
    """Calls `run`, and returns (result, None) or (None, why it failed).

    Running out of memory says nothing of a path, so that is raised. So is `LostError`, if the failure has left
    `device` unable to compute. None stands for a device whose tensors have no values.
    """
    try:
        return run(), None
    except Exception as error:
        if device is not None:
            require_alive(device)
        if is_out_of_memory(error):
            raise
        how = "compiling failed" if isinstance(error, GraphError) else f"it raised {type(error).__name__}"
        return None, f"{how}: {one_line(error)}"


@dataclass
class CheckedCall:
    """One call of a module, and what to hold it against."""

    run: Run
    stock: Callable[[], Any]  # the call on the last level
    # Stock's result, then plain torch's for where stock cannot run. Empty if there are no kernels to check.
    references: Sequence[Callable[[], Reference]]
    module: Hashable = None
    case: Hashable = None  # calls of another case take other kernels, and are checked apart
    dry_run: Run | None = None  # what the check runs, if `run` would be noticed or takes other ranks
    graph_reference: Callable[[], Reference] | None = None  # the uncompiled result, if the graph is held against that
    all_reduce_max: AllReduceMax | None = None
    shapes: Shapes = ()  # of its activations, which on ranks are the same on all
    scalars: Hashable = ()  # whatever else a static graph is compiled for
    compile: Callable[[Any], None] | None = None  # compiles a static graph, if its first call would not

    @property
    def run_again(self) -> Run:
        """The call, as it may be repeated for timing. On ranks that is the real one, with its collectives."""
        return self.run if self.all_reduce_max else self.dry_run or self.run


@dataclass(eq=False)
class FallbackChain:
    """How one kind of module runs in one device config. It only ever falls back."""

    label: str
    config: DeviceConfig
    kernels: Any
    options: Options
    log: Log
    graph: Any = None
    fast_gelu: bool = False
    without_fast_gelu: set[Hashable] = field(default_factory=set)  # the modules that `admits_fast_gelu` has refused
    modules: float = 2  # to check: a shared graph that had frozen the first one's weights would pass on that one
    cases: float = math.inf  # to check
    forces_check: bool = False
    subject: str = "the {kernels} kernels"
    substitute: str | None = None  # what the last level is, if it keeps the choices that stock would not
    only_level: bool = False  # whether every failure raises
    on_drop: Callable[[Any], None] = lambda kernels: None
    left_stock: str | None = None
    static: StaticGraphs | None = None  # `graph`, if that is one for each shape. It stays when `graph` is dropped
    last_backend: str = "none"
    autotune: Callable[["FallbackChain", CheckedCall], None] | None = None  # finds the fastest kernels for a call
    _ran_unchecked: bool = False  # the last call
    _autotuned: set[Shapes] = field(default_factory=set)
    _coverage: Coverage = field(default_factory=Coverage)
    _with_fast_gelu: set[Hashable] = field(default_factory=set)

    @property
    def checked(self) -> bool:
        return self._coverage.has_proof

    @property
    def ran_stock(self) -> str | None:
        """Why the last call ran stock: for good, or just that once."""
        return self.left_stock or (UNCHECKED if self._ran_unchecked else None)

    def run(self, checked_call: CheckedCall) -> Any:
        """The call's result, on the highest level that agrees with stock."""
        self._ran_unchecked = False
        if is_warming.get() and self.autotune and checked_call.shapes not in self._autotuned and self.config.has_values:
            self._autotuned.add(checked_call.shapes)
            with dry_running():
                self.autotune(self, checked_call)
        if self.static is not None and self.static.is_undecided(checked_call.shapes, checked_call.scalars):
            output = self._meet_shape(checked_call, self.static)
        else:
            output = self._run_checked(checked_call)
        self.last_backend = graph.name if (graph := self._graph_for(checked_call)) else "none"
        if graph is not None and (limit := graph.limit):
            self.log.fall_back("limit", f"{self.label}: {limit}, so new variants run uncompiled")
        return output

    def admits_fast_gelu(self, checked_call: CheckedCall) -> bool:
        """Whether this module, with fast_gelu, still agrees with the model's own formula. If not, it never does again.

        The formula's error depends on the weights, so every module is tried. That comes before anything is compiled,
        and before each check, which would blame a kernel for it.
        """
        if not self.config.has_values:
            return True
        is_new = self.static is not None and self.static.is_undecided(checked_call.shapes, checked_call.scalars)
        if checked_call.module in self._with_fast_gelu and not (is_new or self._is_due(checked_call)):
            return True
        with dry_running():
            reference, _ = self._reference(checked_call.references)
            (fails,) = self._on_any_rank(checked_call, reference is None)
            if not fails:
                run = partial(checked_call.dry_run or checked_call.run, self.kernels, None)
                fails = self._try(checked_call, reference, run, _GELU_MARGIN)[1] is not None
        (self.without_fast_gelu if fails else self._with_fast_gelu).add(checked_call.module)
        if fails:
            self.log.note(f"{self.label}: the model's own GELU is kept wherever fast_gelu would fail the check")
        return not fails

    def _attempt(self, run: Callable[[], Any]) -> tuple[Any, str | None]:
        return attempt(run, self.config.device if self.config.has_values else None)

    def _require_device(self) -> None:
        """A card that has stopped computing fails every check, which is no reason to fall back."""
        if self.config.has_values:
            require_alive(self.config.device)

    def _graph_for(self, checked_call: CheckedCall) -> Any:
        is_static = self.graph is not None and self.static is not None
        return self.graph.graph_for(checked_call.shapes, checked_call.scalars) if is_static else self.graph

    def _run_checked(self, checked_call: CheckedCall) -> Any:
        if not self._is_due(checked_call):
            output = self._run(checked_call)
            if not self._is_due(checked_call):  # asked again, since that call may have compiled a new graph
                return output
        with dry_running() as dry_run:
            output = self._check(checked_call)
        return self._run(checked_call) if output is None or dry_run.differs else output

    def _meet_shape(self, checked_call: CheckedCall, static: StaticGraphs) -> Any:
        """Runs the first call at a shape, and settles whether that shape gets a graph."""
        why = None if self.graph is None else static.why_not(checked_call.shapes)
        if why is not None:
            self.log.note(f"Some shapes run on fused operators, because {why}")
        elif self.graph is not None and (unsupported_reason := static.backend.unsupported_reason(self.config.device)):
            self.drop_graph("compiler", unsupported_reason)
        if self._on_any_rank(checked_call, why is not None or self.graph is None)[0]:
            static.decline(checked_call.shapes, checked_call.scalars, for_good=False)
            return self._run_checked(checked_call)
        self._coverage.forget(checked_call.case)
        with static.compiling(checked_call.shapes, checked_call.scalars):
            graph = self._graph_for(checked_call)
            if checked_call.compile and (problem := self._attempt(partial(checked_call.compile, graph))[1]):
                self.drop_graph("compiler", problem)
            output = self._run_checked(checked_call)
            can_run = self.graph is not None and static.graph_for(checked_call.shapes, checked_call.scalars).has_run
            if static.backend.is_on_trial and self.cases and not self._on_any_rank(checked_call, not can_run)[0]:
                self._keep_the_faster(checked_call, static)
        return output

    def _keep_the_faster(self, checked_call: CheckedCall, static: StaticGraphs) -> None:
        runs = [partial(checked_call.run_again, self.kernels, graph) for graph in (self._graph_for(checked_call), None)]
        rounds = [[seconds_of(x, self.config.device) for x in runs] for _ in range(_TIMED_ROUNDS)]
        best = [min(times) for times in zip(*rounds, strict=True)]
        compiled, fused = best if checked_call.all_reduce_max is None else checked_call.all_reduce_max(best)
        if compiled >= fused:
            static.decline(checked_call.shapes, checked_call.scalars, for_good=True)
        size = " and ".join("x".join(map(str, shape)) for shape in checked_call.shapes[:2])
        self.log.note(
            f"{self.label} at {size}: {'the graph is' if compiled < fused else 'the fused operators are'} kept. "
            f"Measured here: {1000 * compiled:.2f} ms for {static.name}, {1000 * fused:.2f} ms without"
        )

    def verify(self, checked_call: CheckedCall) -> None:
        """Checks, if that is due, and leaves running the call to the caller."""
        if self._is_due(checked_call):
            with dry_running():
                self._check(checked_call)

    def change_kernels(self, kernels: Any) -> None:
        """Switches to other kernels, which are checked like any new ones."""
        self.kernels, self._coverage = kernels, Coverage()
        self.graph = self.graph if self.graph and self.graph.takes_kernels else None

    def drop_graph(self, cause: str, why: str, error: type[Error] = UnsupportedError) -> None:
        if self.options.graph != "auto":
            raise error(f"graph={self.options.graph!r} failed for {self.label}: {why}. Use graph='auto' or 'none'")
        self.log.fall_back(cause, f"{self.label}: running uncompiled, because {why}")
        self.graph = None

    def leave_stock(self, cause: str, why: str, error: type[Error] | None = None) -> None:
        """Falls back to the last level for good, and logs why.

        With `error`, that is raised instead if the user has named a choice which stock would not honour.
        """
        if error is not None and self.substitute is None:
            self.options.refuse_stock(f"{self.label}: {why}", error)
        self.log.fall_back(cause, f"{self.label}: running {self.substitute or 'stock'}, because {why}")
        self.left_stock, self.graph = why, None

    def _is_due(self, checked_call: CheckedCall) -> bool:
        if self.left_stock or not self.config.has_values or not (self.options.verify or self.forces_check):
            return False
        return self._coverage.lacks(
            checked_call.case, checked_call.module, checked_call.shapes, self.modules, self.cases
        )

    def _run(self, checked_call: CheckedCall) -> Any:
        if self.left_stock:
            return checked_call.stock()
        if (graph := self._graph_for(checked_call)) is None:
            return checked_call.run(self.kernels, None)
        compiles = graph.compiles
        try:
            output = checked_call.run(self.kernels, graph)
        except GraphError as error:
            self._require_device()
            output = checked_call.run(self.kernels, None)  # if the input is at fault, this raises, and the graph stays
            self.drop_graph("compiler", f"compiling failed: {one_line(error)}")
        if graph.compiles != compiles and checked_call.all_reduce_max is None:  # ranks may recompile at different times
            self._coverage.forget(checked_call.case)
        return output

    def _check(self, checked_call: CheckedCall) -> Any:
        """Falls back until the call agrees. Returns its result, or None if that has yet to be computed."""
        self.log.checks += 1
        output, is_proof = None, True
        if checked_call.references:
            reference, problem = self._reference(checked_call.references)
            is_non_finite = reference is not None and not is_finite(reference.output)
            lacks_reference, is_non_finite = self._on_any_rank(checked_call, reference is None, is_non_finite)
            if lacks_reference or is_non_finite:
                return self._run_unchecked(checked_call, problem or _ELSEWHERE if lacks_reference else None)
            output = self._descend(checked_call, reference)
            (is_proof,) = self._on_any_rank(checked_call, reference.can_fail)
        if checked_call.graph_reference is not None and not self.left_stock:
            output, is_conclusive = self._check_graph(checked_call, checked_call.graph_reference)
            if not is_conclusive:
                return output
        self._coverage.add(checked_call.case, checked_call.module, checked_call.shapes, is_proof)
        return None if self.left_stock else output

    def _reference(self, references: Sequence[Callable[[], Reference]]) -> tuple[Any, str | None]:
        reference, problem = self._attempt(references[0])
        if problem is not None and len(references) > 1 and (reference := self._attempt(references[1])[0]):
            self.log.note(f"{self.label}: checked against kernels='torch', as stock cannot run here: {problem}")
        return reference, problem

    def _run_unchecked(self, checked_call: CheckedCall, lacks_reference: str | None) -> Any:
        self._require_device()
        if self.only_level:
            raise VerificationError(
                f"{self.label} cannot be checked: {lacks_reference or f'stock itself gives {NON_FINITE}'}"
            )
        output = (
            checked_call.stock() if checked_call.all_reduce_max is None else None
        )  # if the input is at fault, this raises
        self._ran_unchecked = checked_call.all_reduce_max is None
        if lacks_reference:
            self.leave_stock("check", f"the first-call check has no reference: {lacks_reference}", VerificationError)
        else:
            self.log.fall_back("non-finite", f"{self.label}: stock itself gives {NON_FINITE}")
        return output

    @staticmethod
    def _on_any_rank(checked_call: CheckedCall, *flags: bool) -> list[bool]:
        return (
            list(flags)
            if checked_call.all_reduce_max is None
            else [bool(x) for x in checked_call.all_reduce_max(list(flags))]
        )

    def _try(
        self, checked_call: CheckedCall, reference: Reference, run: Callable[[], Any], margin: float = 1
    ) -> tuple[Any, str | None]:
        """The result of `run`, and what is wrong with it here or on another rank."""
        output, problem = self._attempt(run)
        if problem is None and (problem := reference.mismatch(output, margin)):
            self._require_device()
        (failed,) = self._on_any_rank(checked_call, problem is not None)
        return output, (problem or _ELSEWHERE) if failed else None

    def _descend(self, checked_call: CheckedCall, reference: Reference) -> Any:
        def trial(kernels: Any, graph: Any = None) -> tuple[Any, str | None]:
            output, problem = self._try(
                checked_call, reference, lambda: (checked_call.dry_run or checked_call.run)(kernels, graph)
            )
            return None if checked_call.dry_run else output, problem

        graph = None if checked_call.graph_reference else self._graph_for(checked_call)
        output, problem = trial(self.kernels, graph)
        if problem is not None and self.only_level:
            raise VerificationError(f"{self.label} failed the first-call check: {problem}")
        if problem is not None and graph is not None:
            graph_problem, (output, problem) = problem, trial(self.kernels)
            if problem is None:
                self.drop_graph("check", f"the graph failed the first-call check: {graph_problem}", VerificationError)
        if problem is None:
            return output
        why = f"{self.subject.format(kernels=self.kernels.name)} failed the first-call check: {problem}"
        if not (wrong := self._blame(lambda kernels: trial(kernels)[1] is None)):
            self.leave_stock("check", why, VerificationError)
            return None
        self._drop_kernels(wrong, why)
        return self._descend(checked_call, reference)

    def _blame(self, passes: Callable[[Any], bool]) -> list[str]:
        """The kernels without which the call passes. From plain torch, each is put back if it does no harm."""
        wrong = self.kernels.suspects
        if not wrong or not passes(self.kernels.without(wrong)):
            return []
        for name in self.kernels.suspects:
            others = [x for x in wrong if x != name]
            wrong = others if passes(self.kernels.without(others)) else wrong
        return wrong

    def _drop_kernels(self, wrong: list[str], why: str) -> None:
        names = " and ".join(wrong)
        if self.options.kernels != "auto" or self.options.names_a_backend:
            raise VerificationError(f"{self.label}: {why}. Leave kernels and graph on 'auto' to run without {names}")
        self.log.fall_back("check", f"{self.label}: running without {names}, because {why}")
        self.kernels = self.kernels.without(wrong)
        self.graph = self.graph if self.graph and self.graph.takes_kernels else None
        self.on_drop(self.kernels)

    def _check_graph(self, checked_call: CheckedCall, uncompiled: Callable[[], Reference]) -> tuple[Any, bool]:
        """Checks the graph against the uncompiled run.

        Returns the result, and whether the input could show anything. Ranks run the call equally often, come what may.
        """
        graph = self._graph_for(checked_call)
        if self._on_any_rank(checked_call, graph is None)[0]:
            if graph is not None:
                self.drop_graph("compiler", f"compiling failed {_ELSEWHERE}")
            return None, True
        reference = uncompiled()
        if self.graph is None or self._on_any_rank(checked_call, not is_finite(reference.output))[0]:
            return reference.output, False
        if checked_call.all_reduce_max is not None:
            reference.measure_noise()

        def compiled() -> Any:
            try:
                return checked_call.run(self.kernels, graph)
            except GraphError:
                if checked_call.all_reduce_max is not None:  # the others are waiting in the graph's collectives
                    checked_call.run(self.kernels, None)
                raise

        output, problem = self._try(checked_call, reference, compiled)
        if problem is not None:
            self.drop_graph("check", f"the graph failed the first-call check: {problem}", VerificationError)
        return None if problem else output, True
