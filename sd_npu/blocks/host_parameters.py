"""Shows a weight that waits on the host among a model's parameters, to all but the code that would move it."""

import copy
import inspect
import weakref
from typing import Any

from torch import nn

_ON_THE_WAY = (nn.Module.__module__, "sd_npu.blocks.host_")
# Offloading and compilers must see only what is on the device. So must we.
_HIDDEN_FROM = ("accelerate.", "diffusers.hooks.", "torch._", "torch.export.", "sd_npu.")
# These read a `state_dict` to save it, or for its names and shapes.
_READ_ONLY = (*_HIDDEN_FROM, "diffusers.", "peft.", "transformers.")


def _callers() -> tuple[set[str], str]:
    """The methods of `nn.Module` through which a layer was reached, and the Python module that called those."""
    frame: Any = inspect.currentframe()
    methods = set()
    while (home := frame.f_globals.get("__name__", "")).startswith(_ON_THE_WAY) and frame.f_back is not None:
        methods.add(frame.f_code.co_name)
        frame = frame.f_back
    return methods, home


def caller_may_write() -> bool:
    """Whether the `state_dict` that is being built goes to code which may edit it."""
    return not _callers()[1].startswith(_READ_ONLY)


class HostParameters(dict[str, Any]):
    """A layer's `_parameters`, without its weight, but for a loop over `named_parameters()` or `parameters()`.

    torch builds those from this dictionary's `items`, whichever module they are asked of. Offloading asks
    in the same way, so the caller is the only thing that tells them apart.
    """

    def __init__(self, layer: nn.Module, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self._layer = weakref.ref(layer)

    def items(self) -> Any:
        methods, caller = _callers()
        if "named_parameters" not in methods or caller.startswith(_HIDDEN_FROM) or (layer := self._layer()) is None:
            return super().items()
        weight: Any = layer.weight
        weight._is_param = True  # how torch marks a tensor subclass as an `nn.Parameter`
        return [("weight", weight), *super().items()]

    def __deepcopy__(self, memo: dict[int, Any]) -> "HostParameters":
        layer: Any = self._layer()
        return HostParameters(memo.get(id(layer), layer), copy.deepcopy(dict(self), memo))
