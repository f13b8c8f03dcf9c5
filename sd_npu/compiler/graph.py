"""One function under torch.compile, with a compile budget and a count of its own."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.exc

from ..errors import GraphError
from .backends.base import GraphBackend, device_of, limit_of
from .backends.cudagraph import Replays, can_capture
from .dumps import Dump
from .static import is_warming

_serial = itertools.count()


def private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` with a compile budget of its own.

    Dynamo keeps graphs, their limit and its memory of varying shapes by code object and name.
    """
    name = f"{function.__name__}_{next(_serial)}"
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)


class Graph:
    """A function under torch.compile.

    It compiles for the first shapes that it sees, and again, with that axis dynamic, when one changes.
    """

    takes_kernels = True  # as an argument, so other kernels only mean another compile

    def __init__(self, function: Callable[..., Any], backend: GraphBackend, dump: Callable[[], Dump]) -> None:
        self.name, self._backend, self._dump = backend.name, backend, dump
        self.compiles = 0
        self.notes: list[str] = []  # for the report
        self._hit_recompile_limit = False
        self._lowered: list[Callable[..., Any]] = []
        self._function = private_copy(function)
        self._call = torch.compile(self._function, backend=self._lower, fullgraph=True)

    def _lower(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        dump = self._dump()
        dump.graph("fx-fused", graph)
        compiled = self._backend.lower(graph, inputs, dump)
        if self._backend.tries_cuda_graphs and can_capture(graph):
            compiled = Replays(compiled, device_of(inputs), is_warming.get, self.notes)
        self._lowered.append(compiled)
        self.compiles += 1
        return compiled

    @property
    def has_run(self) -> bool:
        return self.compiles > 0

    @property
    def limit(self) -> str | None:
        """Why some calls run uncompiled."""
        if self._hit_recompile_limit:
            return "torch's recompile limit was hit"
        return next(filter(None, map(limit_of, self._lowered)), None)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._call(*arguments)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            self._hit_recompile_limit = True
            self._call = torch._dynamo.run(self._function)  # the graphs that exist, and eager for anything else
            return self._call(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise GraphError(str(getattr(error, "inner_exception", error))) from error
