"""The first-call check, and the levels through which a kind of module falls back when it fails.

The levels are: the graph, the kernels uncompiled, the kernels without the wrong ones, and stock. Nothing else in the
package decides what runs after a mismatch.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..compiler.static import StaticGraphs, is_warming
from ..devices.config import DeviceConfig
from ..devices.runtime import require_alive
from ..errors import Error, GraphError, UnsupportedError, VerificationError, one_line
from ..options import Options
from .checked_call import CallKey, CheckedCall, attempt
from .compare import Reference, is_finite
from .coverage import Coverage
from .dry_run import dry_running
from .log import Log

NON_FINITE = "non-finite values (if this is float16 overflow, use bfloat16 or float32)"
UNCHECKED = "is unchecked: stock itself gives no usable result"
_ELSEWHERE = "on another rank"
_GELU_MARGIN = 0.8  # the fraction of the allowed error that fast_gelu may use. The rest is for a graph's own rounding
_MOST_REMEMBERED = 4096


class CheckPolicy(NamedTuple):
    """How much of a kind of module is checked, and what a failure means."""

    modules: float = 2  # to check: a shared graph that had frozen the first one's weights would pass on that one
    cases: float = math.inf  # to check
    is_forced: bool = False  # whatever `verify` says
    subject: str = "the {kernels} kernels"
    substitute: str | None = None  # what the last level is, if it keeps the choices that stock would not
    never_falls_back: bool = False  # so that every failure raises


class Verified(NamedTuple):
    """What a call that is due no check runs on."""

    kernels: Any
    graph: Any
    compiles: int  # of that graph, so far


class FallbackChain:
    """How one kind of module runs on one device and dtype. It only ever falls back, and only its methods change it."""

    def __init__(
        self,
        label: str,
        config: DeviceConfig,
        kernels: Any,
        graph: Any,
        options: Options,
        log: Log,
        policy: CheckPolicy,
        fast_gelu: bool,
        on_drop: Callable[[Any], None],
    ) -> None:
        """Starts on the highest level. `on_drop` is given the remaining kernels whenever some prove wrong."""
        self.label, self.config, self.policy, self.fast_gelu = label, config, policy, fast_gelu
        self.kernels, self.graph, self.log = kernels, graph, log
        self.static = graph if isinstance(graph, StaticGraphs) else None  # it stays when `graph` is dropped
        self.left_stock: str | None = None
        self.last_backend = "none"
        self._options, self._on_drop = options, on_drop
        self._device = config.device if config.has_values else None
        self._coverage = Coverage()
        self._verified: dict[CallKey, Verified] = {}
        self._ran_unchecked = False  # the last call
        self._admits_fast_gelu: dict[Hashable, bool] = {}  # by module

    @property
    def checked(self) -> bool:
        return self._coverage.has_proof

    @property
    def ran_stock(self) -> str | None:
        """Why the last call ran stock: for good, or just that once."""
        return self.left_stock or (UNCHECKED if self._ran_unchecked else None)

    def graph_for(self, key: CallKey) -> Any:
        is_static = self.graph is not None and self.static is not None
        return self.graph.graph_for(key.shapes, key.scalars) if is_static else self.graph

    def is_new_shape(self, key: CallKey) -> bool:
        """Whether it has yet to be decided if this call gets a static graph."""
        return self.static is not None and self.static.is_undecided(key.shapes, key.scalars)

    def verified(self, key: CallKey) -> Verified | None:
        """What to run this call on directly, if `run` would do no more than that. Ask `stands` after a graph's call."""
        if (known := self._verified.get(key)) is None or is_warming.get():
            return None
        if self.static is not None and (self.is_new_shape(key) or self.graph_for(key) is not known.graph):
            return None
        self._ran_unchecked, self.last_backend = False, "none" if known.graph is None else known.graph.name
        return known

    def stands(self, key: CallKey, known: Verified) -> bool:
        """Whether the result of a direct call may be used. It may not if the call has compiled a graph to check."""
        if known.graph.compiles == known.compiles:
            if known.graph.limit:
                self.record(key)
            return True
        self.check_again(key)
        return not self._is_due(key)

    def run(self, call: CheckedCall) -> Any:
        """The call's result, on the highest level that agrees with stock."""
        self._ran_unchecked, key = False, call.key
        if not self._is_due(key):
            output = self._run(call)
            if not self._is_due(key):  # asked again, since that call may have compiled a new graph
                graph = self.record(key)
                if not self.left_stock and call.all_reduce_max is None:
                    self._verified = self._verified if len(self._verified) < _MOST_REMEMBERED else {}
                    self._verified[key] = Verified(self.kernels, graph, 0 if graph is None else graph.compiles)
                return output
        with dry_running() as dry_run:
            output = self._check(call)
        output = self._run(call) if output is None or dry_run.differs else output
        self.record(key)
        return output

    def record(self, key: CallKey) -> Any:
        """Notes for the report which graph serves this call, and returns it."""
        self.last_backend = graph.name if (graph := self.graph_for(key)) else "none"
        if graph is not None and (limit := graph.limit):
            self.log.fall_back("limit", f"{self.label}: {limit}, so new variants run uncompiled")
        for note in getattr(graph, "notes", ()):
            self.log.note(f"{self.label}: {note}")
        return graph

    def verify(self, call: CheckedCall) -> None:
        """Checks, if that is due, and leaves running the call to the caller."""
        if self._is_due(call.key):
            with dry_running():
                self._check(call)

    def admits_fast_gelu(self, key: CallKey, describe: Callable[[], CheckedCall]) -> bool:
        """Whether this module, with fast_gelu, still agrees with the model's own formula. If not, it never does again.

        The formula's error depends on the weights, so every module is tried. That comes before anything is compiled,
        and before each check, which would blame a kernel for it.
        """
        if not self.config.has_values or key in self._verified:
            return True
        known = self._admits_fast_gelu.get(key.module)
        if known is False or (known and not (self.is_new_shape(key) or self._is_due(key))):
            return known
        call = describe()
        with dry_running():
            reference, _ = self._reference(call.references)
            (fails,) = call.on_any_rank(reference is None)
            if not fails:
                run = partial(call.dry_run or call.run, self.kernels, None)
                fails = self._try(call, reference, run, _GELU_MARGIN)[1] is not None
        self._admits_fast_gelu[key.module] = not fails
        if fails:
            self._verified = {other: x for other, x in self._verified.items() if other.module != key.module}
            self.log.note(f"{self.label}: the model's own GELU is kept wherever fast_gelu would fail the check")
        return not fails

    def check_again(self, key: CallKey) -> None:
        """Forgets the passes of this call's case, which spoke for another graph."""
        self._coverage.forget(key.case)
        self._verified.clear()

    def change_kernels(self, kernels: Any) -> None:
        """Switches to other kernels, which are checked like any new ones."""
        if kernels is not self.kernels:
            self._coverage = Coverage()
            self._use(kernels)

    def _use(self, kernels: Any) -> None:
        self.kernels, self._verified = kernels, {}
        self.graph = self.graph if self.graph and self.graph.takes_kernels else None

    def run_uncompiled(self) -> None:
        """Gives the graph up, for a reason that is no fault."""
        self.graph, self._verified = None, {}

    def drop_graph(self, cause: str, why: str, error: type[Error] = UnsupportedError) -> None:
        if self._options.graph != "auto":
            raise error(f"graph={self._options.graph!r} failed for {self.label}: {why}. Use graph='auto' or 'none'")
        self.log.fall_back(cause, f"{self.label}: running uncompiled, because {why}")
        self.run_uncompiled()

    def leave_stock(self, cause: str, why: str, error: type[Error] | None = None) -> None:
        """Falls back to the last level for good, and logs why.

        With `error`, that is raised instead if the user has named a choice which stock would not honour.
        """
        if error is not None and self.policy.substitute is None:
            self._options.refuse_stock(f"{self.label}: {why}", error)
        self.log.fall_back(cause, f"{self.label}: running {self.policy.substitute or 'stock'}, because {why}")
        self.left_stock = why
        self.run_uncompiled()

    def attempt(self, run: Callable[[], Any]) -> tuple[Any, str | None]:
        return attempt(run, self._device)

    def _require_device(self) -> None:
        """A card that has stopped computing fails every check, which is no reason to fall back."""
        if self._device is not None:
            require_alive(self._device)

    def _is_due(self, key: CallKey) -> bool:
        if self.left_stock or self._device is None or not (self._options.verify or self.policy.is_forced):
            return False
        return self._coverage.lacks(key.case, key.module, key.shapes, self.policy.modules, self.policy.cases)

    def _run(self, call: CheckedCall) -> Any:
        if self.left_stock:
            return call.stock()
        if (graph := self.graph_for(call.key)) is None:
            return call.run(self.kernels, None)
        compiles = graph.compiles
        try:
            output = call.run(self.kernels, graph)
        except GraphError as error:
            self._require_device()
            output = call.run(self.kernels, None)  # if the input is at fault, this raises, and the graph stays
            self.drop_graph("compiler", f"compiling failed: {one_line(error)}")
        if graph.compiles != compiles and call.all_reduce_max is None:  # ranks may recompile at different times
            self.check_again(call.key)
        return output

    def _check(self, call: CheckedCall) -> Any:
        """Falls back until the call agrees. Returns its result, or None if that has yet to be computed."""
        self.log.checks += 1
        output, is_proof = None, True
        if call.references:
            reference, problem = self._reference(call.references)
            is_non_finite = reference is not None and not is_finite(reference.output)
            lacks_reference, is_non_finite = call.on_any_rank(reference is None, is_non_finite)
            if lacks_reference or is_non_finite:
                return self._run_unchecked(call, problem or _ELSEWHERE if lacks_reference else None)
            output = self._descend(call, reference)
            (is_proof,) = call.on_any_rank(reference.can_fail)
        if call.graph_reference is not None and not self.left_stock:
            output, is_conclusive = self._check_graph(call, call.graph_reference)
            if not is_conclusive:
                return output
        self._coverage.add(call.key.case, call.key.module, call.key.shapes, is_proof)
        return None if self.left_stock else output

    def _reference(self, references: Sequence[Callable[[], Reference]]) -> tuple[Any, str | None]:
        reference, problem = self.attempt(references[0])
        if problem is not None and len(references) > 1 and (reference := self.attempt(references[1])[0]):
            self.log.note(f"{self.label}: checked against kernels='torch', as stock cannot run here: {problem}")
        return reference, problem

    def _run_unchecked(self, call: CheckedCall, lacks_reference: str | None) -> Any:
        self._require_device()
        if self.policy.never_falls_back:
            why = lacks_reference or f"stock itself gives {NON_FINITE}"
            raise VerificationError(f"{self.label} cannot be checked: {why}")
        self._ran_unchecked = call.all_reduce_max is None
        output = call.stock() if self._ran_unchecked else None  # if the input is at fault, this raises
        if lacks_reference:
            self.leave_stock("check", f"the first-call check has no reference: {lacks_reference}", VerificationError)
        else:
            self.log.fall_back("non-finite", f"{self.label}: stock itself gives {NON_FINITE}")
        return output

    def _try(
        self, call: CheckedCall, reference: Reference, run: Callable[[], Any], margin: float = 1
    ) -> tuple[Any, str | None]:
        """The result of `run`, and what is wrong with it here or on another rank."""
        output, problem = self.attempt(run)
        if problem is None and (problem := reference.mismatch(output, margin)):
            self._require_device()
        (failed,) = call.on_any_rank(problem is not None)
        return output, (problem or _ELSEWHERE) if failed else None

    def _descend(self, call: CheckedCall, reference: Reference) -> Any:
        def trial(kernels: Any, graph: Any = None) -> tuple[Any, str | None]:
            output, problem = self._try(call, reference, partial(call.dry_run or call.run, kernels, graph))
            return None if call.dry_run else output, problem

        graph = None if call.graph_reference else self.graph_for(call.key)
        output, problem = trial(self.kernels, graph)
        if problem is not None and self.policy.never_falls_back:
            raise VerificationError(f"{self.label} failed the first-call check: {problem}")
        if problem is not None and graph is not None:
            graph_problem, (output, problem) = problem, trial(self.kernels)
            if problem is None:
                self.drop_graph("check", f"the graph failed the first-call check: {graph_problem}", VerificationError)
        if problem is None:
            return output
        why = f"{self.policy.subject.format(kernels=self.kernels.name)} failed the first-call check: {problem}"
        if not (wrong := self._wrong_kernels(lambda kernels: trial(kernels)[1] is None)):
            self.leave_stock("check", why, VerificationError)
            return None
        self._drop_kernels(wrong, why)
        return self._descend(call, reference)

    def _wrong_kernels(self, passes: Callable[[Any], bool]) -> list[str]:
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
        if self._options.kernels != "auto" or self._options.names_a_backend:
            raise VerificationError(f"{self.label}: {why}. Leave kernels and graph on 'auto' to run without {names}")
        self.log.fall_back("check", f"{self.label}: running without {names}, because {why}")
        self._use(self.kernels.without(wrong))
        self._on_drop(self.kernels)

    def _check_graph(self, call: CheckedCall, uncompiled: Callable[[], Reference]) -> tuple[Any, bool]:
        """Checks the graph against the uncompiled run.

        Returns the result, and whether the input could show anything. Ranks run the call equally often, come what may.
        """
        graph = self.graph_for(call.key)
        if call.on_any_rank(graph is None)[0]:
            if graph is not None:
                self.drop_graph("compiler", f"compiling failed {_ELSEWHERE}")
            return None, True
        reference = uncompiled()
        if self.graph is None or call.on_any_rank(not is_finite(reference.output))[0]:
            return reference.output, False
        if call.all_reduce_max is not None:
            reference.measure_noise()

        def compiled() -> Any:
            try:
                return call.run(self.kernels, graph)
            except GraphError:
                if call.all_reduce_max is not None:  # the others are waiting in the graph's collectives
                    call.run(self.kernels, None)
                raise

        output, problem = self._try(call, reference, compiled)
        if problem is not None:
            self.drop_graph("check", f"the graph failed the first-call check: {problem}", VerificationError)
        return None if problem else output, True
