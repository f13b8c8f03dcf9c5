"""Keeps complex and float64 tables off an NPU while a model's own code prepares its blocks' inputs.

That code gets lazy tensors. They take the few operators that go into a RoPE table, and become real for any other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from .lazy import METADATA, LazyTensor, compact_form, name_of

_MOVES = {"__getitem__", "cat", "split", "pad_sequence", "unsqueeze", "to", "contiguous"}
_FACTORIES = (torch.arange, torch.linspace)


def _device_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    """Where `x.to(...)` goes, if that is all it says."""
    given = [*args[1:], *kwargs.values()]
    return torch.device(given[0]) if len(given) == 1 and isinstance(given[0], (str, torch.device)) else None


def _leaves_the_last_axis(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the call does to real pairs what it does to complex numbers."""
    if name == "__getitem__":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_plain = all(isinstance(x, (slice, int)) or (isinstance(x, Tensor) and x.dtype != torch.bool) for x in index)
        return is_plain and len(index) < args[0].ndim
    if name == "split":
        return (args[2] if len(args) > 2 else kwargs.get("dim", 0)) % args[0].ndim < args[0].ndim - 1
    if name == "unsqueeze":
        return len(args) == 2 and args[1] % (args[0].ndim + 1) < args[0].ndim
    if name == "pad_sequence":
        return args[0][0].ndim > 1 and len(args) > 2 and args[2] == 0
    return name != "to" or _device_in(args, kwargs) is not None


class RealPairs(LazyTensor):
    """A complex tensor, held as real and imaginary parts that take turns along the last axis."""

    @classmethod
    def of_real(cls, real: Tensor) -> Tensor:
        like: Any = SimpleNamespace(shape=(*real.shape[:-1], real.shape[-1] // 2), dtype=torch.complex64)
        return cls.of(real, like, real.device, lambda: as_complex(real.contiguous()))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        tables = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and name in _MOVES and x.is_complex()]
        are_pairs = all(isinstance(x, cls) and compact_form(x) is x.compact for x in tables)
        if not (tables and are_pairs and _leaves_the_last_axis(name, args, kwargs)):
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = tree_map_only(cls, compact_form, (args, kwargs))
        return tree_map_only(Tensor, cls.of_real, func(*args, **kwargs))


def as_complex(real: Tensor) -> Tensor:
    return torch.view_as_complex(real.unflatten(-1, (-1, 2)))


class OnHost(LazyTensor):
    """A float64 tensor that stays on the host for as long as it meets only numbers and others of its kind."""

    @classmethod
    def placed(cls, x: Tensor, device: torch.device) -> Tensor:
        return cls.of(x, x, device, lambda: x.to(device)) if x.dtype == torch.float64 else x.to(device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, leaves = name_of(func), kwargs or {}, tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, (Tensor, torch.device, str))]
        is_pure = not (name in METADATA or name.startswith(("__i", "__set")) or (name.endswith("_") and name[0] != "_"))
        if not (is_pure and all(isinstance(x, cls) and compact_form(x) is x.compact for x in tensors)):
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = tree_map_only(cls, compact_form, (args, kwargs))
        return tree_map_only(Tensor, lambda x: cls.placed(x, tensors[0].device), func(*args, **kwargs))  # type: ignore[union-attr]


def _is_complex_table(x: Tensor) -> bool:
    is_on_host = not isinstance(x, LazyTensor) and x.device.type == "cpu"
    return is_on_host and x.dtype == torch.complex64 and x.ndim > 0 and not x.requires_grad


class _LazyTables(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and _is_complex_table(args[0]) and (device := _device_in(args, kwargs)):
            return RealPairs.of_real(torch.view_as_real(args[0].resolve_conj()).flatten(-2).to(device))
        is_float64 = func in _FACTORIES and kwargs.get("dtype") == torch.float64
        if is_float64 and (wanted := torch.device(kwargs.get("device") or "cpu")).type == "npu":
            return OnHost.placed(func(*args, **kwargs | {"device": "cpu"}), wanted)
        return func(*args, **kwargs)


def stop_catching_tables() -> None:
    """Ends `catching_tables`, as the first block does.

    A graph would be traced through the mode, and every operator would pay for it.
    """
    if isinstance(mode := _get_current_function_mode(), _LazyTables):
        mode.__exit__(None, None, None)


@contextmanager
def catching_tables() -> Iterator[None]:
    _LazyTables().__enter__()
    try:
        yield
    finally:
        stop_catching_tables()
