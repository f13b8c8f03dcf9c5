"""Forecasts one output of a denoiser, as a function of the noise level."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# A miss this large, relative to the output, means that the model is pulling the latent back from a bad forecast. Paying
# that back in full would overshoot, and under strong guidance the overshoots grow.
_HALF_TRUSTED = 0.4


def _weights(known: Sequence[float], level: float) -> list[float]:
    """Lagrange's weights: the polynomial through values at `known` is their sum with these."""
    return [math.prod((level - other) / (own - other) for other in known if other != own) for own in known]


def _blend(outputs: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    total = outputs[0] * weights[0]
    for output, weight in zip(outputs[1:], weights[1:], strict=True):
        total.add_(output, alpha=weight)
    return total


def _sample_norms(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).flatten(1).norm(dim=1)


class Forecaster:
    """Extends the line through the last two outputs. Its weights are Python numbers, so it never syncs."""

    def __init__(self) -> None:
        self._levels: list[float] = []
        self._outputs: list[Tensor] = []
        self._skipped: list[tuple[float, float]] = []  # each level, and the step that the scheduler took from it
        self._dtype = torch.float32

    @property
    def can_forecast(self) -> bool:
        return len(self._outputs) == 2

    def _line(self, level: float) -> Tensor:
        return _blend(self._outputs, _weights(self._levels, level))

    def forecast(self, level: float, stride: float) -> Tensor:
        self._skipped.append((level, stride))
        return self._line(level).to(self._dtype)

    def record(self, output: Tensor, level: float, stride: float) -> tuple[Tensor, Tensor | None]:
        """What to hand the scheduler, and the relative error that a forecast would have had in the worst sample."""
        # A copy, since a graph may reuse its buffer and a pipeline may write to it.
        exact, error = output.to(torch.promote_types(output.dtype, torch.float32), copy=True), None
        if self._outputs:
            miss = exact - self._line(level)
            errors = _sample_norms(miss) / _sample_norms(exact).clamp_min(1e-30)
            error = errors.max() if errors.numel() else None
            if self._skipped and stride and math.isfinite(stride):
                trust = 1 / (1 + (errors / _HALF_TRUSTED) ** 4).view(-1, *[1] * (miss.ndim - 1))
                output = exact.addcmul(trust, miss, value=self._shortfall(level) / stride).to(output.dtype)
        self._levels, self._outputs = [*self._levels[-1:], level], [*self._outputs[-1:], exact]
        self._skipped, self._dtype = [], output.dtype
        return output, error

    def _shortfall(self, level: float) -> float:
        """How far the skipped Euler steps fell short, in units of the line's miss at `level`.

        With the new output they can be interpolated. A parabola through all three points is the old line plus the
        miss times the new point's weight. A multistep solver spreads an output
        over the next few steps, with about the same sum.
        """
        return sum(stride * _weights([*self._levels, level], skipped)[-1] for skipped, stride in self._skipped)
