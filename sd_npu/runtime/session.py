"""What the patches of one `accelerate` share: the options, the features, the kernels and the ladders."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..autotune.choices import Choices, check_pins
from ..blocks.attention import DENSE, LocalAttention
from ..compiler.backends.base import Runner, torch_obstacle
from ..compiler.dumps import Dump
from ..compiler.graph import Graph
from ..compiler.static import StaticGraphs
from ..devices.ascend import FUSED_GELU, current_chip, load_torch_npu
from ..devices.runtime import rounding_dtype
from ..devices.setup import Setup
from ..errors import OptionError, UnsupportedError
from ..ops.formats import FORMATS
from ..ops.reference import TORCH, Kernels
from ..ops.selection import select_kernels, select_spatial_kernels
from ..ops.spatial import SpatialKernels
from ..options import KernelChoice, Options
from ..verify.fallback import Candidate, Ladder, attempt
from ..verify.log import Log
from .calls import Feature

_NO_CONVERTER = "Blocks run on fused operators, because a kernel that was chosen for them has no GE converter"


def refuse_unavailable(options: Options) -> None:
    """Raises for what was asked for by name, and cannot work on any device of this host."""
    if options.kernels == "ascend":
        load_torch_npu()
    runner = Runner(options.graph, options.graph_config)
    if options.names_ascend_runner and (why := runner.obstacle(torch.device("cpu"))):
        raise UnsupportedError(f"graph={options.graph!r} cannot run: {why}")
    check_pins(options.pin or {})
    if options.debug is not None:
        try:
            os.makedirs(options.debug, exist_ok=True)
        except OSError as error:
            raise OptionError(f"cannot make the debug folder {options.debug}: {error.strerror}") from error


class Session:
    def __init__(self, options: Options, features: Iterable[type[Feature]] = ()) -> None:
        self.options, self.log = options, Log()
        self.set_features([feature(self) for feature in features])
        self.choices = Choices(options, self.log)
        self.ladders: dict[Hashable, Ladder] = {}
        self.graphs: list[Graph | StaticGraphs] = []
        # For code that goes through the backend: its graphs by frame, its compiled functions, and what ran stock.
        self.fused_graphs: dict[Any, list[Any]] = {}
        self.traced: dict[Any, Any] = {}
        self.specialised: dict[Any, tuple[set[Hashable], dict[str, Any]]] = {}  # the shapes and static graphs, by frame
        self.left_stock: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._tables: dict[tuple[type, Setup], Any] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        """A session with the same options, so that a copied model compiles and checks for itself."""
        return Session(self.options, map(type, self.features))

    def set_features(self, features: list[Feature]) -> None:
        """Sets the session's features, given outermost first."""
        self.features, self.features_on = features, [feature for feature in features if feature.is_on]
        self.attention: LocalAttention = next((x.attention for x in self.features_on if x.attention), DENSE)

    def through_features(self, hook: str, call: Any, innermost: Callable[[Any], Any]) -> Any:
        """Passes `call` through the method named `hook` of each feature that is on, and then to `innermost`."""
        for feature in reversed(self.features_on):
            innermost = functools.partial(getattr(feature, hook), inner=innermost)
        return innermost(call)

    def agree(self, values: list[float]) -> list[float]:
        """The largest of each value over all ranks: the way to take one decision."""
        return functools.reduce(lambda agreed, feature: feature.agree(agreed), self.features_on, values)

    @property
    def is_from_accelerate(self) -> bool:
        """Whether `accelerate` made this session.

        Those of `compile`, `Backend` and exports keep to the default kernels, and always want a graph.
        """
        return bool(self.features)

    @property
    def needs_blocks(self) -> str | None:
        """Why some feature rules out one graph for a whole model."""
        return next(filter(None, (feature.needs_blocks for feature in self.features_on)), None)

    @property
    def kernel_choice(self) -> KernelChoice:
        """The `kernels` option, with "auto" as "ascend" if a graph of Ascend's is named, which runs on no others."""
        return "ascend" if self.options.kernels == "auto" and self.options.asks_for_ascend else self.options.kernels

    def kernels(self, setup: Setup) -> Kernels:
        if (Kernels, setup) not in self._tables:
            kernels = select_kernels(self.kernel_choice, setup.device, setup.dtype)
            self._tables[Kernels, setup] = self.choices.apply(kernels, setup) if self.is_from_accelerate else kernels
        return self._tables[Kernels, setup]

    def spatial_kernels(self, setup: Setup) -> SpatialKernels:
        if (SpatialKernels, setup) not in self._tables:
            choice = self.kernel_choice if setup.has_values or setup.device.type != "cpu" else "torch"
            self._tables[SpatialKernels, setup] = select_spatial_kernels(choice, setup.device, setup.dtype)
        return self._tables[SpatialKernels, setup]

    def kernels_for(self, result: Tensor, setup: Setup, main: Kernels) -> Kernels:
        """The kernels for one operator of a graph on `main`, which may be in another dtype or on the host."""
        if result.device != setup.device or result.dtype == setup.dtype:
            return main if result.device == setup.device else TORCH
        return self.kernels(setup._replace(dtype=result.dtype)).without(main.dropped)

    def precision(self, setup: Setup, convolves: bool = False) -> torch.dtype:
        """The dtype by which results are judged. With int8 activations the least change moves some to another step."""
        if not convolves and self.options.quantize and FORMATS[self.options.quantize].rounds_activations:
            return torch.bfloat16
        return rounding_dtype(setup.device, setup.dtype, convolves)

    def tries_fast_gelu(self, kernels: Kernels) -> bool:
        """Whether "auto" offers fast_gelu to each block, which takes it only if it passes the check with it."""
        options = self.options
        is_checked_by_block = options.verify and options.compile != "model" and options.graph != "inductor"
        is_free = options.quantize == "int8" and FUSED_GELU in kernels.vendor_operators  # the model's own is
        return options.gelu == "auto" and kernels.prefers_fast_gelu and is_checked_by_block and not is_free

    def runner(self, setup: Setup) -> Runner | None:
        options = self.options
        if options.names_ascend_runner and (setup.has_values or setup.device.type == "meta"):
            return Runner(options.graph, options.graph_config)  # lowering needs no values
        if not options.compile or options.graph == "none" or not setup.has_values:
            return None
        if options.graph == "inductor":
            return Runner("inductor")
        if why := torch_obstacle():
            self.log.note(f"Nothing is compiled, because {why}")
            return None
        if setup.device.type != "npu" and not (self.is_from_accelerate and self.kernels(setup).chip):
            return None if self.kernels(setup).chip else Runner("inductor")
        if not self.kernels(setup).fits_ascend_graphs:
            self.log.note(_NO_CONVERTER)
            return None
        if part := next(filter(None, (feature.runs_python_in_graphs for feature in self.features_on)), None):
            self.log.note(f"Nothing is compiled, because GE cannot hold {part}")
            return None
        if (chip := self.kernels(setup).chip or current_chip()).has_graphs:
            return Runner("ge", is_on_trial=self.is_from_accelerate)
        self.log.note(f"Nothing is compiled, because TorchAir does not list Ascend {chip.name}: graph='ge' tries it")
        return None

    def can_compile(self, ladder: Ladder, runner: Runner) -> bool:
        """Whether the runner can compile for this ladder.

        If not, the ladder is told why. A runner on trial is asked later, since asking imports it.
        """
        if not runner.is_on_trial and (why := runner.obstacle(ladder.setup.device)):
            ladder.drop_graph("compiler", why)
            return False
        if caveat := runner.caveat():
            self.log.fall_back("compile cache", caveat)
        return True

    def new_ladder(self, label: str, setup: Setup, kernels: Any, **settings: Any) -> Ladder:
        """A ladder whose wrong kernels are dropped for all that come after it."""

        def distrust(fewer: Any) -> None:
            key = type(fewer), setup
            self._tables[key] = self._tables.get(key, fewer).without(fewer.dropped)
            self.traced.clear()  # those graphs hold the kernels that they were traced with

        return Ladder(label, setup, kernels, self.options, self.log, on_drop=distrust, **settings)

    def race(self, ladder: Ladder, candidate: Candidate) -> None:
        """Races the kernels of a block's ladder at a shape that `warm_up` names, and hands out the winners."""
        setup, run = ladder.setup, candidate.run_again
        if not (self.is_from_accelerate and self.choices.races and ladder.kernels.available):
            return
        before = self.kernels(setup)

        def run_with(kernels: Kernels) -> Any:
            return attempt(lambda: run(kernels, None), setup.device)

        choices = self.choices.race(run_with, before, setup, candidate.agree)
        if choices == before.choices:
            return
        self._tables[Kernels, setup] = before.choosing(choices)
        self.traced.clear()
        for each in {ladder, *(x for x in self.ladders.values() if x.setup == setup and x.race is not None)}:
            each.change_kernels(each.kernels.choosing(choices))
            if each.static is not None and not each.kernels.fits_ascend_graphs:
                self.log.note(_NO_CONVERTER)
                each.graph = None

    def announce(self, kernels: Any) -> None:
        if kernels.fallback is not None:
            self.log.fall_back("compiler", kernels.fallback)

    def ladder(
        self,
        label: str,
        setup: Setup,
        variant: Hashable = None,
        *,
        kernels: Any = None,
        to_compile: Callable[..., Any] | None = None,
        owner: Hashable = None,
        **settings: Any,
    ) -> Ladder:
        """The ladder of that kind of module. `variant` is whatever else sets graphs and checks apart.

        So does `owner`, which need not be the same in another process.
        """
        key = (label, setup, variant, to_compile, owner, settings.get("fast_gelu"))
        if key not in self.ladders:
            self.announce(kernels := kernels or self.kernels(setup))
            if settings.get("race"):
                self.choices.require_pins(kernels)
            ladder = self.new_ladder(label, setup, kernels, **settings)
            if to_compile is not None and (runner := self.runner(setup)) and self.can_compile(ladder, runner):
                build = functools.partial(Graph, to_compile, runner, lambda: Dump(self.options.debug, label))
                if runner.is_static:  # Dynamo makes no axis dynamic in a function that has met one shape alone
                    identity = label, setup.dtype, kernels.name, ladder.fast_gelu, variant
                    ladder.static = StaticGraphs(runner, setup.device, build, identity, set(), takes_kernels=True)
                    ladder.cases = math.inf
                ladder.graph = ladder.static or build()
                self.graphs.append(ladder.graph)
            self.ladders[key] = ladder
        return self.ladders[key]
