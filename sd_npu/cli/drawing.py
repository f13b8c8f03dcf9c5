"""Runs a pipeline once, with progress bars and a clock on each step."""

import statistics
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from PIL import Image
from rich.progress import Progress

from ..api import report
from ..devices.choice import synchronize
from ..errors import Error


@dataclass(frozen=True)
class Drawing:
    pixels: torch.Tensor  # (frames, height, width, 3) in [0, 1]
    total_s: float
    first_step_s: float  # with prompt encoding, and any compiling and checking
    later_step_s: float | None  # the median; with steps skipped, the mean

    def frames(self) -> list[Image.Image]:
        return [Image.fromarray((frame * 255).round().byte().numpy()) for frame in self.pixels]

    def timing(self) -> str:
        later = "" if self.later_step_s is None else f"{1000 * self.later_step_s:.1f} ms a step; "
        return f"{later}first step {self.first_step_s:.2f} s; {self.total_s:.2f} s in all"


def draw(pipe: Any, request: dict[str, Any], seed: int, bars: Progress, label: str, first_step: str) -> Drawing:
    starting = bars.add_task(f"{label}: {first_step}", total=None)
    stepping = bars.add_task(f"{label}: steps", total=None, start=False)
    clock = [time.perf_counter()]

    def after_step(pipe: Any, index: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        synchronize(pipe._execution_device)
        clock.append(time.perf_counter())
        bars.update(starting, total=1, completed=1)
        bars.start_task(stepping)
        bars.update(stepping, total=pipe.num_timesteps, completed=index + 1)
        return {}

    # Noise from the CPU, so that a seed gives the same start on every device.
    generator = torch.Generator("cpu").manual_seed(seed)
    output = pipe(**request, generator=generator, output_type="pt", callback_on_step_end=after_step)[0][0]
    pixels = output.cpu().float().reshape(-1, *output.shape[-3:]).permute(0, 2, 3, 1)
    total = time.perf_counter() - clock[0]
    if not pixels.isfinite().all():
        raise Error(f"{label} gave a non-finite (black) picture; if this is fp16 overflow, use --dtype bf16 or fp32")
    first, *later = (end - start for start, end in pairwise(clock))
    average = statistics.fmean if report(pipe).cache else statistics.median
    return Drawing(pixels, total, first, average(later) if later else None)


def side_by_side(left: Drawing, right: Drawing) -> list[Image.Image]:
    frames, height, width, _ = left.pixels.shape
    gap = torch.ones(frames, height, 2 * max(1, width // 128), 3)
    return replace(left, pixels=torch.cat([left.pixels, gap, right.pixels], 2)).frames()
