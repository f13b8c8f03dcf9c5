"""Image sizes as people give them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from .errors import OptionError

Size = int | str | tuple[int, int]
FPS = 16  # Wan's, for a model that does not tell its own
MAX_SIDE = 8192


def to_size(size: Size) -> tuple[int, int]:
    """(width, height), from 512, "512", "768x512" or (768, 512)."""
    text = "x".join(map(str, size)) if isinstance(size, (tuple, list)) else str(size)
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX*\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*)?", text)
    sides = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not all(0 < side <= MAX_SIDE for side in sides):
        raise OptionError(f"bad size {size!r}: give pixels as 512 or WIDTHxHEIGHT, up to {MAX_SIDE} a side")
    return sides


def to_sizes(sizes: Iterable[Size] | Size) -> list[tuple[int, int]]:
    """The distinct (width, height) pairs of one size or several.

    A bare pair could be one size or two, so it is refused.
    """
    if isinstance(sizes, tuple) and len(sizes) == 2 and all(isinstance(side, int) for side in sizes):
        raise OptionError(f"sizes={sizes} is ambiguous: write [{sizes}] for one size, or {list(sizes)} for two")
    wanted = [
        to_size(size) for size in (sizes if isinstance(sizes, Iterable) and not isinstance(sizes, str) else [sizes])
    ]
    if not wanted:
        raise OptionError("give at least one size")
    return list(dict.fromkeys(wanted))


def require_multiple(size: tuple[int, int], multiple: int) -> None:
    """Raises unless both sides are multiples of `multiple`.

    Pipelines would quietly round the size, or fail after loading.
    """
    if any(side % multiple for side in size):
        width, height = (max(multiple, round(side / multiple) * multiple) for side in size)
        raise OptionError(
            f"bad size {size[0]}x{size[1]}: this model needs multiples of {multiple}; try {width}x{height}"
        )


def size_at(ratio: float, area: float, multiple: int) -> tuple[int, int]:
    """The size nearest to `ratio` (width over height) and `area`, with a ratio of at most 4 to 1."""
    ratio = min(max(ratio, 1 / 4), 4)
    width, height = (max(1, round(math.sqrt(area * x) / multiple)) * multiple for x in (ratio, 1 / ratio))
    return width, height


@dataclass(frozen=True)
class FrameRule:
    """The lengths that a video model generates: a multiple of `step`, plus `offset`, between two limits."""

    step: int
    offset: int = 1
    limits: tuple[float, float] | None = None

    @property
    def lengths(self) -> range:
        least, most = self.limits or (1, 10**9)
        return range(math.ceil(least) + (self.offset - math.ceil(least)) % self.step, int(most) + 1, self.step)

    def at_most(self, frames: int) -> int:
        """The longest valid length up to `frames`, or else the shortest."""
        return self._clamped(frames - (frames - self.offset) % self.step)

    def nearest(self, frames: int) -> int:
        return self._clamped(round((frames - self.offset) / self.step) * self.step + self.offset)

    def require(self, frames: int) -> None:
        """Raises unless `frames` is a valid length. Pipelines would quietly round, or fail after loading."""
        if frames not in self.lengths:
            span = f", from {self.lengths[0]} to {self.lengths[-1]}" if self.limits else ""
            raise OptionError(
                f"cannot make {frames} frames: this model needs a multiple of {self.step}, plus {self.offset}{span}; "
                f"try {self.nearest(frames)}"
            )

    def _clamped(self, frames: int) -> int:
        return min(max(frames, self.lengths[0]), self.lengths[-1])


def require_frames(frames: int, rule: FrameRule | int | None) -> None:
    """Raises unless the model can generate that many frames.

    A number as `rule` is how many frames a video VAE packs into one, after the first. None is a model of still
    images.
    """
    if rule is None:
        raise OptionError.naming("$num_frames is for video models", "num_frames")
    (FrameRule(rule) if isinstance(rule, int) else rule).require(frames)
