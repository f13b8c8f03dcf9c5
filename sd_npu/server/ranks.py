"""How the first rank keeps the others in step: it hands them each request, and all stop or fail together."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import LostError, one_line

# A rank that has failed waits so long for the others to end the request too. If they do not, they are waiting for it.
PATIENCE_S = 60.0


@contextmanager
def _or_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostError(f"a rank has ended, or is out of step: {one_line(error)}") from error


class WorkerRanks:
    """The messages that keep a server's ranks in step.

    Every rank makes the same calls. The messages go over gloo, so an idle rank keeps no card busy.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # Two groups, so that a rank which has failed is never taken for one that has finished a step.
        self._requests, self._endings = (dist.new_group(None, timedelta(seconds=timeout), "gloo") for _ in range(2))

    def share(self, message: Any = None) -> Any:
        """Returns the first rank's message on every rank.

        All take part, so that the first learns of one that is gone.
        """
        messages = [None] * dist.get_world_size()
        with _or_lost():
            dist.all_gather_object(messages, message, self._requests)
        return messages[0]

    def any(self, is_true: bool) -> bool:
        with _or_lost():
            dist.all_reduce(shared := torch.tensor([is_true], dtype=torch.int32), group=self._requests)
        return bool(shared)

    def end_request(self, has_failed: bool) -> None:
        with _or_lost():
            meeting: Any = dist.all_reduce(torch.zeros(1), group=self._endings, async_op=True)
            meeting.wait(timedelta(seconds=PATIENCE_S if has_failed else self._timeout))
