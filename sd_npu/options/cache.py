"""`Cache` and its presets. Free of torch, like the other options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import OptionError
from .checks import check_number

CacheChoice = Literal["quality", "balanced", "fast"]


@dataclass(frozen=True, kw_only=True)
class Cache:
    """How much `accelerate(pipe, cache=...)` may skip.

    Args:
        speedup: The aim: one step in this many is computed.
        dense: The fraction of the steps, from the start, of which none is skipped.
        tolerance: The forecast's relative error above which gaps are shortened, whatever that does to the aim.
        schedule: The steps to compute, from 0, in place of `speedup` and `dense`. `sd-npu tune --calibrate` finds one.
        steps: Those of the request that `schedule` is for. It is stretched to fit any other.
    """

    speedup: float = 2.0
    dense: float = 0.1
    tolerance: float = 0.35
    schedule: Sequence[int] | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in {"speedup": (1, 10), "dense": (0, 1), "tolerance": (0, float("inf"))}.items():
            check_number(f"Cache({name})", getattr(self, name), low, high)
        if (self.schedule is None) != (self.steps is None):
            raise OptionError("Cache takes `schedule` together with `steps`, the number of steps that it is for")
        if self.schedule is not None:
            check_number("Cache(steps)", self.steps, 1, float("inf"))
            given: Any = self.schedule if isinstance(self.schedule, Sequence) else ()
            if not all(type(x) is int and 0 <= x < self.steps for x in given) or 0 not in given:  # type: ignore[operator]
                raise OptionError(f"Cache(schedule={self.schedule!r}) must list steps below {self.steps}, and 0")
            object.__setattr__(self, "schedule", tuple(sorted(set(given))))

    def __repr__(self) -> str:
        unused = ("schedule", "steps") if self.schedule is None else ("speedup", "dense")
        return f"Cache({', '.join(f'{name}={x!r}' for name, x in vars(self).items() if name not in unused)})"


PRESETS: dict[str, Cache] = {
    "quality": Cache(speedup=1.5, tolerance=0.25),
    "balanced": Cache(dense=0.04),
    "fast": Cache(speedup=3.0, dense=0.04, tolerance=0.5),
}
