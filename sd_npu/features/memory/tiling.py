"""Makes room for a VAE's encode or decode, and has it work in tiles if the room is still too small."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...models.spatial import pixels_per_latent
from .activations import counted

METHODS = ("encode", "decode")
_TILE_SIZE = re.compile(r"tile_(sample|latent)_(min|stride)_(size|height|width)|tile_sample_min_overlap_(height|width)")
_LEAST_LATENTS = 8  # on a tile's side
_OUTPUT_COPIES = 3  # the tiles, their rows, and the whole


class Tiling(NamedTuple):
    settings: dict[str, Any]  # the VAE's attributes that differ
    activations: int
    pixels: int | None = None  # on a tile's side


def input_first(vae: nn.Module, method: str, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call's arguments with the input first, also if it was given by name."""
    if args:
        return args, kwargs
    own = getattr(type(vae), method)
    own = inspect.getclosurevars(own).nonlocals.get("method", own)  # diffusers 0.40's decorator hides the signature
    bound = inspect.signature(own).bind(vae, **kwargs)
    return bound.args[1:], bound.kwargs


def tilings(vae: Any, method: str, args: Any, kwargs: Any, is_checked: bool) -> Iterator[Tiling]:
    """The ways to make this call, from the VAE's own to its smallest tiles."""
    x, scale = args[0], pixels_per_latent(vae.config)
    if not getattr(vae, "use_tiling", False):
        yield Tiling({}, counted(vae, method, args, kwargs, is_checked)[0])
    if len(x) > 1 and getattr(vae, "use_slicing", None) is False and not vae.use_tiling:
        peak, output = counted(vae, method, (x[:1], *args[1:]), kwargs, is_checked)
        yield Tiling({"use_slicing": True}, peak + 2 * len(x) * output)
    sizes = {name: size for name, size in vars(vae).items() if _TILE_SIZE.fullmatch(name) and isinstance(size, int)}
    pixels = sizes.get("tile_sample_min_height") or sizes.get("tile_sample_min_size")
    is_own = getattr(vae, "use_tiling", False)
    while pixels:
        side = pixels // scale if method == "decode" else pixels
        if is_own or side < max(x.shape[-2:]):
            peak, output = counted(vae, method, (tile := x[..., :side, :side], *args[1:]), kwargs, is_checked)
            settings = {} if is_own else sizes | {"use_tiling": True}
            yield Tiling(
                settings, peak + _OUTPUT_COPIES * output * x.numel() // tile.numel(), None if is_own else pixels
            )
        is_divisible = all(size % (2 * scale if "sample" in name else 2) == 0 for name, size in sizes.items())
        if pixels < 2 * _LEAST_LATENTS * scale or not is_divisible:
            return
        pixels, sizes, is_own = pixels // 2, {name: size // 2 for name, size in sizes.items()}, False


def tiling_within(room: float, ways: Iterator[Tiling]) -> Tiling | None:
    """The first tiling that fits the room, or else the one that needs the least."""
    tried = []
    for tiling in ways:
        if tiling.activations <= room:
            return tiling
        tried.append(tiling)
    return min(tried, key=lambda x: x.activations, default=None)


def key_of(vae: Any, method: str, x: Tensor) -> tuple[Any, ...]:
    """A cache key of all that `tilings` depends on."""
    settings = [(name, x) for name, x in vars(vae).items() if name.startswith(("use_", "tile_"))]
    return id(vae), method, x.shape, x.dtype, *settings


@contextmanager
def set_for_a_call(vae: nn.Module, settings: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(vae)[name] for name in settings}
    try:
        vars(vae).update(settings)
        yield
    finally:
        vars(vae).update(before)


@dataclass(eq=False)
class Budgeted:
    """Replaces a VAE's encode or decode, to hold it to the budget. Copies and pickles have the stock method."""

    vae: nn.Module
    method: str
    around: Callable[..., Any]

    def __post_init__(self) -> None:
        functools.update_wrapper(self, getattr(type(self.vae), self.method).__get__(self.vae), updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.vae, self.method, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return getattr(type(self.vae), self.method).__get__(copy.deepcopy(self.vae, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.vae, self.method)


def budgeting_of(vae: nn.Module) -> Callable[..., Any] | None:
    return method.around if isinstance(method := vars(vae).get("decode"), Budgeted) else None


def replaced_method(vae: nn.Module) -> str | None:
    """One of `METHODS` that other code has wrapped with none of ours beneath it."""
    return next((name for name in METHODS if name in vars(vae) and not _is_budgeted(vars(vae)[name])), None)


def _is_budgeted(method: Any) -> bool:
    return isinstance(inspect.unwrap(method, stop=lambda x: isinstance(x, Budgeted)), Budgeted)


def set_budgeting(vae: nn.Module, around: Callable[..., Any] | None) -> None:
    for name in METHODS:
        if isinstance(vars(vae).get(name), Budgeted):
            del vars(vae)[name]
        if around is not None:
            vars(vae).setdefault(name, Budgeted(vae, name, around))
