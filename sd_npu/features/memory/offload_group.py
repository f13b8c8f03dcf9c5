"""An offload group is a module whose weights come and go together: a block, or a text encoder's layer."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...blocks.host_linear import HostLinear
from ...errors import UnsupportedError
from ...interop.copies import PLAIN_TENSORS, descendants
from .packing import aligned
from .weight_shard import SHARDED, WeightShard


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    return (x for x in (*module._parameters.values(), *module._buffers.values()) if x is not None)


def is_movable(x: Tensor) -> bool:
    """Whether a tensor can be moved by copying its memory alone. Another quantiser's may have more inside."""
    return type(x) in PLAIN_TENSORS or type(x).__name__ == "GGUFParameter"


def planned_size(modules: list[nn.Module], planned: Mapping[nn.Module, int]) -> int:
    """The bytes of these modules' own tensors, once the layers in `planned` have weights of those sizes."""
    kept = {x for module in modules for x in ([module.bias] if module in planned else own_tensors(module))}
    sizes = [*(x.nbytes for x in kept if isinstance(x, Tensor)), *(planned[x] for x in modules if x in planned)]
    return sum(map(aligned, sizes))


class OffloadGroup:
    """Tracks the weights of a module that come and go together.

    It stands in the place of the module's `_apply`, so that `.to(card)` names the device and moves nothing.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.device = next(x for inner in descendants(module) for x in own_tensors(inner)).device  # where it runs
        self.tensors: list[Tensor] = []
        self.nbytes = 0
        self.is_resident = False
        self.is_placed = False  # whether its tensors are where `is_resident` says
        self.packed: Tensor | None = None  # the pinned buffer that holds them while they are off a card
        self.shard: WeightShard | None = None
        self._known: list[Any] = []

    def _identities(self) -> list[Any]:
        return [(id(x), x.data_ptr(), x.dtype, x.shape) for x in self.tensors]

    def refresh(self) -> bool:
        """Looks at the module again, and says whether a tensor has come, gone or been replaced: a LoRA's, say."""
        modules = descendants(self.module)
        for layer in modules:
            if isinstance(layer, HostLinear):
                layer.catch_up()
        before = self.tensors  # held, so that no new one has the id of an old one
        self.tensors = list(dict.fromkeys(x for inner in modules for x in own_tensors(inner) if is_movable(x)))
        if len(before) == len(self.tensors) and self._known == self._identities():
            return False
        self.nbytes, self.is_placed, self.packed = sum(aligned(x.nbytes) for x in self.tensors), False, None
        self._known = self._identities()
        return True

    def shard_over(self, process_group: Any) -> None:
        self.shard = WeightShard(self.module, self.tensors, self.device, process_group)

    def placed(self, is_resident: bool, packed: Tensor | None) -> None:
        self.packed = packed
        self.is_resident, self.is_placed, self._known = is_resident, True, self._identities()

    def install(self) -> None:
        # torch_npu's `.to` first calls `cast_weight`, which on older chips moves every linear layer. `id` does nothing.
        vars(self.module).update(_apply=self, cast_weight=id)
        self.is_placed = False

    def remove(self) -> None:
        """Leaves a stock module, with all its weights on its device."""
        if self.shard is not None:
            self.shard.rejoin()
        for name in ("_apply", "cast_weight"):
            vars(self.module).pop(name, None)
        self.packed = self.shard = None
        self.module.to(self.device)

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        def result_for(dtype: torch.dtype) -> Tensor:
            return fn(torch.empty(0, dtype=dtype, device=self.device))

        def staying(x: Tensor) -> Tensor:
            return x.to(result_for(x.dtype).dtype) if is_movable(x) else fn(x)

        device = result_for(torch.uint8).device
        if self.shard is not None:
            if device != self.device or any(result_for(x.dtype).dtype != x.dtype for x in self.shard.tensors):
                raise UnsupportedError(f"this model cannot be moved or cast now, as {SHARDED}")
            return self.module
        type(self.module)._apply(self.module, fn if device.type in ("cpu", "meta") else staying, recurse)
        if device != self.device:
            self.device, self.is_resident, self.is_placed = device, False, False
        return self.module

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Copies as the stock `_apply`: a copy has no budget until it is accelerated itself."""
        return type(self.module)._apply.__get__(copy.deepcopy(self.module, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, "_apply")


def offload_group_of(module: nn.Module) -> OffloadGroup | None:
    return group if isinstance(group := vars(module).get("_apply"), OffloadGroup) else None


def is_sharded(module: nn.Module) -> bool:
    """Whether this rank has only a shard of some weights inside it."""
    return any(group.shard is not None for group in map(offload_group_of, module.modules()) if group)
