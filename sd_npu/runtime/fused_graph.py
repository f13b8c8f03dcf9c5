"""One graph of plain PyTorch that Dynamo captured: fused by patterns, lowered, checked, and run."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from ..blocks.attention import AttentionSite
from ..blocks.context import ForwardContext
from ..compiler import aten
from ..compiler.backends.base import Runner
from ..compiler.dumps import Dump
from ..compiler.layers import calls_layers
from ..compiler.patterns import Fused, FusedInterpreter
from ..compiler.patterns.nodes import FLOATS
from ..compiler.prologue import Prologue
from ..compiler.shards import Ranks
from ..compiler.specialised import Specialised, number, scalar_inputs
from ..compiler.split import SplitInterpreter, stream_inputs, streams_of
from ..compiler.static import StaticGraphs
from ..devices.setup import Setup
from ..errors import Error, UnsupportedError, one_line
from ..interop.lazy import materialize
from ..interop.modes import with_modes
from ..ops.reference import TORCH, Kernels
from ..verify.compare import GraphReference
from ..verify.fallback import Candidate
from .patch import GRADIENTS
from .session import Session

_clock = itertools.count()
# For each graph's first weight, the graph that last ran with it. A report finds the graphs of unpatched code so.
last_graph_of: Any = WeakIdKeyDictionary()


@dataclass
class PatchedCall:
    """Collects the graphs that run during one call of a patched module."""

    module: int
    forward: ForwardContext | None = None  # if its model's blocks may share what they prepare
    originals: dict[int, Tensor] = field(default_factory=dict)  # of the tensors that the graphs are given, by id
    ranks: Ranks | None = None
    graphs: list["FusedGraph"] = field(default_factory=list)


patched_call: ContextVar[PatchedCall | None] = ContextVar("sd_npu_patched_call", default=None)


@dataclass
class Lowered:
    """A compiled function of a graph's inputs, as a ladder needs it."""

    name: str
    run: Callable[..., Any]
    compiles = 1
    takes_kernels = False
    limit = None


def _setup_of(graph: GraphModule, inputs: list[Any]) -> Setup:
    """The set-up of the graph's narrowest floats, on a card if it has any there."""
    values = [x for node in graph.graph.nodes if isinstance(x := node.meta.get("example_value"), Tensor)]
    floats = [x for x in values if x.dtype in FLOATS[:3]] or [torch.empty(0)]
    like = min(floats, key=lambda x: (x.device.type == "cpu", x.itemsize))
    has_values = all(Setup.of(x).has_values for x in inputs if isinstance(x, Tensor)) and like.device.type != "meta"
    return Setup(like.device, like.dtype, autocast=False, has_values=has_values)


class FusedGraph:
    """One graph that Dynamo captured, which is fused, lowered, checked and run.

    It is built while Dynamo is compiling, where an error would come out wrapped. So problems wait for the first call.
    """

    def __init__(
        self,
        session: Session,
        label: str,
        stock: GraphModule,
        inputs: list[Any],
        frame: Any,
        dump: Dump,
        fast_gelu: bool,
    ) -> None:
        self.session = session
        self.ladder = session.new_ladder(label, _setup_of(stock, inputs), TORCH, fast_gelu=fast_gelu)
        self.with_fast_gelu: FusedGraph | None = None  # runs in its place for the modules that pass the check so
        self.last_run = -1
        self._stock = stock
        self._fusions: Counter[str] = Counter()
        self._written: list[int] = []
        self._weight = next((index for index, x in enumerate(inputs) if isinstance(x, nn.Parameter)), None)
        self._activations = [
            i for i, x in enumerate(inputs) if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)
        ]
        self._scalars: list[int] = []
        self._prologue: Prologue | None = None
        self._parts = 1  # the ranks that its tokens are split among
        self._waiting: list[Callable[[], Any]] = []
        self._dump = dump
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
            self._waiting.append(lambda: self.ladder.leave_stock(GRADIENTS, f"it {GRADIENTS}"))
            return
        try:
            self._fuse()
        except RestartAnalysis:
            raise
        except Exception as error:
            self._waiting.append(functools.partial(self._fusing_failed, error))
        else:
            self._lower(inputs, frame)

    @property
    def fusions(self) -> Counter[str]:
        return Counter() if self.ladder.left_stock else self._fusions

    @property
    def compiles(self) -> int:
        return max(1, sum(x.ladder.static.compiles for x in self.forms if x.ladder.static))

    @property
    def forms(self) -> list["FusedGraph"]:
        """Itself, and its form with fast_gelu if it has one."""
        return [self] if self.with_fast_gelu is None else [self, self.with_fast_gelu]

    @property
    def could_take_fast_gelu(self) -> bool:
        """Whether it has a GELU, and a check that could admit fast_gelu. Random numbers rule a check out."""
        has_gelu = bool(self._fusions["gelu"] and self.ladder.cases)
        return has_gelu and self.session.tries_fast_gelu(self.ladder.kernels)

    def _interpreter(self, kernels: Kernels) -> FusedInterpreter:
        setup, fast_gelu = self.ladder.setup, self.ladder.fast_gelu
        attention = self.session.attention

        def attend(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float) -> Tensor:
            return attention(kernels, query, key, value, AttentionSite("joint", scale, mask))

        settings = lambda x: (self.session.kernels_for(x, setup, kernels), fast_gelu), attend
        if self._parts > 1:
            return SplitInterpreter(self._fused, self._parts, *settings)
        return FusedInterpreter(self._fused, *settings)

    def _fuse(self) -> None:
        session, ladder = self.session, self.ladder
        ladder.kernels = self._traced_kernels = session.kernels(ladder.setup)
        self._waiting.append(lambda: session.announce(ladder.kernels))
        self._waiting.append(lambda: session.choices.require_pins(ladder.kernels) if ladder.kernels.available else None)
        aten.pin_floats(self._stock)
        self._plain = aten.retrace(self._stock)
        self._written = aten.written_inputs(self._plain)
        self._fused = Fused(self._plain)
        self._dump.graph("fx-before-patterns", self._plain)
        self._dump.graph("fx-after-patterns", self._fused.graph)
        self._dump.log(f"fused: {dict(self._fused.counts)}")
        call = patched_call.get() or PatchedCall(0)
        if call.ranks is not None and self._fused.free_layouts:
            self._parts, self._streams, self._pieces = (
                call.ranks.parts,
                stream_inputs(self._fused),
                streams_of(self._fused),
            )
        self._uncompiled = aten.retrace(self._fused.graph, self._interpreter(ladder.kernels))
        self._scalars = scalar_inputs(self._uncompiled)
        if self._fused.free_layouts:
            self._uncompiled.graph.eliminate_dead_code(aten.has_effect)
            self._uncompiled.recompile()
        if call.forward is not None and self._fused.free_layouts and (shared := self._fused.table_inputs):
            self._prologue = Prologue(self._uncompiled, shared)
            self._uncompiled = self._prologue.rest
        self._fusions = self._fused.counts
        ladder.race = None if any(map(aten.is_random, self._plain.graph.nodes)) else session.race
        if session.options.verify and any(map(aten.is_random, self._plain.graph.nodes)):
            ladder.cases = 0
            session.log.note(f"{ladder.label} draws random numbers, so it cannot be checked against stock")

    def _fusing_failed(self, error: Exception) -> None:
        if isinstance(error, Error):
            raise error
        self.ladder.leave_stock("patterns", f"its graph could not be fused: {one_line(error)}", UnsupportedError)

    def _lower(self, inputs: list[Any], frame: Any) -> None:
        ladder, runner = self.ladder, self.session.runner(self.ladder.setup)
        if runner is None or calls_layers(self._plain):
            return
        if runner.is_static and self._parts > 1:
            self.session.log.note(f"On several ranks, {ladder.label} runs on fused operators, and as no graph")
            return
        if runner.is_static:
            self._lower_for_each_shape(runner, inputs, frame)
            return
        try:
            if (why := runner.obstacle(ladder.setup.device)) is None:
                self._waiting.append(lambda: self.session.can_compile(ladder, runner))
                inputs = inputs if self._prologue is None else aten.examples(self._uncompiled)
                ladder.graph = Lowered(runner.name, runner.lower(aten.copy_of(self._uncompiled), inputs, self._dump))
                return
        except RestartAnalysis:
            raise
        except Exception as error:
            why = f"compiling failed: {one_line(getattr(error, 'inner_exception', error))}"
        self._dump.log(why)
        self._waiting.append(lambda: self.ladder.drop_graph("compiler", why))

    def _lower_for_each_shape(self, runner: Runner, inputs: list[Any], frame: Any) -> None:
        ladder, tensors = self.ladder, [x for x in inputs if isinstance(x, Tensor)]
        if len(cards := {str(x.device) for x in tensors if x.device.type == "npu"}) > 1:
            self._waiting.append(lambda: ladder.drop_graph("compiler", f"it spans {' and '.join(sorted(cards))}"))
            return
        self._activations = [index for index in self._activations if index not in self._scalars]
        admitted, known = self.session.specialised.setdefault(frame, (set(), {}))
        weights = [x.shape for x in tensors if isinstance(x, nn.Parameter)]
        identity = ladder.label, ladder.setup.dtype, ladder.kernels.name, ladder.fast_gelu, *weights
        build = functools.partial(Specialised, self._uncompiled, runner, self._dump, known)
        ladder.graph = ladder.static = StaticGraphs(runner, ladder.setup.device, build, identity, admitted, False)

    def _prepared(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs of `_uncompiled`, and of what was lowered from it."""
        if (prologue := self._prologue) is None:
            return inputs
        call = patched_call.get() or PatchedCall(0)
        sources = tuple([call.originals.get(id(inputs[index]), inputs[index]) for index in prologue.shared])
        key = self, *(inputs[index].shape for index in self._activations), *(number(inputs[x]) for x in self._scalars)
        return prologue.inputs_of_rest(
            inputs, (call.forward or ForwardContext()).once(key, sources, lambda: prologue.run(inputs))
        )

    def _run(self, kernels: Kernels, graph: Lowered | Specialised | None, *inputs: Any) -> Any:
        if graph is None and kernels is not self._traced_kernels:
            return self._interpreter(kernels).run(*inputs)
        return (self._uncompiled if graph is None else graph.run)(*self._prepared(inputs))

    def _on_ranks(self, candidate: Candidate, inputs: Sequence[Any], ranks: Ranks) -> Candidate:
        """Adapts the candidate to several ranks, where some inputs are stand-ins.

        It is held against stock on all tokens.
        """

        def run(kernels: Kernels, graph: Any) -> list[Any]:
            own = [x if index in self._streams else ranks.whole(x) for index, x in enumerate(inputs)]
            outputs = enumerate(self._run(kernels, graph, *own))
            return [ranks.as_whole(x, own[self._pieces[i]].shape[1]) if i in self._pieces else x for i, x in outputs]

        def whole() -> Candidate:
            return self._candidate(list(map(ranks.whole, inputs)), candidate.module)

        if self._parts == 1:
            ranks.cannot_split("writes to a tensor")
            return whole()
        return replace(
            candidate,
            run=run,
            stock=lambda: whole().stock(),
            references=[lambda: whole().references[0](), lambda: whole().references[1]()],
            rehearse=lambda *path: materialize(run(*path)),
            agree=ranks.agree,
        )

    def _harmless(self, function: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
        """Runs `function` on copies of the inputs that it writes to, which count as further outputs."""
        copies = [x.clone() if index in self._written else x for index, x in enumerate(inputs)]
        return [*function(*copies), *(copies[index] for index in self._written)]

    def _reference(self, inputs: Sequence[Any], *patterns: Sequence[str]) -> GraphReference:
        """The check's reference: the graph with those patterns, or with all, on plain torch kernels.

        With an empty list of them, it is stock itself.
        """
        function, is_lossy = self._stock, self.session.options.gelu == "fast"
        ladder = self.ladder
        if patterns != ([],):
            function = FusedInterpreter(Fused(self._plain, *patterns), lambda _: (TORCH, is_lossy)).run  # type: ignore[assignment]
        precision = self.session.precision(ladder.setup)
        if any("conv" in str(node.target) for node in self._plain.graph.nodes):
            precision = max(precision, self.session.precision(ladder.setup, True), key=lambda x: torch.finfo(x).eps)
        return GraphReference(functools.partial(self._harmless, function), inputs, precision)

    def _candidate(self, inputs: Sequence[Any], module: Hashable) -> Candidate:
        is_lossy = self.session.options.gelu == "fast"
        return Candidate(
            run=lambda kernels, graph: self._run(kernels, graph, *inputs),
            stock=lambda: self._stock(*inputs),
            references=[lambda: self._reference(inputs, ["gelu"] * is_lossy), lambda: self._reference(inputs)],
            module=module,
            rehearse=(lambda *path: self._harmless(functools.partial(self._run, *path), inputs))
            if self._written
            else None,
            shapes=tuple(inputs[index].shape for index in self._activations),
            scalars=tuple(number(inputs[index]) for index in self._scalars),
            compile=lambda graph: graph.compile(self._prepared(inputs)),
        )

    def _settle(self) -> None:
        while self._waiting:
            self._waiting[0]()  # if it raises, it does so on every call
            self._waiting.pop(0)

    def _candidate_in(self, call: PatchedCall | None, inputs: Sequence[Any], module: Hashable) -> Candidate:
        candidate = self._candidate(inputs, module)
        return candidate if call is None or call.ranks is None else self._on_ranks(candidate, inputs, call.ranks)

    def _admits_fast_gelu(self, call: PatchedCall | None, inputs: Sequence[Any], module: Hashable) -> bool:
        self._settle()
        if self.ladder.left_stock or module in self.ladder.without_fast_gelu:
            return False
        return with_modes(lambda: self.ladder.admits_fast_gelu(self._candidate_in(call, inputs, module)))

    def __call__(self, *inputs: Any) -> Any:
        call, weight = patched_call.get(), None if self._weight is None else inputs[self._weight]
        module = call.module if call is not None else 0 if weight is None else id(weight)
        if (fast := self.with_fast_gelu) is not None and fast._admits_fast_gelu(call, inputs, module):
            return fast(*inputs)
        self._settle()
        self.last_run, ladder = next(_clock), self.ladder
        if call is not None:
            call.graphs.append(self)
        elif weight is not None:
            last_graph_of[weight] = self
        candidate = self._candidate_in(call, inputs, module)
        checks, output = self.session.log.checks, with_modes(lambda: ladder.run(candidate))
        if self.session.log.checks != checks:
            self._dump.log(ladder.left_stock or f"{'passed' if ladder.checked else 'awaits'} the first-call check")
        return output
