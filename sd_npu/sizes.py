"""Picture sizes as people give them."""

import re
from collections.abc import Iterable

from .errors import OptionError

Size = int | str | tuple[int, int]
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
    """A bare pair could be one size or two, so it is refused."""
    if isinstance(sizes, tuple) and len(sizes) == 2 and all(isinstance(side, int) for side in sizes):
        raise OptionError(f"sizes={sizes} is ambiguous: write [{sizes}] for one size, or {list(sizes)} for two")
    wanted = [
        to_size(size) for size in (sizes if isinstance(sizes, Iterable) and not isinstance(sizes, str) else [sizes])
    ]
    if not wanted:
        raise OptionError("give at least one size")
    return list(dict.fromkeys(wanted))


def require_multiple(size: tuple[int, int], multiple: int) -> None:
    """Pipelines would quietly round the size, or fail after loading."""
    if any(side % multiple for side in size):
        width, height = (max(multiple, round(side / multiple) * multiple) for side in size)
        raise OptionError(
            f"bad size {size[0]}x{size[1]}: this model needs multiples of {multiple}; try {width}x{height}"
        )


def require_frames(frames: int, multiple: int | None) -> None:
    """`multiple` is how many frames a video VAE packs into one, after the first. Pipelines would quietly round."""
    if multiple is None:
        raise OptionError("--frames is for video models")
    if frames % multiple != 1 % multiple:
        nearest = round((frames - 1) / multiple) * multiple + 1
        raise OptionError(
            f"cannot draw {frames} frames: this model needs a multiple of {multiple}, plus 1; try {nearest}"
        )
