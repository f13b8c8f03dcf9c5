"""The one test of whether a module is as its library wrote it: `is_unmodified`.

Fused code stands in for a module's own, so it is right only if that is the code which we know. Nothing here lists the
ways in which a model may have been changed. It follows each name that a call can reach, from `forward` through methods,
helpers and torch's functions, and accepts only what one of the known libraries has defined under that name.
"""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from torch import nn

from .attention import BACKEND_REGISTRY, NATIVE_BACKEND
from .digests import Trust, trust_in
from .hooks import Wrapping, wrapping

_LIBRARIES = {"torch", "torch_npu", "diffusers", "accelerate", "peft", "transformers", "sd_npu"}
_FOLLOWED = ("diffusers.", "peft.", "transformers.", "torch.nn.modules.")  # any other function is taken as a whole
_ENTRIES = ("forward", "__call__", "__getattr__")
_INNER = ((MethodType | staticmethod | classmethod, "__func__"), (functools.partial, "func"), (property, "fget"))


def _package(name: str | None) -> str:
    return (name or "").partition(".")[0]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class Snapshot:
    """What some names are bound to, and how many attributes some classes have. The comparison runs in C."""

    def __init__(self, sites: Mapping[tuple[int, Any], Mapping[Any, Any]], classes: Iterable[type]) -> None:
        self._sites, self._classes = sites, set(classes)
        self._spaces, self._names = list(map(MappingProxyType, sites.values())), [name for _, name in sites]
        self._attributes = list(map(vars, self._classes))
        self._values = list(map(MappingProxyType.get, self._spaces, self._names))
        self._sizes = list(map(len, self._attributes))

    @classmethod
    def of_all(cls, snapshots: list["Snapshot"]) -> "Snapshot":
        sites = {key: space for x in snapshots for key, space in x._sites.items()}
        return cls(sites, (each for x in snapshots for each in x._classes))

    def is_current(self) -> bool:
        values = map(MappingProxyType.get, self._spaces, self._names)
        return all(map(is_, values, self._values)) and list(map(len, self._attributes)) == self._sizes


class ReachableCode:
    """The functions that a call of one class's instance can reach by name."""

    def __init__(self, cls: type) -> None:
        self.untrusted: dict[str, Trust] = {}  # those that are not the known ones
        self.replacements: set[Any] = set()  # the code of those that other code has put there
        self.replaced_operators: set[str] = set()  # torch's own functions among them
        self.methods: set[str] = set()  # which an attribute of the instance would hide
        self._bases = [base for base in cls.__mro__ if base not in (nn.Module, object)]
        self._sites: dict[tuple[int, Any], Mapping[Any, Any]] = {}
        for name in _ENTRIES:
            self._follow_method(name, is_entry=name != "__getattr__")
        self.methods -= {*_ENTRIES}  # a `forward` on the instance is `wrapping`'s to judge
        self.is_replaced = bool(self.replacements)
        self.snapshot = Snapshot(self._sites, self._bases)

    def _is_new(self, owner: Any, space: Mapping[Any, Any], name: Any) -> bool:
        """Whether the name is bound there, and has not been met before. It is watched from now on."""
        if name not in space or (id(owner), name) in self._sites:
            return False
        self._sites[id(owner), name] = space
        return True

    def _follow_method(self, name: str, is_entry: bool = False) -> None:
        for base in self._bases:  # all of them, for `super()`
            if self._is_new(base, vars(base), name):
                value = vars(base)[name]
                self.methods |= {name} if isinstance(value, FunctionType | staticmethod | classmethod) else set()
                self._judge(value, f"{base.__name__}.{name}", needs_record=is_entry)
                is_entry = False

    def _follow_globals(self, space: dict[str, Any], names: list[str], seen: set[ModuleType]) -> None:
        for name in names:
            value = space.get(name)
            if name.startswith(("is_", "__")):  # asks what is installed, or is a module's own bookkeeping
                continue
            if self._is_new(space, space, name):
                self._judge(value, name)
                if _package(space["__name__"]) == "torch" and name in self.untrusted:
                    self.replaced_operators.add(f"{space['__name__']}.{name}")
            if isinstance(value, ModuleType) and value not in seen and _package(value.__name__) in _LIBRARIES:
                seen.add(value)
                self._follow_globals(vars(value), names, seen)

    def _judge(self, value: Any, name: str | None, needs_record: bool = False) -> None:
        """Records the value if it is code that we do not know, and else follows the names that it uses."""
        if inner := next((attribute for kind, attribute in _INNER if isinstance(value, kind)), None):
            self._judge(getattr(value, inner), name, needs_record)
        elif value is BACKEND_REGISTRY:  # the others are never fused
            if self._is_new(value._backends, value._backends, NATIVE_BACKEND):
                self._judge(value._backends[NATIVE_BACKEND], None)
        elif not callable(value) or isinstance(value, type):
            return
        elif not _is_librarys(value, name):
            self.untrusted[name or getattr(value, "__qualname__", "a helper")] = Trust.REPLACED
            self.replacements.add(getattr(value, "__code__", type(value)))
        elif hasattr(value, "__wrapped__"):
            self._judge(value.__wrapped__, None, needs_record)
        elif isinstance(value, FunctionType) and value.__globals__["__name__"].startswith(_FOLLOWED):
            if trust_in(value, needs_record) is Trust.CHANGED:
                self.untrusted[value.__qualname__] = Trust.CHANGED
            names = list(_names_in(value.__code__))
            self._follow_globals(value.__globals__, names, set())
            for each in names if "." in value.__qualname__ else ():
                self._follow_method(each)


def _is_librarys(function: Any, name: str | None) -> bool:
    """Whether a known library, or Python's own, has defined this callable, and under that name."""
    is_named = name is None or getattr(function, "__name__", name).endswith(name.rpartition(".")[2])
    if isinstance(function, FunctionType):  # by its globals, which `functools.wraps` does not copy
        home = _package(function.__globals__.get("__name__"))
        return home == "torch_npu" or (is_named and (home in _LIBRARIES or home in sys.stdlib_module_names))
    is_wrapper = type(function).__module__ in ("functools", "typing")
    return is_wrapper or (is_named and (isinstance(function, BuiltinFunctionType) or _is_of_a_library(function)))


def _is_of_a_library(x: Any) -> bool:
    return _package(type(x).__module__) in _LIBRARIES and not isinstance(x, nn.Module)


_reachable = functools.lru_cache(maxsize=1024)(ReachableCode)


def code_of(cls: type) -> ReachableCode:
    """The code of that class, as it is now."""
    if not (code := _reachable(cls)).snapshot.is_current():
        _reachable.cache_clear()
        code = _reachable(cls)
    return code


def untrusted_code(instance: Any) -> dict[str, Trust]:
    """The functions that a call of this module or processor may run, and that are not the known ones."""
    code = code_of(type(instance))
    hidden = (
        f"{type(instance).__name__}.{name}" for name in code.methods.intersection(getattr(instance, "__dict__", ()))
    )
    return code.untrusted | dict.fromkeys(hidden, Trust.REPLACED)


def with_processors(modules: Sequence[nn.Module]) -> list[Any]:
    return [*modules, *[processor for x in modules if (processor := x.__dict__.get("processor")) is not None]]


def hidden_methods(modules: Sequence[nn.Module]) -> list[tuple[int, str]]:
    """Each method that one of these modules or their processors hides by an attribute, with that one's place."""
    instances = enumerate(with_processors(modules))
    return [
        (place, name) for place, x in instances for name in code_of(type(x)).methods & set(getattr(x, "__dict__", ()))
    ]


def code_in(modules: Sequence[nn.Module]) -> list[ReachableCode]:
    """The code of each class among these modules and their attention processors."""
    return list(map(code_of, set(map(type, with_processors(modules)))))


def is_unmodified(*modules: nn.Module, allowing: Wrapping = Wrapping.NONE) -> bool:
    """Whether calling these modules runs only their libraries' code, and no wrapper beyond `allowing`.

    An attention processor counts as its module's code. A child does not: pass it too.
    """
    instances = with_processors(modules)
    classes = set(map(type, instances))
    codes = dict(zip(classes, map(code_of, classes), strict=True))
    for instance in instances:
        code = codes[type(instance)]
        if code.is_replaced or not code.methods.isdisjoint(getattr(instance, "__dict__", ())):
            return False
        if not isinstance(instance, nn.Module) and _package(type(instance).__module__) not in _LIBRARIES:
            return False  # a function, which has no class to look into
    return max(map(wrapping, modules), default=Wrapping.NONE) <= allowing
