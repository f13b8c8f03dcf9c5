"""What runs a fused graph: Inductor, TorchAir's GE, or aclgraph replay."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch.fx import GraphModule

from ..devices.cpu import cxx_compiler
from ..errors import GraphError, UnsupportedError, is_out_of_memory, one_line
from .dumps import Dump


def dynamo_obstacle() -> str | None:
    """Why torch.compile would run a function as it is, which it does without a word."""
    is_off = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return "torch.compile is switched off (unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE)" if is_off else None


@dataclass(frozen=True)
class Runner:
    """Lowers graphs with the module of its name. That is imported on use, since each takes seconds."""

    name: str
    config: Any = None

    def obstacle(self, device: torch.device) -> str | None:
        if why := dynamo_obstacle():
            return why
        if self.name == "inductor":
            lacks_compiler = device.type == "cpu" and cxx_compiler() is None
            return "no C++ compiler was found (install g++, or set CXX)" if lacks_compiler else None
        try:
            return import_module(f".{self.name}", __package__).obstacle(self.config)
        except UnsupportedError as error:
            return str(error)

    def lower(self, graph: GraphModule, inputs: list[Any], dump: Dump) -> Any:
        module = import_module(f".{self.name}", __package__)
        if self.name == "inductor":
            return module.lower(graph, inputs)
        compiled, has_run = module.lower(graph, inputs, self.config, dump), False

        def run(*arguments: Any) -> Any:
            """Reports a failure of the first call as one of compiling, since that is when CANN compiles."""
            nonlocal has_run
            try:
                output = compiled(*arguments)
            except Exception as error:
                if has_run or is_out_of_memory(error):
                    raise
                raise GraphError(one_line(error)) from error
            has_run = True
            return output

        return run
