"""What runs a fused graph: Inductor, TorchAir's GE, or aclgraph replay."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ...devices import stack
from ...devices.cpu import cxx_compiler
from ...devices.runtime import current_card
from ...errors import GraphError, UnsupportedError, is_out_of_memory, one_line
from ..dumps import Dump


@functools.cache
def why_torch_cannot_compile() -> str | None:
    """Why this torch is too old to compile graphs, or None."""
    version = stack.torch_before(stack.OLDEST_TORCH_FOR_GRAPHS)
    return version and f"graphs need torch {stack.OLDEST_TORCH_FOR_GRAPHS} or later, and this is {version}"


def why_dynamo_is_off() -> str | None:
    """Why torch.compile would run a function as it is, which it does without a word."""
    is_off = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return "torch.compile is switched off (unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE)" if is_off else None


def _why_no_inductor(device: torch.device) -> str | None:
    if device.type == "npu" and stack.package_version("triton-ascend") is None:
        return "Inductor on an NPU needs Triton's port (pip install triton-ascend)"
    lacks_compiler = device.type == "cpu" and cxx_compiler() is None
    return "no C++ compiler was found (install g++, or set CXX)" if lacks_compiler else None


def device_of(inputs: list[Any]) -> torch.device:
    """The card that a graph runs on, or the CPU."""
    devices = (x.device for x in inputs if isinstance(x, Tensor) and x.device.type not in ("cpu", "meta"))
    return next(devices, torch.device("cpu"))


class _VendorGraph:
    """Runs a vendor's graph with its tensors' card current.

    The vendor's graph backends use the current card, wherever the tensors are.
    """

    def __init__(self, compiled: Callable[..., Any], device: torch.device) -> None:
        self._compiled, self._device, self._has_run = compiled, device, False

    @property
    def limit(self) -> str | None:
        return getattr(self._compiled, "limit", None)

    def run(self, *arguments: Any) -> Any:
        """Runs the graph. A failure of the first call is raised as a `GraphError`, since that is when CANN compiles."""
        try:
            with current_card(self._device):
                output = self._compiled(*arguments)
        except Exception as error:
            if self._has_run or is_out_of_memory(error):
                raise
            raise GraphError(one_line(error)) from error
        self._has_run = True
        return output


def limit_of(lowered: Callable[..., Any]) -> str | None:
    """Why some calls of a lowered graph run uncompiled."""
    return getattr(getattr(lowered, "__self__", None), "limit", None)


@dataclass(frozen=True)
class GraphBackend:
    """Lowers graphs with the module called `name`. That is imported on use, since each takes seconds."""

    name: str
    config: Any = None
    is_on_trial: bool = False  # whether a graph must be worth its compile, and must then beat the fused operators
    tries_cuda_graphs: bool = False

    @property
    def is_static(self) -> bool:
        return self.name != "inductor"

    def unsupported_reason(self, device: torch.device) -> str | None:
        if why := why_torch_cannot_compile() or why_dynamo_is_off():
            return why
        if self.name == "inductor":
            return _why_no_inductor(device)
        try:
            return import_module(f".{self.name}", __package__).unsupported_reason(self.config, device)
        except UnsupportedError as error:
            return str(error)

    def caveat(self) -> str | None:
        """What makes this graph backend slower than it could be, or None."""
        folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
        if self.name != "inductor" or not re.search(r"""[\s'"]""", folder):
            return None
        return f"Every process compiles anew: Inductor cannot use {folder!r}, a cache folder with a space or a quote"

    def lower(self, graph: GraphModule, inputs: list[Any], dump: Dump) -> Any:
        module, device = import_module(f".{self.name}", __package__), device_of(inputs)
        if self.name == "inductor":
            module.register_back_end(device)
            return module.lower(graph, inputs)
        with current_card(device):
            return _VendorGraph(module.lower(graph, inputs, self.config, dump), device).run
