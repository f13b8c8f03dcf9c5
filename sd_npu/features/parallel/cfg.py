"""CFG parallel: gives the calls of one step, such as the two of classifier-free guidance, to different groups of ranks.

A call returns at once on the ranks that do not own it. The results are shared when the pipeline first computes with
one. A pipeline that does so before its second call gets the same result, but no gain.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...errors import Error
from ...interop.copies import holds_objects
from ...interop.lazy import LazyTensor, name_of
from .mesh import Mesh, all_reduce_max, naming_lost_ranks


class _Future(LazyTensor):
    """An output that another rank may still be computing."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Editing pipelines cut the given image's tokens off the first result, before the second call.
        if name_of(func) == "__getitem__" and type(args[1]) is tuple and all(type(x) is slice for x in args[1]):
            return args[0].then(lambda x: x[args[1]], torch.empty(args[0].shape, device="meta")[args[1]].shape)
        return super().__torch_function__(func, types, args, kwargs)


class CfgParallel:
    def __init__(self, mesh: Mesh, note: Callable[[str], None]) -> None:
        self._group, self._note = mesh.batch, note
        self._outputs: dict[Hashable, Any] = {}  # on the meta device
        self.waiting: list[list[Tensor]] = []  # the tensors of each call that has not been shared yet
        self._lone_calls = 0
        self._failure: Exception | None = None  # of the call that was ours

    def call(self, kind: Hashable, device: torch.device, compute: Callable[[], Any]) -> Any:
        """The output of one call, which the ranks whose turn it is compute.

        Outputs of one `kind` are laid out alike, and all ranks compute the first to see how.
        """
        if kind not in self._outputs:
            output = compute()
            if not holds_objects(output):
                self._outputs[kind] = tree_map_only(Tensor, lambda x: x.to("meta"), output)
            return output
        if len(self.waiting) == self._group.size():
            self._share()
        output = tree_map_only(
            Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), self._outputs[kind]
        )
        tensors = [x for x in tree_leaves(output) if isinstance(x, Tensor)]
        try:
            if len(self.waiting) == self._group.rank():
                computed = [x for x in tree_leaves(compute()) if isinstance(x, Tensor)]
                for buffer, x in zip(tensors, computed, strict=True):
                    buffer.copy_(x.view_as(buffer))
        except Exception as error:  # raised when the others can hear of it, or the ranks would be out of step for good
            self._failure = error
        self.waiting.append(tensors)

        def result(x: Tensor) -> Tensor:
            if any(call is tensors for call in self.waiting):
                self._share()
            return x

        return tree_map_only(Tensor, lambda x: _Future.of(None, x, device, lambda: result(x)), output)

    def _share(self) -> None:
        calls, failure, self.waiting, self._failure = self.waiting, self._failure, [], None
        with naming_lost_ranks(), torch.inference_mode(calls[0][0].is_inference()):
            if all_reduce_max([failure is not None], self._group)[0]:
                raise failure or Error("the other branch of guidance has failed, on another rank")
            for owner, tensors in enumerate(calls):
                for x in tensors:
                    dist.broadcast(x, dist.get_global_rank(self._group, owner), self._group)
        self._lone_calls = self._lone_calls + 1 if len(calls) == 1 else 0
        if self._lone_calls == 2:  # the first step's second call is alone too
            self.nothing_to_split()

    def nothing_to_split(self) -> None:
        self._note(
            f"batch={self._group.size()} had nothing to split: a step was one call for one sample. "
            "Generate several images at once, or give those ranks to ulysses"
        )
