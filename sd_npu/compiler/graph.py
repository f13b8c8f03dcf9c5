"""One function under torch.compile, with a compile budget and a count of its own."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.exc

from .dumps import Dump
from .runners import GraphError, Runner

_serial = itertools.count()


def private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs, their limit and its memory of varying shapes by code object and name.

    A copy keeps one model's or one kind of block's shapes from using up another's budget.
    """
    name = f"{function.__name__}_{next(_serial)}"
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)


class Graph:
    """Compiles for the first shapes it sees, and again, with that axis dynamic, when one changes."""

    def __init__(self, function: Callable[..., Any], runner: Runner, dump: Callable[[], Dump]) -> None:
        self.runner, self._dump = runner, dump
        self.compiles = 0
        self.at_limit = False
        self._function = private_copy(function)
        self._call = torch.compile(self._function, backend=self._lower, fullgraph=True)

    def _lower(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        dump = self._dump()
        dump.graph("fx-fused", graph)
        compiled = self.runner.lower(graph, inputs, dump)
        self.compiles += 1
        return compiled

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._call(*arguments)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            self.at_limit = True
            self._call = torch._dynamo.run(self._function)  # the graphs that exist, and eager for anything else
            return self._call(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise GraphError(str(getattr(error, "inner_exception", error))) from error
