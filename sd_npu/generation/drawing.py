"""Runs a pipeline once, with a clock on each step."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from ..devices.choice import synchronize
from ..errors import Error
from ..patching.switches import skipped_so_far


@dataclass(frozen=True)
class Drawing:
    pixels: torch.Tensor  # (frames, 3, height, width) in [0, 1]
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


def draw(
    pipe: Any, request: dict[str, Any], seed: int, label: str, on_step: Callable[[int, int], None] | None = None
) -> Drawing:
    """`on_step` is told how many steps are done, and of how many."""
    start, steps, skipped = time.perf_counter(), list[float](), list[bool]()

    def after_step(pipe: Any, index: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        synchronize(pipe._execution_device)
        steps.append(time.perf_counter() - start - sum(steps))
        skipped.append(skipped_so_far(pipe) > sum(skipped))
        if on_step is not None:
            on_step(index + 1, pipe.num_timesteps)
        return {}

    # Noise from the CPU, so that a seed gives the same start on every device.
    generator = torch.Generator("cpu").manual_seed(seed)
    output = pipe(**request, generator=generator, output_type="pt", callback_on_step_end=after_step)[0][0]
    pixels = output.cpu().float().reshape(-1, *output.shape[-3:])
    total = time.perf_counter() - start
    if not pixels.isfinite().all():
        raise Error(f"{label} gave a non-finite (black) picture; if this is fp16 overflow, load it in bf16 or fp32")
    return Drawing(pixels, total, steps, skipped)


def side_by_side(left: Drawing, right: Drawing) -> list[Image.Image]:
    frames, _, height, width = left.pixels.shape
    gap = torch.ones(frames, 3, height, 2 * max(1, width // 128))
    return replace(left, pixels=torch.cat([left.pixels, gap, right.pixels], 3)).frames()
