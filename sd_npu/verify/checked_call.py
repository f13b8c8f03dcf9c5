"""How the code that runs a module describes one call to its fallback chain."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..devices.runtime import require_alive
from ..errors import GraphError, is_out_of_memory, one_line
from .compare import Reference
from .coverage import Shapes

Run = Callable[[Any, Any], Any]  # takes a kernel table, and a graph or None
AllReduceMax = Callable[[list[float]], list[float]]  # gives the largest of each value over the ranks


class CallKey(NamedTuple):
    """What decides whether a call is due a check, and which graph serves it."""

    module: Hashable = None
    case: Hashable = None  # calls of another case take other kernels, and are checked apart
    shapes: Shapes = ()  # of its activations, which on ranks are the same on all
    scalars: Hashable = ()  # whatever else a static graph is compiled for


@dataclass
class CheckedCall:
    """One call of a module, and what to compare it with."""

    run: Run
    stock: Callable[[], Any]  # the call on the last level
    # Stock's result, then plain torch's for where stock cannot run. Empty if there are no kernels to check.
    references: Sequence[Callable[[], Reference]]
    key: CallKey = field(default_factory=CallKey)
    dry_run: Run | None = None  # what the check runs, if `run` would be noticed or takes other ranks
    graph_reference: Callable[[], Reference] | None = None  # the uncompiled result, if the graph is compared with that
    all_reduce_max: AllReduceMax | None = None  # on several ranks
    compile: Callable[[Any], None] | None = None  # compiles a static graph, if its first call would not

    @property
    def run_again(self) -> Run:
        """The call, as it may be repeated for timing. On ranks that is the real one, with its collectives."""
        return self.run if self.all_reduce_max else self.dry_run or self.run

    def on_any_rank(self, *flags: bool) -> list[bool]:
        return list(flags) if self.all_reduce_max is None else [bool(x) for x in self.all_reduce_max(list(flags))]


def attempt(run: Callable[[], Any], device: torch.device | None) -> tuple[Any, str | None]:
    """Calls `run`, and returns (result, None) or (None, why it failed).

    Running out of memory says nothing of a path, so that is raised. So is `LostError`, if the failure has left
    `device` unable to compute. None stands for a device whose tensors have no values.
    """
    try:
        return run(), None
    except Exception as error:
        if device is not None:
            require_alive(device)
        if is_out_of_memory(error):
            raise
        how = "compiling failed" if isinstance(error, GraphError) else f"it raised {type(error).__name__}"
        return None, f"{how}: {one_line(error)}"
