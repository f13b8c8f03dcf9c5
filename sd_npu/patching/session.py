"""What one call of `accelerate` has learnt so far: the route for each set-up, and every fallback."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.graph import Graph, GraphError, inductor_obstacle
from ..errors import Error, FallbackWarning, UnsupportedError, one_line
from ..families.base import Arguments, FusedBlock
from ..ops.ascend import AscendKernels
from ..ops.reference import Kernels
from ..ops.selection import select_kernels
from ..options import Options
from .step import Forward, call_block, run_fused

CHECKED_BLOCKS = 2  # a shared graph that had frozen the first block's weights would pass on that block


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

    def call(self, block: FusedBlock, arguments: Arguments, forward: Forward, graph: Graph | None) -> Any:
        return call_block(block, arguments, self.kernels, self.fast_gelu, forward, graph or run_fused)


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.fallbacks: list[str] = []
        self.notes: list[str] = []
        self.graphs: list[Graph] = []
        self._routes: dict[Hashable, Route] = {}
        self._kernels: dict[Setup, Kernels] = {}
        self._warned: set[str] = set()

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

    def drop_graph(self, route: Route, cause: str, why: str, error: type[Error] = UnsupportedError) -> None:
        if self.options.graph != "auto":
            raise error(f"graph={self.options.graph!r} failed for {route.label}: {why}. Use graph='auto' or 'none'")
        self.fall_back(cause, f"{route.label}: running uncompiled, because {why}")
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

    def kernels(self, setup: Setup) -> Kernels:
        if setup not in self._kernels:
            kernels = select_kernels(self.options.kernels, setup.device, setup.dtype)
            if kernels.fallback is not None:
                self.fall_back("compiler", kernels.fallback)
            self._kernels[setup] = kernels
        return self._kernels[setup]

    def wants_graph(self, setup: Setup) -> bool:
        if not self.options.compile or self.options.graph == "none" or not setup.has_values:
            return False
        on_ascend = setup.device.type == "npu" or isinstance(self.kernels(setup), AscendKernels)
        return self.options.graph == "inductor" or not on_ascend

    def route(self, label: str, setup: Setup, variant: Hashable, to_compile: Callable[..., Any] | None) -> Route:
        """`variant` is whatever else sets graphs apart; `to_compile` is None where a graph is out of the question."""
        key = (label, setup, variant, to_compile)
        if key not in self._routes:
            kernels = self.kernels(setup)
            fast_gelu = self.options.gelu == "fast" or (self.options.gelu == "auto" and kernels.prefers_fast_gelu)
            route = Route(label, setup, kernels, fast_gelu, graph=None)
            if to_compile is not None and self.wants_graph(setup):
                if why := inductor_obstacle(setup.device):
                    self.drop_graph(route, "compiler", why)
                else:
                    route.graph = Graph(to_compile)
                    self.graphs.append(route.graph)
            self._routes[key] = route
        return self._routes[key]
