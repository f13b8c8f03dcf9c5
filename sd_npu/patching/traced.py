"""Runs code that we have no fused block for through the backend: `@sd_npu.compile`, and models with no family."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compiler.graph import private_copy
from ..compiler.runners import dynamo_obstacle
from ..errors import OptionError, UnsupportedError
from ..families.binding import descendants, is_hooked
from ..options import GeluChoice, GraphChoice, KernelChoice, Options
from .backend import backend_for
from .hooks import has_global_hooks
from .lora_scale import call_with_scale_outside
from .patch import Patch, attach, is_our_forward
from .session import Session, refuse_unavailable

_HOOKS = "it has hooks or offloaded layers inside, which a graph would not follow"
BY_DECORATOR = "sd_npu.compile"
decorated: "weakref.WeakKeyDictionary[Callable[..., Any], Traced]" = weakref.WeakKeyDictionary()


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function that is compiled."""
    return function(*args, **kwargs)


def has_hooks_inside(module: nn.Module) -> bool:
    """A graph would run a hook's Python once, and never notice one that is added later."""
    inside = (inner for inner in descendants(module) if inner is not module)
    return has_global_hooks() or any(
        is_hooked(x) and (x._forward_hooks or x._forward_pre_hooks or not is_our_forward(x.forward)) for x in inside
    )


class Traced:
    """One function under torch.compile, with a compile budget of its own."""

    def __init__(self, session: Session, label: str) -> None:
        self.session, self.label = session, label
        self._code = private_copy(_call)
        self._compiled = torch.compile(self._code, backend=backend_for(session, label))

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = args[0] if args and isinstance(args[0], nn.Module) else None
        if why := dynamo_obstacle() or (_HOOKS if module is not None and has_hooks_inside(module) else None):
            self.session.refuse_stock_if_named(self.label, why, UnsupportedError)
            self.session.fall_back(why, f"{self.label}: running stock, because {why}")
            if module is not None:
                self.session.left_stock[module] = why
            return function(*args, **kwargs)
        if module is not None:
            self.session.left_stock.pop(module, None)
        output = call_with_scale_outside(function, args, kwargs, functools.partial(self._compiled, function, args))
        graphs = self.session.fused_graphs.get(self._code.__code__, ())
        if len(graphs) >= torch._dynamo.config.recompile_limit:
            self.session.fall_back("limit", f"{self.label}: torch's recompile limit was hit, so new variants run stock")
        return output


class TracedPatch(Patch):
    """Modules of one class share a compile."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cls = type(module)
        if cls not in self.session.traced:
            self.session.traced[cls] = Traced(self.session, cls.__name__)
        return self.session.traced[cls](cls.forward, (module, *args), kwargs)


def _decorate_function(function: Any, session: Session, label: str) -> Any:
    function = function.__wrapped__ if function in decorated else function
    traced = Traced(session, label)

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # an enclosing graph takes it in
            return function(*args, **kwargs)
        return traced(function, args, kwargs)

    decorated[compiled] = traced
    return compiled


def _decorate(target: Any, options: Options) -> Any:
    session = Session(options)
    if isinstance(target, nn.Module):
        patch = TracedPatch(session, BY_DECORATOR)
        attach(target, patch)
        if not patch.installed:
            session.fall_back("hooks", f"{type(target).__name__} runs stock: it has a forward that other code replaced")
        return target
    if isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = _decorate_function(target.forward, session, target.__name__)
        return target
    if inspect.ismethod(target):
        return _decorate(target.__func__, options).__get__(target.__self__)
    if inspect.isfunction(target):
        return _decorate_function(target, session, target.__qualname__.split("<locals>.")[-1].removesuffix(".forward"))
    raise OptionError(
        f"sd_npu.compile takes an nn.Module, its class, a forward or a function, not {target!r:.80}. "
        "Options go by keyword, and a pipeline goes to sd_npu.accelerate"
    )


def compile(
    target: Any = ...,
    /,
    *,
    graph: GraphChoice = "auto",
    kernels: KernelChoice = "auto",
    gelu: GeluChoice = "auto",
    verify: bool = True,
    graph_config: Any = None,
    debug: str | os.PathLike[str] | None = None,
    **unknown: Any,
) -> Any:
    """Fuses and compiles a module class, a `forward`, a function or a module. A class or module is changed in place.

    Use it bare, or with the options of `sd_npu.accelerate`: `@sd_npu.compile(graph="ge")`.
    """
    given = {"graph": graph, "kernels": kernels, "gelu": gelu, "verify": verify, "graph_config": graph_config}
    options = Options.without_compile(**given, debug=debug, **unknown)
    refuse_unavailable(options)
    return functools.partial(_decorate, options=options) if target is ... else _decorate(target, options)
