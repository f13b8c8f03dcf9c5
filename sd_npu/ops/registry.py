"""Kernels registered by operator and device, and the table that dispatches to them.

An operator is a method of a table, and its body is the reference in plain torch. A kernel is a faster way to compute
it. It returns None for arguments that it does not take, which passes the call to the next kernel, or to the reference.
"""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..devices.ascend import Chip, installed_operators, load_torch_npu
from ..errors import OptionError

_Function = TypeVar("_Function", bound=Callable[..., Any])
Table = TypeVar("Table", bound="KernelTable")


@dataclass(frozen=True)
class Kernel:
    operator: str
    device: str
    name: str  # kernels that share a name are dropped together
    run: Callable[..., Any]
    suits: Callable[[Any], bool]  # whether this host should use it for a dtype
    is_default: bool = True  # or it runs only where it is chosen
    is_candidate: bool = True  # False for one that only prepares for others, and cannot be chosen alone
    has_converter: bool = True  # whether Ascend's graphs can hold it


REGISTRY: list[Kernel] = []
REFERENCES: dict[str, Callable[..., Any]] = {}  # by operator
PLAIN = "torch"  # the reference, as a choice


def register(
    operator: str, *, device: str, name: str, suits: Callable[[Any], bool] = lambda dtype: True, **traits: bool
) -> Callable[[_Function], _Function]:
    """Decorates `kernel(table, *the operator's arguments)`. Kernels are tried in the order of registration."""
    if operator not in REFERENCES:
        raise ValueError(f"{operator} is none of the operators: {', '.join(sorted(REFERENCES))}")

    def add(function: _Function) -> _Function:
        REGISTRY.append(Kernel(operator, device, name, function, suits, **traits))
        return function

    return add


def operator(reference: _Function) -> _Function:
    """Decorates a table's method, so that the table's kernels for it are tried first."""
    REFERENCES[name := reference.__name__] = reference

    @functools.wraps(reference)
    def dispatch(table: "KernelTable", *arguments: Any) -> Any:
        for kernel in table.by_operator[name] if name in table.by_operator else ():  # noqa: SIM401 (a call fewer)
            if (result := kernel(table, *arguments)) is not None:
                return result
        return reference(table, *arguments)

    return cast(_Function, dispatch)


def is_traced() -> bool:
    """Whether a tracer is recording, which would not see a call of our C++ or of a plugin."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or get_proxy_mode() is not None


def size_of(arguments: Sequence[Any]) -> int:
    """The number of values in all of a call's tensors."""
    nested = (size_of(x) for x in arguments if isinstance(x, (list, tuple)))
    return sum(x.numel() for x in arguments if isinstance(x, Tensor)) + sum(nested)


def choice_key(operator: str, arguments: Sequence[Any]) -> str:
    """Names the calls of that operator whose size has the same power of two."""
    return f"{operator} 2^{size_of(arguments).bit_length() - 1}"


def parse_key(key: str) -> tuple[str, int | None]:
    """The operator, and the least size of the calls that are meant. A bare operator means all its calls."""
    if not (found := re.fullmatch(r"(\w+)(?: 2\^(\d\d?))?", key)) or found[1] not in REFERENCES:
        raise OptionError(f"pin: {key!r} is no operator, such as 'attention', or operator and size, 'attention 2^25'")
    return found[1], None if found[2] is None else 1 << int(found[2])


def _at_size(least: int, run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda table, *arguments: run(table, *arguments) if least <= size_of(arguments) < 2 * least else None


@dataclass(eq=False)
class KernelTable:
    """The kernels that run on one device and dtype. With no arguments, it is plain torch."""

    label: str = "torch"
    device: str = ""
    dtype: torch.dtype | None = None
    chip: Chip | None = None
    fallback: str | None = None  # why it lacks faster kernels that the device could have had
    dropped: tuple[str, ...] = ()  # the kernels that failed the check
    available: tuple[Kernel, ...] = field(default=(), repr=False)
    choices: Mapping[str, str] = field(default_factory=dict)  # the kernel that goes first, by `choice_key`

    def __post_init__(self) -> None:
        self.by_operator: dict[str, list[Callable[..., Any]]] = {}
        for kernel in self.available:
            if kernel.is_default and kernel.name not in self.dropped:
                self.by_operator.setdefault(kernel.operator, []).append(kernel.run)
        usable = {(x.operator, x.name): x.run for x in self.available if x.is_candidate and x.name not in self.dropped}
        self.chosen: dict[str, str] = {}  # those of the choices that are in force
        for key, name in sorted(self.choices.items()):  # so that one for a size goes before one for all
            operator, least = parse_key(key)
            if run := REFERENCES[operator] if name == PLAIN else usable.get((operator, name)):
                self.by_operator.setdefault(operator, []).insert(0, run if least is None else _at_size(least, run))
                self.chosen[key] = name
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

    @property
    def fits_ascend_graphs(self) -> bool:
        return all(x.has_converter for x in self.available if x.name in self.chosen.values())

    def choosing(self: Table, choices: Mapping[str, str]) -> Table:
        return self if choices == self.choices else replace(self, choices=choices)

    def without(self: Table, names: Collection[str]) -> Table:
        new = [name for name in names if name not in self.dropped]
        return replace(self, dropped=(*self.dropped, *new)) if new else self
