"""Kernels registered by operator and device, and the table that dispatches to them.

An operator is a method of a table, and its body is the reference in plain torch. A kernel is a faster way to compute
it. It returns None for arguments that it does not take, which passes the call to the next kernel, or to the reference.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import torch

from ..devices.ascend import Chip, installed_operators, load_torch_npu

_Function = TypeVar("_Function", bound=Callable[..., Any])
Table = TypeVar("Table", bound="KernelTable")


@dataclass(frozen=True)
class Kernel:
    operator: str
    device: str
    name: str  # kernels that share a name are dropped together
    run: Callable[..., Any]
    suits: Callable[[Any], bool]  # whether this host should use it for a dtype


REGISTRY: list[Kernel] = []
_OPERATORS: set[str] = set()


def register(
    operator: str, *, device: str, name: str, suits: Callable[[Any], bool] = lambda dtype: True
) -> Callable[[_Function], _Function]:
    """Decorates `kernel(table, *the operator's arguments)`. Kernels are tried in the order of registration."""
    if operator not in _OPERATORS:
        raise ValueError(f"{operator} is none of the operators: {', '.join(sorted(_OPERATORS))}")

    def add(function: _Function) -> _Function:
        REGISTRY.append(Kernel(operator, device, name, function, suits))
        return function

    return add


def operator(reference: _Function) -> _Function:
    """Decorates a table's method, so that the table's kernels for it are tried first."""
    _OPERATORS.add(name := reference.__name__)

    @functools.wraps(reference)
    def dispatch(table: "KernelTable", *arguments: Any) -> Any:
        for kernel in table.by_operator.get(name, ()):
            if (result := kernel(table, *arguments)) is not None:
                return result
        return reference(table, *arguments)

    return cast(_Function, dispatch)


@dataclass(eq=False)
class KernelTable:
    """The kernels that run in one set-up. With no arguments, it is plain torch."""

    label: str = "torch"
    device: str = ""
    dtype: torch.dtype | None = None
    chip: Chip | None = None
    fallback: str | None = None  # why it lacks faster kernels that the device could have had
    dropped: tuple[str, ...] = ()  # the kernels that failed the check
    available: tuple[Kernel, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        self.by_operator: dict[str, list[Callable[..., Any]]] = {}
        for kernel in self.available:
            if kernel.name not in self.dropped:
                self.by_operator.setdefault(kernel.operator, []).append(kernel.run)
        self.npu: Any = self.chip and load_torch_npu()
        self.vendor_operators = installed_operators(self.chip) if self.chip else frozenset()
        declined: set[str] = set()  # why an operator ran on plain torch, for the report

        @torch.compiler.assume_constant_result  # so it runs while a graph is traced, and leaves nothing in it
        def decline(work: str, why: str) -> None:
            declined.add(f"{work} ran on plain torch: {why}")

        self.declined, self.decline = declined, decline

    @classmethod
    def registered(cls, device: str) -> list[Kernel]:
        return [kernel for kernel in REGISTRY if kernel.device == device and hasattr(cls, kernel.operator)]

    @classmethod
    def resolve(cls: type[Table], label: str, device: str, dtype: torch.dtype, **more: Any) -> Table:
        """The table of every kernel of that device that suits this host and dtype."""
        return cls(label, device, dtype, available=tuple(x for x in cls.registered(device) if x.suits(dtype)), **more)

    @property
    def name(self) -> str:
        return f"{self.label} (without {', '.join(self.dropped)})" if self.dropped else self.label

    @property
    def suspects(self) -> list[str]:
        """The names that a failed check can blame. They do not depend on the host, so all ranks list the same."""
        return [
            name for name in dict.fromkeys(x.name for x in self.registered(self.device)) if name not in self.dropped
        ]

    def uses(self, name: str) -> bool:
        return name not in self.dropped and any(kernel.name == name for kernel in self.available)

    def without(self: Table, names: Collection[str]) -> Table:
        return replace(self, dropped=(*self.dropped, *names)) if names else self
