"""What `layer.weight` is while the weight waits on the host: it looks like the stock one, and writes reach it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import UnsupportedError
from ..interop.lazy import METADATA, name_of

_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_VIEWING = {
    *("data", "detach", "__getitem__", "T", "mT", "t", "transpose", "permute", "view", "view_as", "reshape"),
    *("flatten", "unflatten", "squeeze", "unsqueeze", "narrow", "select", "diagonal", "chunk", "split", "unbind"),
}
_OF_AUTOGRAD = {"grad", "requires_grad", "requires_grad_"}


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> list["WeightView"]:
    """The arguments that the function of that name changes. `nn.init` passes its tensor by keyword."""
    is_in_place = name in _WRITING or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    targets = kwargs.get("out"), ([*args, *kwargs.values()][0] if is_in_place else None)
    return [x for x in tree_leaves(targets) if isinstance(x, WeightView)]


class WeightView(Tensor):
    """A tensor on the host, or a view of one, that passes for one on the layer's device."""

    source: Tensor
    before_write: Callable[[], None]  # tells the layer, and raises if it cannot be changed

    @classmethod
    def of(cls, source: Tensor, like: Tensor, before_write: Callable[[], None]) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, source.shape, dtype=like.dtype, device=like.device)
        view.source, view.before_write = source, before_write
        return view

    @property
    def leaf(self) -> Tensor:
        """The tensor that holds the gradient, and whether one is wanted."""
        return self.source

    def read(self) -> Tensor:
        return self.source.to(self.device, self.dtype)

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def as_on_device(x: Tensor) -> Tensor:
            is_view = x.untyped_storage() is self.source.untyped_storage() and x.dtype == self.source.dtype
            return WeightView.of(x, self, self.before_write) if is_view else x.to(self.device)

        args, kwargs = tree_map_only(Tensor, lambda x: x if x.is_meta else x.cpu(), (args, kwargs))
        return tree_map_only(Tensor, as_on_device, func(self.source, *args, **kwargs))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(view := args[0], WeightView):
            if name in _OF_AUTOGRAD:
                result = func(leaf := view.leaf, *args[1:], **kwargs)
                return view if result is leaf else result
            if name == "data" and func.__name__ == "__set__":
                return view._set_data(args[1])
            if name in _VIEWING:
                return view._view(func, args[1:], kwargs)
        if not (written := _written(name, args, kwargs)):
            return cls.__torch_dispatch__(func, types, args, kwargs)
        copies = {id(x): x.read().detach().clone() for x in written}
        args, kwargs = tree_map_only(WeightView, lambda x: copies.get(id(x), x), (args, kwargs))
        result = cls.__torch_dispatch__(func, types, args, kwargs)
        for view in written:
            view.before_write()
            view.source.data.copy_(copies[id(view)].detach())
        return written[0] if result is copies[id(written[0])] else result

    def _set_data(self, values: Tensor) -> None:
        require_shape(values, self.source)
        self.before_write()
        self.source.data = on_host(values).detach().to(self.source.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(WeightView, WeightView.read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.read(), memo)


class FreedWeightView(WeightView):
    """The weight of a quantised layer whose original is gone. It is decoded when read, and cannot be written."""

    _decode: Callable[[], Tensor]

    @classmethod
    def of_decoded(
        cls, shape: tuple[int, int], like: Tensor, decode: Callable[[], Tensor], refuse: Callable[[], None]
    ) -> WeightView:
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        view._decode, view.before_write = decode, refuse
        return view

    @functools.cached_property
    def source(self) -> Tensor:  # type: ignore[override]
        return self._decode()

    @property
    def leaf(self) -> Tensor:
        return torch.empty(0)  # so that freezing a model decodes nothing

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self if name_of(func) in ("data", "detach") else super()._view(func, args, kwargs)


def require_shape(weight: Tensor, original: Tensor) -> None:
    if weight.shape != original.shape:
        raise UnsupportedError("a layer whose weight is off the device cannot change shape: call sd_npu.restore")


def on_host(x: Tensor) -> Tensor:
    """The values of x in host memory, in a tensor that counts its edits as no inference tensor does.

    It is x itself, or shares its memory, wherever that can be.
    """
    x = x.source if isinstance(x, WeightView) else x
    if (x.is_cpu or x.is_meta) and not x.is_inference():
        return x
    needs_gradient = torch.is_grad_enabled() and not isinstance(x, nn.Parameter)
    with torch.inference_mode(False), torch.set_grad_enabled(needs_gradient):
        if x.is_cpu:
            return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        return x.to("meta" if x.is_meta else "cpu", copy=True)
