"""Runs a pipeline once, with a clock on each step."""

import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from ..devices.choice import synchronize
from ..errors import Error
from ..switching import step_caches


@dataclass(frozen=True)
class Drawing:
    pixels: torch.Tensor  # (frames, channels, height, width) in [0, 1]
    total_s: float
    steps_s: list[float]  # the first includes prompt encoding, and any compiling and checking
    skipped: list[bool]

    @property
    def later_step_s(self) -> float | None:
        average = statistics.fmean if any(self.skipped) else statistics.median
        return average(self.steps_s[1:]) if len(self.steps_s) > 1 else None

    def frames(self) -> list[Image.Image]:
        return [Image.fromarray((frame * 255).round().byte().permute(1, 2, 0).numpy()) for frame in self.pixels]

    def timing(self) -> str:
        later = "" if self.later_step_s is None else f"{1000 * self.later_step_s:.1f} ms a step; "
        return f"{later}first step {self.steps_s[0]:.2f} s; {self.total_s:.2f} s in all"


class _StepClock(tqdm):
    """In place of the pipeline's progress bar, which is the one thing that all pipelines tell of each step."""

    def __init__(self, after_step: Callable[[int, int], None], iterable: Any = None, total: int | None = None) -> None:
        super().__init__(iterable, total=total, disable=True)
        self._after_step = after_step

    def update(self, n: Any = 1) -> None:
        self.n += n
        self._after_step(self.n, int(self.total or self.n))

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self.update()


def _pixels(output: Any) -> torch.Tensor:
    """The first picture or video of a pipeline's output, as (frames, channels, height, width)."""
    first = np.asarray(output[0][0])
    pixels = torch.from_numpy(first).float() / (255 if first.dtype == np.uint8 else 1)
    pixels = pixels.reshape(-1, *pixels.shape[-3:]).permute(0, 3, 1, 2)
    return pixels.expand(-1, 3, -1, -1) if pixels.shape[1] == 1 else pixels


def draw(
    pipe: Any, request: dict[str, Any], seed: int, label: str, on_step: Callable[[int, int], None] | None = None
) -> Drawing:
    """Runs the request. `on_step` is told how many steps are done, and of how many."""
    caches, device, steps, skipped = step_caches(pipe), pipe._execution_device, list[float](), list[bool]()

    def after_step(done: int, total: int) -> None:
        synchronize(device)
        steps.append(time.perf_counter() - start - sum(steps))
        skipped.append(sum(cache.counts["skipped"] for cache in caches) > sum(skipped))
        if on_step is not None:
            on_step(done, total)

    # Noise from the CPU, so that a seed gives the same start on every device.
    settings = {"generator": torch.Generator("cpu").manual_seed(seed), "output_type": "np"}
    settings = {name: value for name, value in settings.items() if name in inspect.signature(pipe.__call__).parameters}
    vars(pipe)["progress_bar"], start = partial(_StepClock, after_step), time.perf_counter()
    try:
        pixels = _pixels(pipe(**request, **settings))
    finally:
        del vars(pipe)["progress_bar"]
    total = time.perf_counter() - start
    if not pixels.isfinite().all():
        raise Error(f"{label} gave a non-finite (black) picture; if this is fp16 overflow, load it in bf16 or fp32")
    return Drawing(pixels, total, steps or [total], skipped or [False])


def side_by_side(left: Drawing, right: Drawing) -> list[Image.Image]:
    frames, channels, height, width = left.pixels.shape
    gap = torch.ones(frames, channels, height, 2 * max(1, width // 128))
    return replace(left, pixels=torch.cat([left.pixels, gap, right.pixels], 3)).frames()
