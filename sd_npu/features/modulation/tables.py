"""Computes every step's modulation in one pass over the host's weights.

The steps to come are a guess. A step uses a row only if that row was computed from the very embedding that the step
has, and from the weights as they are now. So a wrong guess costs another pass, and never a wrong result. No row serves
a later request, since a narrow edit through `.data` in between would leave no trace.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...blocks.host_linear import HostLinear, HostWeight
from ...interop.schedulers import Loop
from ...runtime.calls import DenoiserCall

Lookup = Callable[[HostLinear], Tensor]  # gives a layer's output for one step
SLOW = "The modulation weights go to the device on every step, which is slow"
_PASSES_KEPT = 4  # each branch of guidance may need its own


def _timesteps_from(timestep: Tensor, loop: Loop) -> list[Tensor]:
    """This timestep and those to come, in whichever of the usual forms the caller gives them to the model."""
    if (place := next((index for index, x in enumerate(loop.planned) if x is timestep), None)) is not None:
        return list(loop.planned[place:])
    scheduled = getattr(loop.scheduler, "timesteps", None)
    if not isinstance(scheduled, Tensor):
        return []
    t, dtype = scheduled.float().to(timestep.device), timestep.dtype
    for form in (t.to(dtype) / 1000, t / 1000, t, t * 1000, (1000 - t) / 1000):
        matches = (form.to(dtype) == timestep.flatten()[0]).tolist()
        if True in matches:
            return [x.expand(timestep.shape) for x in form.to(dtype)[matches.index(True) :]]
    return []


class _Pass:
    def __init__(
        self, config: Hashable, request: Any, embeddings: list[Tensor], activate: Callable[[Tensor], Tensor]
    ) -> None:
        """Sets up a pass for these steps' embeddings, which may differ in their number of rows."""
        self.config, self.request, self.is_finished = config, request, False
        self._steps = [slice(*bounds) for bounds in pairwise([0, *accumulate(map(len, embeddings))])]
        self._embeddings = torch.cat(embeddings).cpu()
        self._activated = torch.cat(list(map(activate, embeddings)))
        self._rows: weakref.WeakKeyDictionary[HostWeight, tuple[Hashable, Tensor, Any]] = weakref.WeakKeyDictionary()

    def find(self, config: Hashable, on_host: Tensor) -> int | None:
        if config != self.config:
            return None
        matches = [torch.equal(self._embeddings[step], on_host) for step in self._steps]
        self.is_finished = self.is_finished or matches[-1]
        return matches.index(True) if True in matches else None

    def row(self, step: int, layer: HostLinear) -> Tensor:
        """That step's output of the layer. The weights pass through the device a layer at a time, in the first step."""
        known = self._rows.get(layer.host)
        if known is None or known[0] != (layer.revision, layer.bias is None):
            rows = HostLinear.forward(layer, self._activated.to(layer.placement.dtype))
            bias = None if layer.bias is None else layer.bias.clone()
            known = self._rows[layer.host] = ((layer.revision, bias is None), rows, bias)
        rows, bias = known[1][self._steps[step]], known[2]
        # No view, for which a graph would be compiled again. An edit of `bias.data` shows nowhere but in its values.
        return rows.clone() if bias is None else rows + (layer.bias - bias).to(rows.dtype)


class ModulationTables:
    def __init__(self, note: Callable[[str], None]) -> None:
        self.passes = 0
        self._note, self._lock = note, threading.Lock()
        self._kept: weakref.WeakKeyDictionary[nn.Module, list[_Pass]] = weakref.WeakKeyDictionary()

    def lookup(
        self,
        call: DenoiserCall,
        embed: Callable[[Tensor], Tensor],
        config: Any,
        embedding: Tensor,
        activate: Callable[[Tensor], Tensor],
    ) -> Lookup:
        """The modulations of the step with this embedding. `embed` gives that of another timestep. It syncs once."""
        model = call.module
        on_host = embedding.cpu()
        request = getattr(call.loop.scheduler, "timesteps", None)  # a new tensor for each
        with self._lock:
            kept = self._kept.get(model, [])
            for known in kept if request is not None else ():
                if known.request is request and (step := known.find(config, on_host)) is not None:
                    return partial(known.row, step)
            fresh = _Pass(config, request, [embedding, *self._to_come(call, embed, embedding)], activate)
            fresh.find(config, on_host)
            self._kept[model] = [fresh, *(x for x in kept if not x.is_finished)][:_PASSES_KEPT]
            self.passes += 1
            return partial(fresh.row, 0)

    def _to_come(self, call: DenoiserCall, embed: Callable[[Tensor], Tensor], embedding: Tensor) -> list[Tensor]:
        timesteps = _timesteps_from(call.timestep, call.loop) if isinstance(call.timestep, Tensor) else []
        if not timesteps:
            why = "no schedule was found (put a hand-written loop in sd_npu.cached_steps)"
        elif not torch.equal(embed(timesteps[0]), embedding):
            why = "other code changes the timestep's embedding"
        else:
            return [embed(x) for x in timesteps[1:]]
        self._note(f"{SLOW}: {why}")
        return []
