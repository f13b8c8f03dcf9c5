"""A linear layer whose weight waits in host memory, while something smaller does its work on the device."""

import copy
import copyreg
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import UnsupportedError
from ..interop.lazy import METADATA, name_of
from . import parts

FREED = "its original weights were freed by sd_npu.free_originals: load the model again"
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_OF_AUTOGRAD = {"grad", "requires_grad", "requires_grad_"}


@dataclass(eq=False)
class HostWeight:
    """The weight on the host. A layer shares this object with its twins."""

    original: nn.Parameter | None
    writes: int = 0
    encoded_revision: tuple[int, int] | None = None  # that which a quantised layer's buffers hold


def _parameter(x: Tensor, like: Tensor, device: Any = None, dtype: torch.dtype | None = None) -> nn.Parameter:
    """A copy of `x`. One that is made during a request must not be an inference tensor ever after."""
    with torch.inference_mode(like.is_inference()), torch.no_grad():
        return nn.Parameter(x.to(device, dtype, copy=True), like.requires_grad)


class _WeightView(Tensor):
    """What `layer.weight` is: it looks like the stock weight, reads as it, and passes writes on. PEFT fuses so."""

    layer: "HostLinear"
    held: Tensor | None = None  # by `.data`, which keeps its values when the layer is given others

    def _is_current(self) -> bool:
        return self.held is None or self.held is self.layer.host.original

    def _read(self) -> Tensor:
        return (self.layer.dense_weight() if self.held is None else self.held.to(self.device)).detach()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if not args or not isinstance(weight := args[0], cls):
            return cls.__torch_dispatch__(func, types, args, kwargs)
        layer = weight.layer
        if name in _OF_AUTOGRAD and weight.held is None and layer.host.original is not None:
            return func(layer.host.original, *args[1:], **kwargs)
        if name == "data" and func.__name__ == "__set__":
            return setattr(layer, "weight", args[1])
        if name in ("data", "detach"):
            data: Any = layer.weight
            data.held = layer.host.original if weight.held is None else weight.held
            return data
        if name == "requires_grad_":
            return weight
        if name in _WRITING or (name.endswith("_") and not name.endswith("__")):
            edited = weight._read().clone()
            cls.__torch_dispatch__(func, types, (edited, *args[1:]), kwargs)
            if weight._is_current():
                layer.assign(edited)
            else:
                weight.held = edited
            return weight
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)


class HostLinear(nn.Linear):
    """A stock layer becomes one in place. This class itself sends the weight to the device for each call.

    `state_dict`, `load_state_dict`, `.to` and pickling behave as on the stock layer.
    """

    host: HostWeight
    placement: Tensor  # empty; it has the device and the dtype that the weight would have
    own_attributes: ClassVar[tuple[str, ...]] = ("host",)  # beyond those of the stock layer

    @staticmethod
    def state_of(layer: nn.Module) -> dict[str, Any]:
        """The `__dict__` that a stock layer, or one of a subclass, would have as a plain `HostLinear`."""
        if isinstance(layer, HostLinear):
            state = layer.stock_attributes() | {"host": layer.host}
            placement = layer.placement
        else:  # new containers, since twins of the stock layer share the old ones
            parameters = dict(layer._parameters)
            weight: Any = parameters.pop("weight")
            on_host = weight if weight.is_cpu or weight.is_meta else _parameter(weight, weight, "cpu")
            state = vars(layer) | {"_parameters": parameters, "host": HostWeight(on_host)}
            placement = weight.detach().new_empty(0)
        return state | {"_buffers": {"placement": placement}, "_non_persistent_buffers_set": {"placement"}}

    @classmethod
    def state_for(cls, layer: "HostLinear") -> dict[str, Any]:
        """The `__dict__` that `layer` would have as one of this class. A subclass may take settings."""
        return vars(layer)

    def settings(self) -> dict[str, Any]:
        """Those with which `state_for` would make this layer again."""
        return {}

    def stock_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self.own_attributes}

    def stock_state(self, stays_on_host: bool = False) -> dict[str, Any]:
        """The `__dict__` of the stock layer."""
        weight = self.original()
        if weight.device != self.placement.device and not weight.is_meta and not stays_on_host:
            weight = _parameter(weight, weight, self.placement.device)
        parameters = {"weight": weight} | self._parameters
        return self.stock_attributes() | {
            "_parameters": parameters,
            "_buffers": {},
            "_non_persistent_buffers_set": set(),
        }

    def original(self) -> nn.Parameter:
        if self.host.original is None:
            raise UnsupportedError(f"this int8 layer cannot be changed, as {FREED}")
        return self.host.original

    def dense_weight(self) -> Tensor:
        return self.original().to(self.placement.device)

    @property
    def revision(self) -> tuple[int, int]:
        """A value that changes with the weight, also when that is edited through `state_dict()`."""
        original = self.host.original
        return self.host.writes, 0 if original is None or original.is_inference() else original._version

    def assign(self, weight: Tensor, in_place: bool = True) -> None:
        original = self.original()
        if weight.shape != original.shape:
            raise UnsupportedError("a layer whose weight is off the device cannot change shape: call sd_npu.restore")
        if in_place:
            with torch.inference_mode(original.is_inference()), torch.no_grad():
                original.copy_(weight)
        else:
            self.host.original = _parameter(weight, original, original.device, original.dtype)
        self.host.writes += 1

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape, like = (self.out_features, self.in_features), self.placement
        weight = Tensor._make_wrapper_subclass(_WeightView, shape, dtype=like.dtype, device=like.device)
        weight.layer = self
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, _WeightView) and value.layer is self and value._is_current()):
            self.assign(value, in_place=False)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.dense_weight(), self.bias)

    def part(self, modulation: Callable[["HostLinear"], Tensor] | None) -> parts.AnyLinear | None:
        """The layer's form in a fused block, or None if it must be called. `modulation` looks up a step's output."""
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        # Layerwise casting would round it to float8 and back on every call, and it is off the device already.
        original, dtype = self.host.original, self.placement.dtype
        if original is not None and original.dtype != dtype and dtype.itemsize > 1:
            self.host.original = _parameter(original, original, dtype=dtype)
            self.host.writes += 1
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weight = self.weight if self.host.original is None else self.host.original
        destination[f"{prefix}weight"] = weight if keep_vars else weight.detach()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if (weight := state_dict.pop(f"{prefix}weight", None)) is not None:
            self.assign(weight)
        elif strict:
            missing.append(f"{prefix}weight")
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HostLinear":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg._reconstructor, (nn.Linear, object, None), self.stock_state()  # type: ignore[attr-defined]
