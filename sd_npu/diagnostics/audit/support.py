"""How the installed torch_npu runs an operator, worked out from the wheel's lists and torch's dispatcher."""

import sys
from collections.abc import Mapping

import torch
from torch._decomp import core_aten_decompositions
from torch._ops import OpOverload

from ...compiler.backends.ge.repairs import REPAIRS
from ...devices.ascend import load_torch_npu
from ...devices.stack import package_version
from ...devices.wheel import Wheel
from ...errors import UnsupportedError
from .tracer import has_kernel, is_composite

NATIVE, DECOMPOSED, FALLBACK, UNCHECKED = "native", "decomposed", "CPU fall-back", "not checked"
CONVERTER, BY_PARTS, BY_US, NO_CONVERTER = "converter", "through its parts", "none; sd_npu rewrites it", "no converter"
REPAIRED = "converter, with a fault that sd_npu avoids"
_GENERIC = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.aten, name, None)
    found = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return [x for x in found if torch._C._dispatch_has_kernel(x.name())]  # the rest belong to TorchScript


def _arguments(operator: OpOverload) -> list[tuple[str, str]]:
    return [(x.name, str(x.type)) for x in operator._schema.arguments if not x.is_out]


def _siblings(operator: OpOverload, *names: str) -> list[OpOverload]:
    """The overloads of these names that take the same inputs."""
    return [x for name in names for x in overloads(name) if _arguments(x) == _arguments(operator)]


class Support:
    """Tells how the installed torch_npu runs each operator, eagerly and in a GE graph.

    Make it before importing diffusers, which fails on a torch_npu that is there and cannot load.
    """

    def __init__(self) -> None:
        wheel, self.version = Wheel.installed(), package_version("torch_npu")
        try:
            self.loads = wheel is not None and bool(load_torch_npu())
        except UnsupportedError:
            self.loads, sys.modules["torch_npu"] = False, None  # type: ignore[assignment]
        self.kernels, self.converters = (wheel.kernels, wheel.converters) if wheel else (None, None)
        self._decomposable = set(core_aten_decompositions())

    def eager(self, operator: OpOverload) -> str:
        if self.kernels is None or operator.namespace not in ("aten", "npu"):
            return UNCHECKED
        if str(operator) in self.kernels:
            return NATIVE
        if is_composite(operator):
            return DECOMPOSED
        if not any(has_kernel(operator, key) for key in _GENERIC):
            return FALLBACK
        if operator.is_view:
            return NATIVE
        # A generic kernel hands the work to its `out` form or to a helper, which each device must bring.
        name = operator.overloadpacket.__name__.removesuffix("_")
        workers = _siblings(operator, name, f"_{name}") + overloads(f"_{name}_helper")
        workers = [x for x in workers if has_kernel(x, "CPU")]
        if not workers:
            return DECOMPOSED
        return NATIVE if any(str(x) in self.kernels for x in workers) else FALLBACK

    def graph(self, operator: OpOverload, parts: Mapping[OpOverload, set[OpOverload]]) -> str:
        if self.converters is None:
            return UNCHECKED
        name = operator.overloadpacket.__name__
        # Graphs hold the functional form of an operator that writes in place.
        forms = [operator, *(_siblings(operator, name[:-1]) if name.endswith("_") else ())]
        if any(str(form) in self.converters for form in forms):
            return REPAIRED if str(operator) in REPAIRS else CONVERTER
        if str(operator) in REPAIRS:
            return BY_US
        if is_composite(operator):
            lacking = any(self.graph(part, parts) == NO_CONVERTER for part in parts.get(operator, ()))
            return NO_CONVERTER if lacking and self.eager(operator) == NATIVE else BY_PARTS
        return BY_US if any(form in self._decomposable for form in forms) else NO_CONVERTER
