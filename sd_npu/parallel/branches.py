"""Gives the calls of one step, such as the two of classifier-free guidance, to different groups of ranks.

A call returns at once on the ranks that do not own it. The results are shared when the pipeline first computes with
one. A pipeline that does so before its second call gets the same result, but no gain.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import Error
from ..families.deferred import Deferred, name_of
from .mesh import Mesh, largest, naming_lost_ranks


class _Promised(Deferred):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Editing pipelines cut the given picture's tokens off the first result, before the second call.
        if name_of(func) == "__getitem__" and type(args[1]) is tuple and all(type(x) is slice for x in args[1]):
            return args[0].then(lambda x: x[args[1]], torch.empty(args[0].shape, device="meta")[args[1]].shape)
        return super().__torch_function__(func, types, args, kwargs)


class Branches:
    def __init__(self, mesh: Mesh, note: Callable[[str], None]) -> None:
        self._group, self._note = mesh.batch, note
        self._outputs: dict[Hashable, Tensor] = {}  # on the meta device
        self.waiting: list[Tensor] = []
        self._lone_calls = 0
        self._failure: Exception | None = None  # of the call that was ours

    def call(self, kind: Hashable, device: torch.device, compute: Callable[[], Tensor]) -> Tensor:
        """Calls of one `kind` give results of one shape. All ranks compute the first, which shows that shape."""
        if kind not in self._outputs:
            output = compute()
            self._outputs[kind] = output.to("meta")
            return output
        if len(self.waiting) == self._group.size():
            self._share()
        like, is_ours = self._outputs[kind], len(self.waiting) == self._group.rank()
        output = torch.empty(like.shape, dtype=like.dtype, device=device)
        try:
            output = compute().contiguous() if is_ours else output
        except Exception as error:  # raised when the others can hear of it, or the ranks would be out of step for good
            self._failure = error
        self.waiting.append(output)

        def result() -> Tensor:
            if any(x is output for x in self.waiting):
                self._share()
            return output

        return _Promised.of(None, like, device, result)

    def _share(self) -> None:
        outputs, failure, self.waiting, self._failure = self.waiting, self._failure, [], None
        with naming_lost_ranks(), torch.inference_mode(outputs[0].is_inference()):
            if largest([failure is not None], self._group)[0]:
                raise failure or Error("the other branch of guidance has failed, on another rank")
            for owner, output in enumerate(outputs):
                dist.broadcast(output, dist.get_global_rank(self._group, owner), self._group)
        self._lone_calls = self._lone_calls + 1 if len(outputs) == 1 else 0
        if self._lone_calls == 2:  # the first step's second call is alone too
            self.nothing_to_split()

    def nothing_to_split(self) -> None:
        self._note(
            f"batch={self._group.size()} had nothing to split: a step was one call for one sample. "
            "Give those ranks to ulysses"
        )
