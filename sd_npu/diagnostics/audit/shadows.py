"""Real values for the small meta tensors that have them: token ids, masks, timesteps.

Pipelines branch on those, so with their values a whole pipeline runs on meta tensors as it would on a card.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

_LARGEST = 1 << 19


def tensors_of(*trees: Any) -> list[Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


def _memory(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class Shadows:
    def __init__(self) -> None:
        self._values: Any = WeakIdKeyDictionary()

    def knows(self, *trees: Any) -> bool:
        return all(not x.is_meta or x in self._values for x in tensors_of(*trees))

    def on_cpu(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Runs `operator` on the CPU, on the real values of its meta inputs.

        A value that is not known is taken as all ones: no mask hides anything, and no check for zero fails.
        """

        def real(x: Any) -> Any:
            if isinstance(x, Tensor) and x.is_meta:
                return self._values[x] if x in self._values else torch.ones((), dtype=x.dtype).expand(x.shape)
            return torch.device("cpu") if isinstance(x, torch.device) else x

        return operator(*tree_map(real, args), **tree_map(real, kwargs))

    def remember(self, outputs: Any, values: Any) -> None:
        for output, value in zip(tensors_of(outputs), tensors_of(values), strict=True):
            if output.is_meta:
                self._values[output] = value

    def follow(self, operator: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        """Updates the known values after `operator` has run on meta tensors."""
        results = [x for x in tensors_of(outputs) if x.is_meta]
        is_noise = torch.Tag.nondeterministic_seeded in operator.tags or "empty" in operator.__name__
        if results and not is_noise and self.knows(args, kwargs) and all(x.numel() <= _LARGEST for x in results):
            try:
                return self.remember(outputs, self.on_cpu(operator, args, kwargs))
            except (RuntimeError, IndexError):  # the CPU has no such kernel
                pass
        if operator._schema.is_mutable and (written := {_memory(x) for x in results if x in self._values}):
            for x in [x for x in self._values if _memory(x) in written]:
                del self._values[x]
        return None
