"""Forecasts one output of a denoiser from its last two, and makes up for what the forecasts missed."""

import math

import torch
from torch import Tensor

from .noise_schedule import NoiseSchedule, lagrange

# A miss this large, relative to the output, is no longer a small correction. Paying it back in full would overshoot,
# and under strong guidance the overshoots grow.
_HALF_TRUSTED = 0.3


def _sample_norms(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).flatten(1).norm(dim=1)


class Forecaster:
    """Forecasts one output of a denoiser from its last two computed values.

    Its weights are Python numbers, so it never syncs. With `holds`, a first output is kept until there are two.
    """

    def __init__(self, schedule: NoiseSchedule, holds: bool = False) -> None:
        self._schedule, self._least = schedule, 1 if holds else 2
        self._steps: list[int] = []
        self._outputs: list[Tensor] = []
        self._skipped: list[tuple[int, float]] = []  # each step, and the reach of its forecast
        self._dtype = torch.float32

    @property
    def can_forecast(self) -> bool:
        return len(self._outputs) >= self._least

    def _reach(self, step: int) -> float:
        return self._schedule.reach(self._steps[0], self._steps[1], step) if len(self._steps) == 2 else 0.0

    def forecast(self, step: int) -> Tensor:
        self._skipped.append((step, reach := self._reach(step)))
        return torch.lerp(self._outputs[0], self._outputs[-1], 1 + reach).to(self._dtype)

    def record(self, output: Tensor, step: int) -> tuple[Tensor, Tensor | None]:
        """Records a computed output, and returns what to hand the scheduler and four figures.

        The first is the relative error that a forecast would have had in the worst sample. The others are the inner
        products of this move and the one before, which `NoiseSchedule.losses` takes.
        """
        # A copy, since a graph may reuse its buffer and a pipeline may write to it.
        exact, stats = output.to(torch.promote_types(output.dtype, torch.float32), copy=True), None
        if self._outputs and exact.numel():
            last, size = self._outputs[-1], _sample_norms(exact).clamp_min(1e-30)
            earlier, reach, stride = last - self._outputs[0], self._reach(step), self._schedule.stride(step)
            errors = _sample_norms((exact - last).sub_(earlier, alpha=reach)) / size
            if self._skipped and stride and math.isfinite(stride):
                debt, pull = self._debt(exact - last, earlier, step), self._schedule.pull(step)
                given, exact = exact, exact.add(debt, alpha=pull)  # as it would have been, had the latent been right
                misses = _sample_norms((exact - last).sub_(earlier, alpha=reach)) / size
                trust = 1 / (1 + (misses / _HALF_TRUSTED) ** 4).view(-1, *[1] * (exact.ndim - 1))
                output = given.addcmul(trust, debt, value=pull + 1 / stride).to(output.dtype)
            moved = exact - last
            products = [(moved * moved).sum(), (moved * earlier).sum(), (earlier * earlier).sum()]
            stats = torch.stack([errors.max(), *products]).float()
        self._steps, self._outputs = [*self._steps[-1:], step], [*self._outputs[-1:], exact]
        self._skipped, self._dtype = [], output.dtype
        return output, stats

    def _debt(self, moved: Tensor, earlier: Tensor, step: int) -> Tensor:
        """What the latent lacks, now that the skipped outputs can be interpolated through a parabola.

        A multistep solver spreads an output over the next few steps, with about the same sum as Euler's.
        """
        schedule, of_moved, of_earlier = self._schedule, 0.0, 0.0
        known = [schedule.levels[x] for x in (*self._steps, step)]
        for skipped, reach in self._skipped:
            weights = lagrange(known, schedule.levels[skipped])
            of_moved += schedule.stride(skipped) * weights[-1]
            of_earlier -= schedule.stride(skipped) * (weights[0] + reach) if len(known) == 3 else 0
        # Part of the move is only the model's answer to that very lack.
        return (moved * of_moved).add_(earlier, alpha=of_earlier) / (1 - schedule.pull(step) * of_moved)
