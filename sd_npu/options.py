"""The options of `accelerate`. Free of torch, so that the command line can check them at once."""

from dataclasses import dataclass
from typing import Literal, get_args

from .errors import OptionError

CompileChoice = Literal["blocks", "model"]
GraphChoice = Literal["auto", "inductor", "none"]
KernelChoice = Literal["auto", "ascend", "torch"]
GeluChoice = Literal["auto", "exact", "fast"]


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    # Compared with types, or 1 would pass for True.
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise OptionError(f"{name}={value!r} is not available; choose from {', '.join(map(repr, choices))}")


@dataclass(frozen=True)
class Options:
    compile: CompileChoice | Literal[False] = "blocks"
    graph: GraphChoice = "auto"
    kernels: KernelChoice = "auto"
    gelu: GeluChoice = "auto"
    verify: bool = True

    def __post_init__(self) -> None:
        check_choice("compile", self.compile, (*get_args(CompileChoice), False))
        check_choice("graph", self.graph, get_args(GraphChoice))
        check_choice("kernels", self.kernels, get_args(KernelChoice))
        check_choice("gelu", self.gelu, get_args(GeluChoice))
        check_choice("verify", self.verify, (True, False))
        if self.graph == "inductor" and not self.compile:
            raise OptionError(
                "graph='inductor' needs compile='blocks' or 'model'; with compile=False there is no graph"
            )
