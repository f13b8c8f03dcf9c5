"""What each lossy setting gains and costs on a user's own model and prompts."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..api import accelerate, report, restore
from ..errors import UnsupportedError
from ..options import Options
from ..options.cache import PRESETS
from ..serving.drawing import draw
from ..switching import switch_cache
from .metrics import psnr, ssim

STOCK, UNCACHED = "stock", "no cache"
# For each name, its `quantize` and its `cache`.
SETTINGS: dict[str, tuple[Any, Any]] = {
    " + ".join(filter(None, (quantize, cache))) or UNCACHED: (quantize, cache)
    for quantize in (None, "int8")
    for cache in (None, *PRESETS)
}


@dataclass(frozen=True)
class Trial:
    name: str
    options: Options | None  # None for stock
    seconds: float  # the median for a prompt, from text to pixels
    speedup: float
    psnr: float  # the mean over the prompts
    worst_psnr: float
    ssim: float
    steps: dict[str, int] | None  # computed and skipped, over all prompts
    stills: list[Tensor]  # for each prompt, its picture or its middle frame


def _with_prompt(request: dict[str, Any], prompt: str | None) -> dict[str, Any]:
    return request if prompt is None else request | {"prompt": prompt}


def _warm_up(
    pipe: Any, options: Options | None, prompts: Sequence[str | None], request: dict[str, Any], seed: int
) -> None:
    if options is not None:
        accelerate(pipe, **vars(options))
    # Prompts of another length may compile once more.
    for prompt in {extreme(prompts, key=lambda x: len(x or "")) for extreme in (min, max)}:
        draw(pipe, _with_prompt(request, prompt) | {"num_inference_steps": 4}, seed, "the warm-up")


def run_trials(
    pipe: Any,
    prompts: Sequence[str | None],
    request: dict[str, Any],
    seed: int,
    base: Options,
    announce: Callable[[str], None],
    remark: Callable[[str], None],
) -> list[Trial]:
    """Draws with stock, then each setting. `announce` is told of each picture, `remark` of what is left out."""
    trials: list[Trial] = []
    stock: list[Tensor] = []
    for name, (quantize, cache) in {STOCK: (None, None), **SETTINGS}.items():
        options = None if name == STOCK else replace(base, quantize=quantize, cache=cache)
        announce(f"{name}: warming up")
        if cache is not None:  # calling accelerate again would compile again
            switch_cache(pipe, cache)
        else:
            try:
                _warm_up(pipe, options, prompts, request, seed)
            except UnsupportedError as error:
                if quantize is None:
                    raise
                remark(f"int8 is left out: {error}")
                break
        times, psnrs, ssims, stills, steps = [], [], [], [], {"computed": 0, "skipped": 0}
        for index, prompt in enumerate(prompts):
            announce(f"{name}: prompt {index + 1} of {len(prompts)}")
            drawing = draw(pipe, _with_prompt(request, prompt), seed + index, name)
            pixels = drawing.pixels
            stock += [pixels] if options is None else []
            times.append(drawing.total_s)
            psnrs.append(psnr(pixels, stock[index]))
            ssims.append(ssim(pixels, stock[index]))
            stills.append(pixels[len(pixels) // 2].clone())
            latest = report(pipe).cache or {}
            steps = {key: count + latest.get(key, 0) for key, count in steps.items()}
        median = statistics.median(times)
        speedup = trials[0].seconds / median if trials else 1.0
        quality = statistics.fmean(psnrs), min(psnrs), statistics.fmean(ssims)
        trials.append(Trial(name, options, median, speedup, *quality, steps if any(steps.values()) else None, stills))
    restore(pipe)
    return trials


def fastest_above(trials: Sequence[Trial], min_psnr: float) -> Trial | None:
    """The fastest trial whose every picture reaches `min_psnr`. A cache that skipped nothing wins only by noise."""
    useful = [
        x for x in trials if x.options is not None and (x.options.cache is None or (x.steps or {}).get("skipped"))
    ]
    return min((x for x in useful if x.worst_psnr >= min_psnr), key=lambda x: x.seconds, default=None)
