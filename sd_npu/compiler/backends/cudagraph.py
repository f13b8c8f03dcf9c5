"""Replays a small compiled graph as a CUDA graph, at the shapes where `warm_up` has found that faster.

A replay launches the same kernels, so a timing decides the speed here, and never the result.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ...devices.runtime import current_card, require_alive, seconds_of
from ...errors import one_line

MOST_CAPTURES = 512  # of one graph: there is one for each block and shape
_MOST_VALUES = 1 << 24  # in the inputs that are copied. A larger step keeps the device busy anyway
_LEAD, _ROUNDS, _CALLS = 0.9, 3, 4
Outputs = Sequence[Tensor]


def can_capture(graph: GraphModule) -> bool:
    """Whether a replay would do all that the graph does. An operator that runs Python or a collective rules it out."""
    namespaces = {str(node.target).partition(".")[0] for node in graph.graph.nodes if node.op == "call_function"}
    return namespaces.isdisjoint({"sd_npu", "_c10d_functional", "c10d", "c10d_functional"})


def capture(run: Callable[[], Outputs], pool: Any) -> tuple[Callable[[], None], Outputs, Any]:
    """Records the launches of `run`. Returns what replays them, the tensors that a replay writes, and their pool."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, capture_error_mode="thread_local"):
        outputs = run()
    return graph.replay, outputs, graph.pool()


def _is_copied(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, nn.Parameter)


def _form(x: Any) -> Hashable:
    return (x.shape, x.stride(), x.device) if isinstance(x, Tensor) else x


class Replays:
    """A compiled graph with its captures. Weights are read where they lie, and other inputs are copied to buffers."""

    def __init__(
        self, compiled: Callable[..., Outputs], device: torch.device, may_time: Callable[[], bool], notes: list[str]
    ) -> None:
        self._compiled, self._device, self._may_time, self._notes = compiled, device, may_time, notes
        self._buffers: dict[Hashable, list[Tensor] | None] = {}  # by the inputs' forms. None where a replay has lost
        self._captures: dict[Hashable, tuple[Callable[[], None], Outputs]] = {}
        self._pool: Any = None

    def __call__(self, *inputs: Any) -> Outputs:
        if not self._buffers and not self._may_time():
            return self._compiled(*inputs)
        if (forms := tuple(map(_form, inputs))) not in self._buffers and self._may_time():
            self._buffers[forms] = self._buffers_if_faster(forms, inputs)
        buffers = self._buffers.get(forms)
        return self._compiled(*inputs) if buffers is None else self._replay(forms, buffers, inputs)

    def _replay(self, forms: Hashable, buffers: list[Tensor], inputs: Sequence[Any]) -> Outputs:
        key = forms, tuple([x.data_ptr() for x in inputs if isinstance(x, nn.Parameter)])
        if key not in self._captures:
            if len(self._captures) >= MOST_CAPTURES:
                return self._compiled(*inputs)
            remaining = iter(buffers)
            fixed = [next(remaining) if _is_copied(x) else x for x in inputs]
            with current_card(self._device):
                replay, outputs, self._pool = capture(partial(self._compiled, *fixed), self._pool)
            self._captures[key] = replay, outputs
        replay, outputs = self._captures[key]
        torch._foreach_copy_(buffers, list(filter(_is_copied, inputs)))
        replay()
        return [x.clone() for x in outputs]  # the next replay may overwrite them

    def _buffers_if_faster(self, forms: Hashable, inputs: Sequence[Any]) -> list[Tensor] | None:
        """The buffers of a replay that gives the same bits and is clearly faster. None if it is not."""
        copied = list(filter(_is_copied, inputs))
        if sum(x.numel() for x in copied) > _MOST_VALUES or any(x.device != self._device for x in copied):
            return None
        with torch.inference_mode(False):  # or a call outside that mode could not fill them
            buffers = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in copied]
        runs = partial(self._compiled, *inputs), partial(self._replay, forms, buffers, inputs)
        wanted = runs[0]()  # first, since Triton tunes its kernels in their first call
        try:
            problem = None if all(map(torch.equal, wanted, runs[1]())) else "it gave another result"
        except (RuntimeError, TypeError, AttributeError) as error:
            require_alive(self._device)
            problem = one_line(error)
        if problem is None:
            plain, replayed = (min(self._seconds(run) for _ in range(_ROUNDS)) for run in runs)
            times = f"Measured here: {1000 * replayed:.2f} ms with it, {1000 * plain:.2f} ms without"
            if replayed < _LEAD * plain:
                self._notes.append(f"a CUDA graph is kept. {times}")
                return buffers
            problem = f"it is no faster. {times}"
        self._notes.append(f"no CUDA graph is kept, because {problem}")
        self._captures = {key: x for key, x in self._captures.items() if key[0] != forms}  # type: ignore[index]
        self._pool = self._pool if self._captures else None  # a pool ends with its last graph
        return None

    def _seconds(self, run: Callable[[], Any]) -> float:
        """The time of one call among several, so that the host can run ahead as it does in a step."""
        return seconds_of(lambda: [run() for _ in range(_CALLS)], self._device) / _CALLS
