"""What the patches of one `accelerate` share: the options, the features, the kernels and the fallback chains."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..autotune.choices import KernelChoices, check_pins
from ..blocks.attention import DENSE, LocalAttention
from ..compiler.backends.base import GraphBackend, why_torch_cannot_compile
from ..compiler.dumps import Dump
from ..compiler.graph import Graph
from ..compiler.static import StaticGraphs
from ..devices.ascend import FUSED_GELU, current_chip, load_torch_npu
from ..devices.config import DeviceConfig
from ..devices.runtime import rounding_dtype
from ..errors import OptionError, UnsupportedError
from ..ops.formats import FORMATS
from ..ops.reference import TORCH, Kernels
from ..ops.selection import select_kernels, select_spatial_kernels
from ..ops.spatial import SpatialKernels
from ..options import KernelChoice, Options
from ..verify.fallback import CheckedCall, FallbackChain, attempt
from ..verify.log import Log
from .calls import Feature

_NO_CONVERTER = "Blocks run on fused operators, because a kernel that was chosen for them has no GE converter"


def refuse_unavailable(options: Options) -> None:
    """Raises for what was asked for by name, and cannot work on any device of this host."""
    if options.kernels == "ascend":
        load_torch_npu()
    backend = GraphBackend(options.graph, options.graph_config)
    if options.names_ascend_backend and (why := backend.unsupported_reason(torch.device("cpu"))):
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
        self.choices = KernelChoices(options, self.log)
        self.chains: dict[Hashable, FallbackChain] = {}
        self.graphs: list[Graph | StaticGraphs] = []
        # For code that goes through the backend: its graphs by frame, its compiled functions, and what ran stock.
        self.fused_graphs: dict[Any, list[Any]] = {}
        self.traced: dict[Any, Any] = {}
        self.specialised: dict[Any, tuple[set[Hashable], dict[str, Any]]] = {}  # the shapes and static graphs, by frame
        self.left_stock: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._tables: dict[tuple[type, DeviceConfig], Any] = {}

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

    def all_reduce_max(self, values: list[float]) -> list[float]:
        """The largest of each value over all ranks: the way to take one decision."""
        return functools.reduce(lambda agreed, feature: feature.all_reduce_max(agreed), self.features_on, values)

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

    def kernels(self, config: DeviceConfig) -> Kernels:
        if (Kernels, config) not in self._tables:
            kernels = select_kernels(self.kernel_choice, config.device, config.dtype)
            self._tables[Kernels, config] = self.choices.apply(kernels, config) if self.is_from_accelerate else kernels
        return self._tables[Kernels, config]

    def spatial_kernels(self, config: DeviceConfig) -> SpatialKernels:
        if (SpatialKernels, config) not in self._tables:
            choice = self.kernel_choice if config.has_values or config.device.type != "cpu" else "torch"
            self._tables[SpatialKernels, config] = select_spatial_kernels(choice, config.device, config.dtype)
        return self._tables[SpatialKernels, config]

    def kernels_for(self, result: Tensor, config: DeviceConfig, main: Kernels) -> Kernels:
        """The kernels for one operator of a graph on `main`, which may be in another dtype or on the host."""
        if result.device != config.device or result.dtype == config.dtype:
            return main if result.device == config.device else TORCH
        return self.kernels(config._replace(dtype=result.dtype)).without(main.dropped)

    def precision(self, config: DeviceConfig, convolves: bool = False) -> torch.dtype:
        """The dtype by which results are judged. With int8 activations the least change moves some to another step."""
        if not convolves and self.options.quantize and FORMATS[self.options.quantize].rounds_activations:
            return torch.bfloat16
        return rounding_dtype(config.device, config.dtype, convolves)

    def tries_fast_gelu(self, kernels: Kernels) -> bool:
        """Whether "auto" offers fast_gelu to each block, which takes it only if it passes the check with it."""
        options = self.options
        is_checked_by_block = options.verify and options.compile != "model" and options.graph != "inductor"
        is_free = options.quantize == "int8" and FUSED_GELU in kernels.vendor_operators  # the model's own is
        return options.gelu == "auto" and kernels.prefers_fast_gelu and is_checked_by_block and not is_free

    def backend(self, config: DeviceConfig) -> GraphBackend | None:
        options = self.options
        if options.names_ascend_backend and (config.has_values or config.device.type == "meta"):
            return GraphBackend(options.graph, options.graph_config)  # lowering needs no values
        if not options.compile or options.graph == "none" or not config.has_values:
            return None
        if options.graph == "inductor":
            return GraphBackend("inductor")
        if why := why_torch_cannot_compile():
            self.log.note(f"Nothing is compiled, because {why}")
            return None
        if config.device.type != "npu" and not (self.is_from_accelerate and self.kernels(config).chip):
            return None if self.kernels(config).chip else GraphBackend("inductor")
        if not self.kernels(config).fits_ascend_graphs:
            self.log.note(_NO_CONVERTER)
            return None
        if part := next(filter(None, (feature.runs_python_in_graphs for feature in self.features_on)), None):
            self.log.note(f"Nothing is compiled, because GE cannot hold {part}")
            return None
        if (chip := self.kernels(config).chip or current_chip()).has_graphs:
            return GraphBackend("ge", is_on_trial=self.is_from_accelerate)
        self.log.note(f"Nothing is compiled, because TorchAir does not list Ascend {chip.name}: graph='ge' tries it")
        return None

    def can_compile(self, chain: FallbackChain, backend: GraphBackend) -> bool:
        """Whether the graph backend can compile for this fallback chain.

        If not, the fallback chain is told why. A graph backend on trial is asked later, since asking imports it.
        """
        if not backend.is_on_trial and (why := backend.unsupported_reason(chain.config.device)):
            chain.drop_graph("compiler", why)
            return False
        if caveat := backend.caveat():
            self.log.fall_back("compile cache", caveat)
        return True

    def new_chain(self, label: str, config: DeviceConfig, kernels: Any, **settings: Any) -> FallbackChain:
        """A fallback chain whose wrong kernels are dropped for all that come after it."""

        def distrust(fewer: Any) -> None:
            key = type(fewer), config
            self._tables[key] = self._tables.get(key, fewer).without(fewer.dropped)
            self.traced.clear()  # those graphs hold the kernels that they were traced with

        return FallbackChain(label, config, kernels, self.options, self.log, on_drop=distrust, **settings)

    def autotune(self, chain: FallbackChain, checked_call: CheckedCall) -> None:
        """Autotunes the kernels of a block's fallback chain at a shape that `warm_up` names, and hands out the fastest kernels."""
        config, run = chain.config, checked_call.run_again
        if not (self.is_from_accelerate and self.choices.autotunes and chain.kernels.available):
            return
        before = self.kernels(config)

        def run_with(kernels: Kernels) -> Any:
            return attempt(lambda: run(kernels, None), config.device)

        choices = self.choices.autotune(run_with, before, config, checked_call.all_reduce_max)
        if choices == before.choices:
            return
        self._tables[Kernels, config] = before.choosing(choices)
        self.traced.clear()
        for each in {chain, *(x for x in self.chains.values() if x.config == config and x.autotune is not None)}:
            each.change_kernels(each.kernels.choosing(choices))
            if each.static is not None and not each.kernels.fits_ascend_graphs:
                self.log.note(_NO_CONVERTER)
                each.graph = None

    def announce(self, kernels: Any) -> None:
        if kernels.fallback is not None:
            self.log.fall_back("compiler", kernels.fallback)

    def chain(
        self,
        label: str,
        config: DeviceConfig,
        variant: Hashable = None,
        *,
        kernels: Any = None,
        to_compile: Callable[..., Any] | None = None,
        owner: Hashable = None,
        **settings: Any,
    ) -> FallbackChain:
        """The fallback chain of that kind of module. `variant` is whatever else sets graphs and checks apart.

        So does `owner`, which need not be the same in another process.
        """
        key = (label, config, variant, to_compile, owner, settings.get("fast_gelu"))
        if key not in self.chains:
            self.announce(kernels := kernels or self.kernels(config))
            if settings.get("autotune"):
                self.choices.require_pins(kernels)
            chain = self.new_chain(label, config, kernels, **settings)
            if to_compile is not None and (backend := self.backend(config)) and self.can_compile(chain, backend):
                build = functools.partial(Graph, to_compile, backend, lambda: Dump(self.options.debug, label))
                if backend.is_static:  # Dynamo makes no axis dynamic in a function that has met one shape alone
                    identity = label, config.dtype, kernels.name, chain.fast_gelu, variant
                    chain.static = StaticGraphs(backend, config.device, build, identity, set(), takes_kernels=True)
                    chain.cases = math.inf
                chain.graph = chain.static or build()
                self.graphs.append(chain.graph)
            self.chains[key] = chain
        return self.chains[key]
