"""Attaches a patch to a module, and takes it off again."""

import copy
import functools
import types
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from . import hooks
from .session import Route, Session

_ATTRIBUTE = "_sd_npu"
_forwards: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


@dataclass
class Outcome:
    """How a block last ran, or would run."""

    left_stock: str | None = None
    kind: str = ""
    fusions: Counter[str] = field(default_factory=Counter)
    called: list[tuple[nn.Module, str]] = field(default_factory=list)
    route: Route | None = None


class Patch(ABC):
    """Runs in place of one module's stock forward. It holds no reference to the module, so copies use their own."""

    # Whether a compiler that meets this module should trace its stock code, and not break its graph.
    yields_to_compilers: ClassVar[bool] = False

    def __init__(self, session: Session, family: str) -> None:
        self.session, self.family = session, family
        self.installed = True  # False where other code has replaced the forward, and ours is never reached
        self.last: Any = None

    @abstractmethod
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def outcome(self, module: nn.Module) -> Outcome | None:
        """None where the report learns it elsewhere: from the blocks inside, or from the backend's graphs."""
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, session=copy.deepcopy(self.session, memo), last=None)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model is a stock model, which loads without sd_npu."""
        return type(None), ()


def patch_of(module: nn.Module) -> Patch | None:
    return module.__dict__.get(_ATTRIBUTE)


def is_our_forward(forward: Any) -> bool:
    return isinstance(forward, types.MethodType) and forward.__func__ in _forwards


def _forward_for(cls: type[nn.Module], yields_to_compilers: bool) -> Callable[..., Any]:
    # A user's own torch.compile must not trace this: it would freeze one call's decisions, and skip the check.
    @torch.compiler.disable(reason="sd_npu.accelerate compiles this module itself; use compile='model' for one graph")
    @functools.wraps(cls.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patch = patch_of(module)
        return type(module).forward(module, *args, **kwargs) if patch is None else patch(module, args, kwargs)

    @functools.wraps(cls.forward)
    def unless_traced(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (type(module).forward if torch.compiler.is_compiling() else forward)(module, *args, **kwargs)

    _forwards.add(chosen := unless_traced if yields_to_compilers else forward)
    return chosen


def attach(module: nn.Module, patch: Patch) -> None:
    """Replaces any earlier patch. The forward stays where it is, since wrappers added since may hold it."""
    earlier = patch_of(module)
    if earlier is None or not earlier.installed or "forward" not in module.__dict__:
        forward = _forward_for(type(module), patch.yields_to_compilers)
        patch.installed = hooks.slide_beneath(module, types.MethodType(forward, module))
    module.__dict__[_ATTRIBUTE] = patch


def detach(module: nn.Module) -> None:
    """If a foreign wrapper still holds our forward, it finds no patch from now on, and runs stock."""
    if module.__dict__.pop(_ATTRIBUTE, None) is not None:
        hooks.slide_out(module, is_our_forward)
