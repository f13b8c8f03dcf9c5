"""torch_npu's task queue, after a launch has failed on its thread (`NPUQueue.cpp`).

The error is raised once. From then on each operator is skipped without a word, so its result is whatever the
allocator's block held before. Reading a scalar is a direct copy, and still works.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class TaskQueue:
    def __init__(self):
        self.is_dead, self._failure, self._blocks = False, None, {}

    def fail_at(self, operator, error=None):
        """The next launch of an operator with this in its name fails."""
        self._failure = operator, error or RuntimeError("The Inner error is reported as above. ERR00100")

    @contextmanager
    def running(self):
        """This thread's operators go through the queue."""
        with _Launches(self):
            yield self

    def launch(self, operator, args, kwargs):
        if self._failure and self._failure[0] in operator.name():
            (_, error), self._failure, self.is_dead = self._failure, None, True
            raise error
        if operator.is_view or (self.is_dead and operator._schema.is_mutable):
            return operator(*args, **kwargs) if operator.is_view else args[0]
        return tree_map_only(torch.Tensor, self._memory_of, operator(*args, **kwargs))

    def _memory_of(self, result):
        # The CPU is both host and card here. Positions and token ids, which are int64 or bool, count as the host's.
        if result.is_meta or result.dtype in (torch.int64, torch.bool):
            return result
        if not self.is_dead:
            self._blocks[result.shape, result.dtype] = result.detach().clone()
            return result
        return result.copy_(self._blocks.get((result.shape, result.dtype), 0))


class _Launches(TorchDispatchMode):
    def __init__(self, queue):
        super().__init__()
        self.queue = queue

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.queue.launch(func, args, kwargs or {})
