"""Tells the branches of guidance apart by what the denoiser is given, since pipelines need not label their calls."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves_with_path

from ...executors.calls import DenoiserCall
from ...interop.copies import PLAIN_VALUES
from ...interop.lazy import LazyTensor
from .forecast import Forecaster


def _version(x: Any) -> int:
    return x._version if isinstance(x, Tensor) and not x.is_inference() else 0


class Inputs:
    """One call's arguments. Holding its tensors keeps their addresses from being reused."""

    def __init__(self, call: DenoiserCall) -> None:
        leaves, spec = dict(tree_leaves_with_path(call.arguments)), call.spec
        forms = [
            (path, (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else type(x)) for path, x in leaves.items()
        ]
        self.layout = id(call.module), forms
        names = {path: path[0].key for path in leaves}  # type: ignore[attr-defined]
        self.prompts = {path for path, name in names.items() if name in spec.prompts}
        steady = (path for path, name in names.items() if name not in (*spec.latents, spec.timestep))
        self.values = {path: (leaves[path], _version(leaves[path])) for path in steady}

    def differences(self, later: "Inputs") -> set[Any]:
        """The paths of the values that have changed. It syncs with the host only for tensors that were built anew."""
        changed, rebuilt = set(), {}
        for path, (before, version) in self.values.items():
            now = later.values[path][0]
            if not isinstance(before, Tensor):
                changed |= (
                    {path} if before is not now and not (isinstance(now, PLAIN_VALUES) and now == before) else set()
                )
            elif _version(before) != version:  # edited in place
                changed.add(path)
            elif (before.data_ptr(), before.stride()) != (now.data_ptr(), now.stride()):
                rebuilt[path] = (before != now).any()
        flags = (
            torch.stack([x.to(next(iter(rebuilt.values())).device) for x in rebuilt.values()]).tolist()
            if rebuilt
            else ()
        )
        return changed | {path for path, differs in zip(rebuilt, flags, strict=True) if differs}


class Branch:
    """The calls, one a step, that differ only in what moves with the step. Each output has its own forecaster.

    What moves is learnt from the branch's first two calls: a ControlNet's residuals, say. A prompt never counts as
    moving. So a swapped prompt, or a steady setting that changes, starts a new branch, which is computed.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._is_learning = inputs, True
        self._forecasters: list[Forecaster | None] = []  # None for an output that is None
        self._structure: Any = None

    def continues_with(self, inputs: Inputs) -> bool:
        if inputs.layout != self._inputs.layout:
            return False
        changed = self._inputs.differences(inputs)
        if changed and (not self._is_learning or changed & inputs.prompts):
            return False
        steady = self._inputs.values.keys() - changed
        self._inputs.values, self._is_learning = {path: inputs.values[path] for path in steady}, False
        return True

    @property
    def can_forecast(self) -> bool:
        return any(self._forecasters) and all(x is None or x.can_forecast for x in self._forecasters)

    def forecast(self, level: float, stride: float) -> Any:
        return self._structure.unflatten([x and x.forecast(level, stride) for x in self._forecasters])

    def record(self, output: Any, level: float, stride: float, errors: list[Tensor]) -> Any:
        """What to hand the scheduler for a computed output. The errors of a forecast are added to `errors`."""
        leaves, structure = tree_flatten(output)
        if not all(x is None or (isinstance(x, Tensor) and x.is_floating_point()) for x in leaves):
            self._forecasters = []  # such as a key-value cache, which cannot be forecast
            return output
        if structure != self._structure or [x is None for x in leaves] != [x is None for x in self._forecasters]:
            self._forecasters = [None if x is None else Forecaster() for x in leaves]
            self._structure = structure

        def recorded(forecaster: Any, x: Tensor | None) -> Tensor | None:
            if isinstance(x, LazyTensor):  # other ranks may still be computing it
                return x.then(lambda computed: recorded(forecaster, computed))  # type: ignore[arg-type,return-value]
            if x is None:
                return x
            x, error = forecaster.record(x, level, stride)
            errors.extend([] if error is None else [error])
            return x

        return structure.unflatten(list(map(recorded, self._forecasters, leaves)))
