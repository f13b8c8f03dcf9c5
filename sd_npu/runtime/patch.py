"""A patch is what runs in place of one module's stock forward. This attaches it, and takes it off again."""

import copy
import functools
import types
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from ..blocks.base import FusedBlock
from ..compiler.backends.base import why_torch_cannot_compile
from ..interop import hooks
from ..interop.copies import PATCH_ATTRIBUTE
from ..verify.fallback import FallbackChain
from .session import Session

BY_PATTERNS, BY_DECORATOR = "graph patterns", "sd_npu.compile"  # in place of a family's name
_COMPILES_ITSELF = "sd_npu.accelerate compiles this module itself; use compile='model' for one graph"
UNEXPECTED = "was called with unexpected arguments"
REPLACED_FORWARD = "has a forward that other code replaced"
GRADIENTS = "was called with gradients enabled (use torch.no_grad() for the fused path)"


@dataclass
class Outcome:
    """How a module last ran, or would run."""

    left_stock: str | None = None
    kind: str = ""
    fusions: Counter[str] = field(default_factory=Counter)
    called: Sequence[tuple[nn.Module, str]] = ()  # the modules inside that ran as they are, and why
    chains: Sequence[FallbackChain] = ()  # one for each graph; none before the first call


class Patch(ABC):
    """What runs in place of one module's stock forward.

    It holds no reference to its module, so a copy of the model uses its own weights.
    """

    # Whether a compiler that meets this module should trace its stock code, and not break its graph.
    yields_to_compilers: ClassVar[bool] = False
    is_block: ClassVar[bool] = False  # whether its calls pass through the features' `around_block`
    roles: type[FusedBlock] | None = None  # names each argument of the block by what it is, if that is known

    def __init__(self, session: Session, family: str) -> None:
        self.session, self.family = session, family
        self.installed = True  # False where other code has replaced the forward, and ours is never reached
        self.last: Outcome | None = None

    @abstractmethod
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def outcome(self, module: nn.Module) -> Outcome | None:
        """The module's entry among the report's blocks. None if it is no block."""
        return None

    def record(self, outcome: Outcome) -> None:
        """Notes how the module ran, for the report."""
        self.last = outcome

    def forget_module(self) -> None:  # noqa: B027
        """Lets go of whatever it has kept of its module."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        copied = object.__new__(type(self))
        copied.__dict__.update(self.__dict__, session=copy.deepcopy(self.session, memo), last=None)
        copied.forget_module()
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, so that a pickled model is a stock model, which loads without sd_npu."""
        return type(None), ()


def patch_of(module: nn.Module) -> Patch | None:
    return module.__dict__.get(PATCH_ATTRIBUTE)


@functools.lru_cache(maxsize=256)
def _forward_for(stock: Callable[..., Any], yields_to_compilers: bool) -> Callable[..., Any]:
    """A forward with the signature of `stock`, that calls whichever patch the module has."""

    # A user's own torch.compile must not trace this: it would freeze one call's decisions, and skip the check.
    @torch.compiler.disable(**{} if why_torch_cannot_compile() else {"reason": _COMPILES_ITSELF})
    @functools.wraps(stock)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patch = module.__dict__.get(PATCH_ATTRIBUTE)
        return type(module).forward(module, *args, **kwargs) if patch is None else patch(module, args, kwargs)

    @functools.wraps(stock)
    def unless_traced(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (type(module).forward if torch.compiler.is_compiling() else forward)(module, *args, **kwargs)

    hooks.our_forwards.add(chosen := unless_traced if yields_to_compilers else forward)
    return chosen


def set_patch(module: nn.Module, patch: Patch | None) -> None:
    """Attaches `patch` in place of any earlier one. None takes that off.

    If a foreign wrapper still holds our forward then, it finds no patch, and runs stock.
    """
    if (earlier := patch_of(module)) is not None:
        earlier.forget_module()
    if patch is None:
        module.__dict__.pop(PATCH_ATTRIBUTE, None)
        hooks.uninstall_forward(module)
        return
    if earlier is None or not earlier.installed or "forward" not in module.__dict__:
        forward = _forward_for(type(module).forward, patch.yields_to_compilers)
        patch.installed = hooks.install_forward(module, types.MethodType(forward, module))
    module.__dict__[PATCH_ATTRIBUTE] = patch
