"""What one call of `accelerate` has learnt so far: the route for each set-up, and every fallback."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cache.requests import StepCache
from ..compiler.dumps import Dump
from ..compiler.graph import Graph
from ..compiler.runners import GraphError, Runner
from ..devices.ascend import load_torch_npu
from ..errors import Error, FallbackWarning, OptionError, UnsupportedError, one_line
from ..families.base import Arguments, FusedBlock
from ..modulation.tables import ModulationTables
from ..ops.ascend import AscendKernels
from ..ops.reference import Kernels
from ..ops.selection import select_kernels
from ..options import KernelChoice, Options
from ..options.cache import Cache, CacheChoice
from ..parallel.branches import Branches
from ..parallel.mesh import Mesh, largest, mesh_for, naming_lost_ranks
from .step import Forward, call_block, run_fused

CHECKED_BLOCKS = 2  # a shared graph that had frozen the first block's weights would pass on that block
GRADIENTS = "was called with gradients enabled (use torch.no_grad() for the fused path)"


def refuse_unavailable(options: Options) -> None:
    """What was asked for by name, and cannot work on any device of this host."""
    if options.kernels == "ascend":
        load_torch_npu()
    runner = Runner(options.graph, options.graph_config)
    if options.graph in ("ge", "aclgraph") and (why := runner.obstacle(torch.device("cpu"))):
        raise UnsupportedError(f"graph={options.graph!r} cannot run: {why}")
    if options.debug is not None:
        try:
            os.makedirs(options.debug, exist_ok=True)
        except OSError as error:
            raise OptionError(f"cannot make the debug folder {options.debug}: {error.strerror}") from error


class Setup(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of the matrix products
    autocast: bool
    has_values: bool  # False for meta and fake tensors

    @classmethod
    def of(cls, x: Tensor) -> "Setup":
        kind = x.device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        has_values = kind != "meta" and not isinstance(x, torch._subclasses.FakeTensor)
        return cls(x.device, torch.get_autocast_dtype(kind) if autocast else x.dtype, autocast, has_values)


@dataclass
class Route:
    """How one kind of block (or a whole model) runs in one set-up. It only ever steps down."""

    label: str
    setup: Setup
    kernels: Kernels
    fast_gelu: bool
    graph: Graph | None
    left_stock: str | None = None
    # The modules that have passed the check: for one sample and for batches, which take different kernels.
    passed: dict[bool, set[int]] = field(default_factory=lambda: {False: set(), True: set()})

    @property
    def runner(self) -> str | None:
        return None if self.graph is None else self.graph.runner.name

    @property
    def checked(self) -> bool:
        return any(self.passed.values())

    def call(
        self, block: FusedBlock, arguments: Arguments, forward: Forward, graph: Graph | None, exchange: Any = None
    ) -> Any:
        return call_block(block, arguments, self.kernels, self.fast_gelu, forward, graph or run_fused, exchange)


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.fallbacks: list[str] = []
        self.notes: list[str] = []
        self.graphs: list[Graph] = []
        # For code that goes through the backend: its graphs by frame, its compiles by class, and what ran stock.
        self.fused_graphs: dict[Any, list[Any]] = {}
        self.traced: dict[type, Any] = {}
        self.left_stock: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        # For VAEs and text encoders: how each kind of module runs in each set-up.
        self.component_routes: dict[Hashable, Any] = {}
        self.routes: dict[Hashable, Route] = {}
        self._kernels: dict[Setup, Kernels] = {}
        self._warned: set[str] = set()
        self._said_by_cache: set[str] = set()
        self.modulation = ModulationTables(self.note) if options.offload_modulation else None
        self.use_cache(options.cache)
        # On several ranks: for each route and each set of sizes, the modules that have passed the check.
        self.split_checks: dict[int, dict[Hashable, set[int]]] = {}

    @property
    def mesh(self) -> Mesh | None:
        parallel = self.options.parallel
        return None if parallel is None or parallel.ranks == 1 else mesh_for(parallel)

    @functools.cached_property
    def branches(self) -> Branches:
        return Branches(self.mesh, self.note)  # type: ignore[arg-type]

    def _agree(self, error: float) -> float:
        with naming_lost_ranks():
            return error if self.mesh is None else largest([error])[0]

    def use_cache(self, choice: CacheChoice | Cache | None) -> None:
        """Nothing that was compiled or checked depends on it. What an earlier cache has reported goes with it."""
        self.options = replace(self.options, cache=choice)
        settings = self.options.cache_settings
        for messages in (self.fallbacks, self.notes):
            messages[:] = [message for message in messages if message not in self._said_by_cache]

        def fall_back(cause: str, message: str) -> None:
            self._said_by_cache.add(message)
            self.fall_back(cause, message)

        def note(message: str) -> None:
            self._said_by_cache.add(message)
            self.note(message)

        self.cache = None if settings is None else StepCache(settings, fall_back, note, self._agree)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        """A copied model keeps the options, and compiles and checks for itself."""
        return Session(self.options)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def fall_back(self, cause: str, message: str) -> None:
        """Reports every message, and warns once for each cause.

        Call it before taking the slower path: where the warning is an error, every call then fails alike.
        """
        if message not in self.fallbacks:
            self.fallbacks.append(message)
        if cause not in self._warned:
            warnings.warn(f"sd_npu: {message}", FallbackWarning, stacklevel=2)
            self._warned.add(cause)

    def refuse_or_warn_uncompiled(self, label: str, cause: str, why: str, error: type[Error]) -> None:
        if self.options.graph != "auto":
            raise error(f"graph={self.options.graph!r} failed for {label}: {why}. Use graph='auto' or 'none'")
        self.fall_back(cause, f"{label}: running uncompiled, because {why}")

    def refuse_stock_if_named(self, label: str, why: str, error: type[Error]) -> None:
        if self.options.kernels != "auto" or self.options.names_a_runner or self.options.gelu == "fast":
            raise error(f"{label}: {why}. Leave kernels, graph and gelu on 'auto' to run it stock")

    def drop_graph(self, route: Route, cause: str, why: str, error: type[Error] = UnsupportedError) -> None:
        self.refuse_or_warn_uncompiled(route.label, cause, why, error)
        route.graph = None

    def leave_stock(self, route: Route, why: str) -> None:
        self.fall_back("check", f"{route.label}: running stock, because {why}")
        route.left_stock, route.graph = why, None

    def needs_check(self, route: Route, module: object, batched: bool) -> bool:
        passed = route.passed[batched]
        unchecked = len(passed) < CHECKED_BLOCKS and id(module) not in passed
        return unchecked and self.options.verify and route.setup.has_values and not route.left_stock

    def run(self, route: Route, batched: bool, call: Callable[[Graph | None], Any]) -> Any:
        """`call(graph)` on a route that needs no check. If that compiles a new graph, it needs one again."""
        compiles = route.graph and route.graph.compiles
        try:
            output = call(route.graph)
        except GraphError as error:
            output = call(None)  # if the input is at fault, this raises, and the route stays as it is
            self.drop_graph(route, "compiler", f"compiling failed: {one_line(error)}")
        if route.graph is not None and route.graph.compiles != compiles:
            route.passed[batched].clear()
        if route.graph is not None and route.graph.at_limit:
            self.fall_back("limit", f"{route.label}: torch's recompile limit was hit, so new variants run uncompiled")
        return output

    @property
    def kernel_choice(self) -> KernelChoice:
        """Ascend's graphs run on nothing but its kernels."""
        return "ascend" if self.options.kernels == "auto" and self.options.asks_for_ascend else self.options.kernels

    def find_kernels(self, setup: Setup) -> Kernels:
        if setup not in self._kernels:
            self._kernels[setup] = select_kernels(self.kernel_choice, setup.device, setup.dtype)
        return self._kernels[setup]

    def kernels_for(self, result: Tensor, setup: Setup) -> Kernels:
        """For one operator of a graph, which may be in another dtype, or build a table on the host."""
        return self.find_kernels(setup._replace(dtype=result.dtype)) if result.device == setup.device else Kernels()

    def announce(self, kernels: Kernels) -> None:
        if kernels.fallback is not None:
            self.fall_back("compiler", kernels.fallback)

    def precision(self, setup: Setup) -> torch.dtype:
        """For judging results. With int8 activations the least change rounds some value to another step."""
        return torch.bfloat16 if self.options.quantize == "int8" else setup.dtype

    def uses_fast_gelu(self, kernels: Kernels) -> bool:
        return self.options.gelu == "fast" or (self.options.gelu == "auto" and kernels.prefers_fast_gelu)

    def runner(self, setup: Setup) -> Runner | None:
        options = self.options
        if options.graph in ("ge", "aclgraph") and (setup.has_values or setup.device.type == "meta"):
            return Runner(options.graph, options.graph_config)  # lowering needs no values
        if not options.compile or options.graph == "none" or not setup.has_values:
            return None
        if options.graph == "inductor":
            return Runner("inductor")
        if setup.device.type == "npu":
            return Runner("ge")
        return None if isinstance(self.find_kernels(setup), AscendKernels) else Runner("inductor")

    def route(self, label: str, setup: Setup, variant: Hashable, to_compile: Callable[..., Any] | None) -> Route:
        """`variant` is whatever else sets graphs apart; `to_compile` is None where a graph is out of the question."""
        key = (label, setup, variant, to_compile)
        if key not in self.routes:
            kernels = self.find_kernels(setup)
            self.announce(kernels)
            route = Route(label, setup, kernels, self.uses_fast_gelu(kernels), graph=None)
            if to_compile is not None and (runner := self.runner(setup)):
                if why := runner.obstacle(setup.device):
                    self.drop_graph(route, "compiler", why)
                else:
                    route.graph = Graph(to_compile, runner, lambda: Dump(self.options.debug, label))
                    self.graphs.append(route.graph)
            self.routes[key] = route
        return self.routes[key]
