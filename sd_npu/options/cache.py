"""`Cache` and its presets. Free of torch, like the other options."""

from dataclasses import dataclass
from typing import Literal

from ..errors import OptionError

CacheChoice = Literal["quality", "balanced", "fast"]


@dataclass(frozen=True, kw_only=True)
class Cache:
    """How much `accelerate(pipe, cache=...)` may skip. The defaults are those of "balanced".

    Args:
        speedup: The aim: one step in this many is computed.
        dense: The share of the steps, from the start, of which none is skipped.
        tolerance: The forecast's relative error above which gaps are shortened, whatever that does to the aim.
    """

    speedup: float = 2.0
    dense: float = 0.1
    tolerance: float = 0.35

    def __post_init__(self) -> None:
        for name, (low, high) in {"speedup": (1, 10), "dense": (0, 1), "tolerance": (0, float("inf"))}.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, (int, float)) or not low <= value <= high:
                raise OptionError(f"Cache({name}={value!r}) must be a number from {low} to {high}")


PRESETS: dict[str, Cache] = {
    "quality": Cache(speedup=1.5, tolerance=0.25),
    "balanced": Cache(),
    "fast": Cache(speedup=3.0, tolerance=0.5),
}
