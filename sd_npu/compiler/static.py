"""A graph for each of a few shapes, for Ascend. One with a dynamic axis would be scheduled by the host, and slow."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from .backends import ge_cache
from .backends.base import GraphBackend

MOST_SHAPES, MOST_WARMED_SHAPES = 4, 16
is_warming: ContextVar[bool] = ContextVar("sd_npu_warming", default=False)


@contextmanager
def warming() -> Iterator[None]:
    """Marks the shapes that run inside as named by the user, and so worth a compile."""
    token = is_warming.set(True)
    try:
        yield
    finally:
        is_warming.reset(token)


class StaticGraphs:
    """Decides which shapes of one function get a graph. The others run on fused operators."""

    def __init__(
        self,
        backend: GraphBackend,
        device: torch.device,
        build: Callable[[], Any],
        identity: Hashable,
        admitted: set[Hashable],
        takes_kernels: bool,
    ) -> None:
        """Starts with no graphs.

        `identity` names the function across processes. `admitted` is shared with its other traces, if it has any.
        """
        self.backend, self.name, self.takes_kernels = backend, backend.name, takes_kernels
        self._device, self._build, self._identity, self._admitted = device, build, identity, admitted
        self._graphs: dict[Hashable, Any] = {}  # None for a shape that runs on fused operators
        self._passed_over: set[Hashable] = set()  # those of them that `warm_up` may yet name
        self._built: list[Any] = []

    @property
    def compiles(self) -> int:
        return sum(graph.compiles for graph in self._built)

    def _key(self, shapes: Hashable, scalars: Hashable) -> Hashable:
        # A static graph refuses any stream but that of its first call.
        return shapes, scalars, torch.npu.current_stream(self._device).stream_id if self._device.type == "npu" else 0  # type: ignore[attr-defined]

    def graph_for(self, *call: Hashable) -> Any:
        return self._graphs.get(self._key(*call))

    def is_undecided(self, *call: Hashable) -> bool:
        key = self._key(*call)
        return key not in self._graphs or (key in self._passed_over and is_warming.get())

    def why_not(self, shapes: Hashable) -> str | None:
        """Why a new shape gets no graph."""
        most, is_known = MOST_WARMED_SHAPES if is_warming.get() else MOST_SHAPES, shapes in self._admitted
        if self.backend.is_on_trial and not (is_warming.get() or is_known):
            if not ge_cache.holds((self._identity, shapes)):
                return "graph='auto' compiles only a shape that warm_up names or that the cache folder holds"
            most = MOST_WARMED_SHAPES
        if len(self._built) >= MOST_WARMED_SHAPES or (len(self._admitted) >= most and not is_known):
            return f"the limit of {MOST_SHAPES} static graphs was hit, which warm_up raises to {MOST_WARMED_SHAPES}"
        return None

    def decline(self, *call: Hashable, for_good: bool) -> None:
        self._graphs[key := self._key(*call)] = None
        (self._passed_over.discard if for_good or is_warming.get() else self._passed_over.add)(key)

    @contextmanager
    def compiling(self, shapes: Hashable, scalars: Hashable) -> Iterator[None]:
        """Gives the shape a graph, whose first call is made inside. After an error the shape is new again."""
        self._graphs[key := self._key(shapes, scalars)] = graph = self._build()
        self._passed_over.discard(key)
        try:
            with ge_cache.indexing((self._identity, shapes)):
                yield
        except BaseException:
            del self._graphs[key]
            raise
        self._built.append(graph)
        self._admitted.add(shapes)
