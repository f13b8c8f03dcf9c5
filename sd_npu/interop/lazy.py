"""Tensors that are built only when somebody computes with them.

They let our code pass a cheaper form through diffusers' own: a real RoPE table for a complex one, a few distinct rows
for many, one rank's piece of a stream, a result that another rank is computing, or a norm that may fuse with its SiLU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

METADATA = {"shape", "ndim", "dtype", "device", "size", "dim", "numel", "is_complex", "is_floating_point", "is_meta"}
METADATA |= {"nelement", "element_size", "itemsize", "nbytes"}


def name_of(func: Any) -> str:
    """The name of a function or a property that reaches `__torch_function__`."""
    return getattr(func.__self__, "__name__", "") if func.__name__ in ("__get__", "__set__") else func.__name__


@dataclass
class Rows:
    """A (batch, tokens, ...) tensor, as its few distinct rows and each token's row number."""

    rows: Tensor
    index: Tensor

    def unflatten(self, dim: int, sizes: tuple[int, ...]) -> "Rows":
        return Rows(self.rows.unflatten(dim - 1, sizes), self.index)

    def expand(self) -> Tensor:
        return F.embedding(self.index, self.rows.flatten(1)).unflatten(2, self.rows.shape[1:])


class LazyTensor(Tensor):
    """A tensor that is built only once something computes with it: a hook, a processor, a stock block."""

    compact: Any
    _build: Callable[[], Tensor]

    @classmethod
    def of(cls, compact: Any, like: Tensor, device: torch.device, build: Callable[[], Tensor]) -> "LazyTensor":
        lazy = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        lazy.compact, lazy._build = compact, build
        return lazy

    @classmethod
    def of_rows(cls, rows: Rows) -> "LazyTensor":
        like = rows.rows[0].expand(*rows.index.shape, *rows.rows.shape[1:])
        return cls.of(rows, like, like.device, rows.expand)

    def then(self, function: Callable[[Tensor], Tensor], shape: torch.Size | None = None) -> "LazyTensor":
        """A lazy tensor that is `function` of this one."""
        like = torch.empty(self.shape if shape is None else shape, dtype=self.dtype, device="meta")
        return self.of(None, like, self.device, lambda: function(self.materialized))

    @functools.cached_property
    def materialized(self) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():  # so that it counts writes
            return self._build().clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name_of(func) in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (
            func is Tensor.unflatten
            and isinstance(rows := compact_form(args[0]), Rows)
            and len(args) == 3
            and args[1] > 1
        ):
            return cls.of_rows(rows.unflatten(*args[1:]))
        if func is Tensor.to and isinstance(args[0], cls) and len(args) == 2 and _is_on(args[0], args[1]):
            return args[0]  # offload hooks move every argument
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*materialize(args), **materialize(kwargs or {}))


def _is_on(x: Tensor, where: Any) -> bool:
    device = torch.device(where) if isinstance(where, (str, torch.device)) else None
    return device is not None and device.type == x.device.type and device.index in (None, x.device.index)


def materialize(tree: Any) -> Any:
    """The tree with real tensors in place of lazy ones. One with none is returned as it is."""
    has_any = any(isinstance(leaf, LazyTensor) for leaf in tree_leaves(tree))
    return tree_map_only(LazyTensor, lambda x: x.materialized, tree) if has_any else tree


def compact_form(x: Any) -> Any:
    """A lazy tensor's compact form, or the real tensor if a hook has written to that. Any other x is unchanged."""
    if not isinstance(x, LazyTensor):
        return x
    return x.materialized if "materialized" in vars(x) and x.materialized._version else x.compact
