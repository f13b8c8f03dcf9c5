"""Lets a dispatch mode, such as a FLOP counter, see the operators of a graph. Dynamo would run stock under one."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

_set_aside: ContextVar[Sequence[TorchDispatchMode]] = ContextVar("sd_npu_modes", default=())
# The base class's own, since a mode may start afresh when it is entered.
_push, _pop = TorchDispatchMode.__enter__, lambda mode: TorchDispatchMode.__exit__(mode, None, None, None)


def without_modes(run: Callable[[], Any]) -> Any:
    if not torch._C._len_torch_dispatch_stack():
        return run()
    modes = [mode for mode in _get_current_dispatch_mode_stack() if not mode.is_infra_mode()]
    with ExitStack() as stack:
        for mode in reversed(modes):
            _pop(mode)
            stack.callback(_push, mode)
        stack.callback(_set_aside.reset, _set_aside.set(modes))
        return run()


def with_modes(run: Callable[[], Any]) -> Any:
    """Calls `run` under the dispatch modes that an enclosing `without_modes` has set aside."""
    if not (modes := _set_aside.get()):
        return run()
    with ExitStack() as stack:
        for mode in modes:
            stack.callback(_pop, _push(mode))
        stack.callback(_set_aside.reset, _set_aside.set(()))
        return run()
