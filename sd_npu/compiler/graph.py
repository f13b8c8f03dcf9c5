"""One function under torch.compile and Inductor, with a compile budget and a count of its own."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.exc

from ..devices.cpu import cxx_compiler

_serial = itertools.count()


class GraphError(Exception):
    """The function could not be compiled. Nothing of it has run."""


def inductor_obstacle(device: torch.device) -> str | None:
    if device.type == "cpu" and cxx_compiler() is None:
        return "no C++ compiler was found (install g++, or set CXX)"
    return None


def _private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs, their limit and its memory of varying shapes by code object and name.

    A copy keeps one model's or one kind of block's shapes from using up another's budget.
    """
    name = f"{function.__name__}_{next(_serial)}"
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)


class Graph:
    """Compiles for the first shapes it sees, and again, with that axis dynamic, when one changes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.compiles = 0
        self.at_limit = False
        self._function = _private_copy(function)
        self._call = torch.compile(self._function, backend=self._lower, fullgraph=True)

    def _lower(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        from .inductor import lower  # importing Inductor takes seconds, and is not always needed

        compiled = lower(graph, inputs)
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
