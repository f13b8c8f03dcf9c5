"""The outputs of one transformer for one prompt, as a function of sigma."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# A miss this large, relative to the output, means that the model is pulling the latent back from a bad forecast. Paying
# that back in full would overshoot, and under strong guidance the overshoots grow.
_HALF_TRUSTED = 0.4


def _weights(known: Sequence[float], sigma: float) -> list[float]:
    """Lagrange's: the polynomial through values at `known` is their sum with these weights."""
    return [math.prod((sigma - other) / (own - other) for other in known if other != own) for own in known]


def _blend(outputs: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    total = outputs[0] * weights[0]
    for output, weight in zip(outputs[1:], weights[1:], strict=True):
        total.add_(output, alpha=weight)
    return total


class Branch:
    """Holds two outputs. Every weight is a Python number, so nothing here waits for the device."""

    def __init__(self, pays_back: bool) -> None:
        self._pays_back = pays_back
        self._sigmas: list[float] = []
        self._outputs: list[Tensor] = []
        self._skipped: list[tuple[float, float]] = []  # each sigma, and the step that the scheduler took from it
        self._dtype = torch.float32

    @property
    def can_forecast(self) -> bool:
        return len(self._outputs) == 2

    def _line(self, sigma: float) -> Tensor:
        return _blend(self._outputs, _weights(self._sigmas, sigma))

    def forecast(self, sigma: float, stride: float) -> Tensor:
        self._skipped.append((sigma, stride))
        return self._line(sigma).to(self._dtype)

    def record(self, output: Tensor, sigma: float, stride: float) -> tuple[Tensor, Tensor | None]:
        """What to hand the scheduler, and the relative error that a forecast would have had in the worst sample."""
        # A copy, since a graph may reuse its buffer and a pipeline may write to it.
        exact, error = output.to(torch.promote_types(output.dtype, torch.float32), copy=True), None
        if self._outputs:
            miss = exact - self._line(sigma)
            errors = miss.flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1).clamp_min(1e-30)
            error = errors.max()
            if self._pays_back and self._skipped:
                trust = 1 / (1 + (errors / _HALF_TRUSTED) ** 4).view(-1, *[1] * (miss.ndim - 1))
                output = exact.addcmul(trust, miss, value=self._debt(sigma) / stride).to(output.dtype)
        self._sigmas, self._outputs = [*self._sigmas[-1:], sigma], [*self._outputs[-1:], exact]
        self._skipped, self._dtype = [], output.dtype
        return output, error

    def _debt(self, sigma: float) -> float:
        """How far the skipped Euler steps fell short, in units of the line's miss at `sigma`.

        With the new output they can be interpolated. A parabola through all three points is the old line plus the
        miss times the new point's weight. UniPC spreads an output over the next few steps, with about the same sum.
        """
        return sum(stride * _weights([*self._sigmas, sigma], skipped)[-1] for skipped, stride in self._skipped)
