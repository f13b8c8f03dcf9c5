"""A linear layer whose weight waits in host memory, while something smaller does its work on the device."""

import copy
import copyreg
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import UnsupportedError
from . import parts
from .deferred import METADATA, name_of

FREED = "its original weights were freed by sd_npu.free_originals: load the model again"
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}


@dataclass(eq=False)
class Kept:
    """Shared by a layer and its shallow copies."""

    original: nn.Parameter | None
    writes: int = 0


def version_of(x: Tensor | None) -> int:
    return 0 if x is None or x.is_inference() else x._version


class _Weight(Tensor):
    """What `layer.weight` is: it looks like the stock weight, reads as it, and passes writes on. PEFT fuses so."""

    layer: "StandInLinear"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        layer = args[0].layer if args and isinstance(args[0], cls) else None
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if layer is None:
            return cls.__torch_dispatch__(func, types, args, kwargs)
        if name == "data" and func.__name__ == "__set__":
            return None if getattr(args[1], "layer", None) is layer else layer.assign(args[1])
        if name in ("data", "detach", "requires_grad_"):
            return args[0]
        if name in _WRITING or (name.endswith("_") and not name.endswith("__")):
            edited = layer.whole().detach().clone()
            cls.__torch_dispatch__(func, types, (edited, *args[1:]), kwargs)
            layer.assign(edited)
            return args[0]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda x: x.layer.whole().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.layer.whole().detach().__reduce_ex__(protocol)


class StandInLinear(nn.Linear):
    """A stock layer becomes one in place. This class itself sends the weight to the device for each call.

    `state_dict`, `load_state_dict`, `.to` and pickling behave as on the stock layer.
    """

    kept: Kept
    anchor: Tensor  # empty; it has the device and the dtype that the weight would have

    @staticmethod
    def take_weight(layer: nn.Module) -> None:
        # New containers, since shallow copies of the stock layer share the old ones.
        parameters = dict(layer._parameters)
        weight: Any = parameters.pop("weight")
        on_host = weight if weight.is_cpu or weight.is_meta else nn.Parameter(weight.cpu(), weight.requires_grad)
        buffers = {"anchor": weight.detach().new_empty(0)}
        vars(layer).update(_parameters=parameters, _buffers=buffers, _non_persistent_buffers_set={"anchor"})
        vars(layer).update(kept=Kept(on_host))

    def stock_state(self) -> dict[str, Any]:
        """The `__dict__` of the stock layer."""
        weight = self.original()
        if weight.device != self.anchor.device and not weight.is_meta:
            weight = nn.Parameter(weight.to(self.anchor.device), weight.requires_grad)
        state = {name: value for name, value in vars(self).items() if name not in ("kept", "coding")}
        parameters = {"weight": weight} | self._parameters
        return state | {"_parameters": parameters, "_buffers": {}, "_non_persistent_buffers_set": set()}

    def original(self) -> nn.Parameter:
        if self.kept.original is None:
            raise UnsupportedError(f"this int8 layer cannot be changed, as {FREED}")
        return self.kept.original

    def whole(self) -> Tensor:
        return self.original().to(self.anchor.device)

    @property
    def revision(self) -> tuple[int, int]:
        """Changes with the weight, also when that is edited through `state_dict()`."""
        return self.kept.writes, version_of(self.kept.original)

    @torch.no_grad()
    def assign(self, weight: Tensor) -> None:
        original = self.original()
        if weight.shape != original.shape:
            raise UnsupportedError("a layer whose weight is off the device cannot change shape: call sd_npu.restore")
        with torch.inference_mode(original.is_inference()), torch.no_grad():
            original.copy_(weight)
        self.kept.writes += 1

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape, like = (self.out_features, self.in_features), self.anchor
        weight = Tensor._make_wrapper_subclass(_Weight, shape, dtype=like.dtype, device=like.device)
        weight.layer = self
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.assign(value)
        else:
            super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.whole(), self.bias)

    def part(self, table: Callable[["StandInLinear"], Tensor] | None) -> parts.AnyLinear | None:
        """Its form in a fused block, or None if it must be called. `table` has this step's modulations."""
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if (original := self.kept.original) is not None and original.dtype != self.anchor.dtype:
            self.kept.original = nn.Parameter(original.to(self.anchor.dtype), original.requires_grad)
            self.kept.writes += 1
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weight = self.weight if self.kept.original is None else self.kept.original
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

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandInLinear":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg._reconstructor, (nn.Linear, object, None), self.stock_state()  # type: ignore[attr-defined]
