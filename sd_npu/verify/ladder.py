"""The first-call check, and the ladder that a path steps down when it fails.

The rungs are: the graph, the kernels uncompiled, the kernels without the wrong ones, and stock. Every executor
describes its call as a `Candidate`, and nothing else in the package decides what runs after a mismatch.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..devices.setup import Setup
from ..errors import Error, GraphError, UnsupportedError, VerificationError, is_out_of_memory, one_line
from ..options import Options
from .compare import Reference, is_finite
from .log import Log

NON_FINITE = "non-finite values (if this is float16 overflow, use bfloat16 or float32)"
Run = Callable[[Any, Any], Any]  # takes a kernel table, and a graph or None
Agree = Callable[[list[float]], list[float]]  # gives the largest of each value over the ranks
_ELSEWHERE = "on another rank"


def attempt(run: Callable[[], Any]) -> tuple[Any, str | None]:
    """The result, or why there is none. Running out of memory says nothing of a path, so that is raised."""
    try:
        return run(), None
    except GraphError as error:
        return None, f"compiling failed: {one_line(error)}"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None, f"it raised {type(error).__name__}: {one_line(error)}"


@dataclass
class Candidate:
    """One call of a module, and what to hold it against."""

    run: Run
    stock: Callable[[], Any]  # the call on the last rung
    # Stock's result, then plain torch's for where stock cannot run. Empty if there are no kernels to check.
    references: Sequence[Callable[[], Reference]]
    module: Hashable = None
    case: Hashable = None  # calls of another case take other kernels, and are checked apart
    rehearse: Run | None = None  # what the check runs, if `run` would be noticed or takes other ranks
    graph_reference: Callable[[], Reference] | None = None  # the uncompiled result, if the graph is held against that
    agree: Agree | None = None


@dataclass(eq=False)
class Ladder:
    """How one kind of module runs in one set-up. It only ever steps down."""

    label: str
    setup: Setup
    kernels: Any
    options: Options
    log: Log
    graph: Any = None
    fast_gelu: bool = False
    modules: float = 2  # to check: a shared graph that had frozen the first one's weights would pass on that one
    cases: float = math.inf  # to check
    forces_check: bool = False
    subject: str = "the {kernels} kernels"
    substitute: str | None = None  # what the last rung is, if it keeps the choices that stock would not
    only_rung: bool = False  # whether every failure raises
    on_drop: Callable[[Any], None] = lambda kernels: None
    left_stock: str | None = None
    _passed: dict[Hashable, set[Hashable]] = field(default_factory=dict)

    @property
    def checked(self) -> bool:
        return any(self._passed.values())

    def run(self, candidate: Candidate) -> Any:
        """The call's result, on the highest rung that agrees with stock."""
        if not self._is_due(candidate):
            output = self._run(candidate)
            if not self._is_due(candidate):  # asked again, since that call may have compiled a new graph
                return output
        output = self._check(candidate)
        return self._run(candidate) if output is None else output

    def verify(self, candidate: Candidate) -> None:
        """Checks, if that is due, and leaves running the call to the caller."""
        if self._is_due(candidate):
            self._check(candidate)

    def drop_graph(self, cause: str, why: str, error: type[Error] = UnsupportedError) -> None:
        if self.options.graph != "auto":
            raise error(f"graph={self.options.graph!r} failed for {self.label}: {why}. Use graph='auto' or 'none'")
        self.log.fall_back(cause, f"{self.label}: running uncompiled, because {why}")
        self.graph = None

    def leave_stock(self, cause: str, why: str, error: type[Error] | None = None) -> None:
        """With `error`, that is raised if the user has named a choice which stock would not honour."""
        if error is not None and self.substitute is None:
            self.options.refuse_stock(f"{self.label}: {why}", error)
        self.log.fall_back(cause, f"{self.label}: running {self.substitute or 'stock'}, because {why}")
        self.left_stock, self.graph = why, None

    def _is_due(self, candidate: Candidate) -> bool:
        if self.left_stock or not self.setup.has_values or not (self.options.verify or self.forces_check):
            return False
        passed = self._passed.get(candidate.case)
        if passed is None:
            return len(self._passed) < self.cases
        return len(passed) < self.modules and candidate.module not in passed

    def _run(self, candidate: Candidate) -> Any:
        if self.left_stock:
            return candidate.stock()
        if (graph := self.graph) is None:
            return candidate.run(self.kernels, None)
        compiles = graph.compiles
        try:
            output = candidate.run(self.kernels, graph)
        except GraphError as error:
            output = candidate.run(self.kernels, None)  # if the input is at fault, this raises, and the graph stays
            self.drop_graph("compiler", f"compiling failed: {one_line(error)}")
        if graph.compiles != compiles and candidate.agree is None:  # ranks may recompile at different times
            self._passed.pop(candidate.case, None)
        if graph.at_limit:
            self.log.fall_back(
                "limit", f"{self.label}: torch's recompile limit was hit, so new variants run uncompiled"
            )
        return output

    def _check(self, candidate: Candidate) -> Any:
        """Steps down until the call agrees. Returns its result, or None if that has yet to be computed."""
        self.log.checks += 1
        output = None
        if candidate.references:
            reference, problem = self._reference(candidate.references)
            is_non_finite = reference is not None and not is_finite(reference.output)
            lacks_reference, is_non_finite = self._on_any_rank(candidate, reference is None, is_non_finite)
            if lacks_reference or is_non_finite:
                return self._run_unchecked(candidate, problem or _ELSEWHERE if lacks_reference else None)
            output = self._descend(candidate, reference)
        if candidate.graph_reference is not None and not self.left_stock:
            output, is_conclusive = self._check_graph(candidate, candidate.graph_reference)
            if not is_conclusive:
                return output
        self._passed.setdefault(candidate.case, set()).add(candidate.module)
        return None if self.left_stock else output

    def _reference(self, references: Sequence[Callable[[], Reference]]) -> tuple[Any, str | None]:
        reference, problem = attempt(references[0])
        if problem is not None and len(references) > 1 and (reference := attempt(references[1])[0]):
            self.log.note(f"{self.label}: checked against kernels='torch', as stock cannot run here: {problem}")
        return reference, problem

    def _run_unchecked(self, candidate: Candidate, lacks_reference: str | None) -> Any:
        if self.only_rung:
            raise VerificationError(
                f"{self.label} cannot be checked: {lacks_reference or f'stock itself gives {NON_FINITE}'}"
            )
        output = candidate.stock() if candidate.agree is None else None  # if the input is at fault, this raises
        if lacks_reference:
            self.leave_stock("check", f"the first-call check has no reference: {lacks_reference}")
        else:
            self.log.fall_back("non-finite", f"{self.label}: stock itself gives {NON_FINITE}")
        return output

    @staticmethod
    def _on_any_rank(candidate: Candidate, *flags: bool) -> list[bool]:
        return list(flags) if candidate.agree is None else [bool(x) for x in candidate.agree(list(flags))]

    def _try(self, candidate: Candidate, reference: Reference, run: Callable[[], Any]) -> tuple[Any, str | None]:
        """The result of `run`, and what is wrong with it here or on another rank."""
        output, problem = attempt(run)
        problem = problem or reference.mismatch(output)
        (failed,) = self._on_any_rank(candidate, problem is not None)
        return output, (problem or _ELSEWHERE) if failed else None

    def _descend(self, candidate: Candidate, reference: Reference) -> Any:
        def trial(kernels: Any, graph: Any = None) -> tuple[Any, str | None]:
            output, problem = self._try(
                candidate, reference, lambda: (candidate.rehearse or candidate.run)(kernels, graph)
            )
            return None if candidate.rehearse else output, problem

        graph = None if candidate.graph_reference else self.graph
        output, problem = trial(self.kernels, graph)
        if problem is not None and self.only_rung:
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
        return self._descend(candidate, reference)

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
        if self.options.kernels != "auto" or self.options.names_a_runner:
            raise VerificationError(f"{self.label}: {why}. Leave kernels and graph on 'auto' to run without {names}")
        self.log.fall_back("check", f"{self.label}: running without {names}, because {why}")
        self.kernels = self.kernels.without(wrong)
        self.graph = self.graph if self.graph and self.graph.takes_kernels else None
        self.on_drop(self.kernels)

    def _check_graph(self, candidate: Candidate, uncompiled: Callable[[], Reference]) -> tuple[Any, bool]:
        """The result, and whether the input could show anything. Ranks run the call equally often, come what may."""
        if self._on_any_rank(candidate, self.graph is None)[0]:
            if self.graph is not None:
                self.drop_graph("compiler", f"compiling failed {_ELSEWHERE}")
            return None, True
        reference = uncompiled()
        if self.graph is None or self._on_any_rank(candidate, not is_finite(reference.output))[0]:
            return reference.output, False
        if candidate.agree is not None:
            reference.measure_noise()

        def compiled() -> Any:
            try:
                return candidate.run(self.kernels, self.graph)
            except GraphError:
                if candidate.agree is not None:  # the others are waiting in the graph's collectives
                    candidate.run(self.kernels, None)
                raise

        output, problem = self._try(candidate, reference, compiled)
        if problem is not None:
            self.drop_graph("check", f"the graph failed the first-call check: {problem}", VerificationError)
        return None if problem else output, True
