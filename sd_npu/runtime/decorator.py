"""`@sd_npu.compile`, for a user's own modules and functions."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..errors import OptionError
from ..options import GeluChoice, GraphChoice, KernelChoice, Options
from .patch import BY_DECORATOR, REPLACED_FORWARD, set_patch
from .session import Session, refuse_unavailable
from .traced import Traced, TracedPatch

decorated: "weakref.WeakKeyDictionary[Callable[..., Any], Traced]" = weakref.WeakKeyDictionary()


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
        set_patch(target, patch := TracedPatch(session, BY_DECORATOR, target))
        if not patch.installed:
            session.log.fall_back("hooks", f"{type(target).__name__} runs stock: it {REPLACED_FORWARD}")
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
