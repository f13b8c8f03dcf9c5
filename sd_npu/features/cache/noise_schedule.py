"""A request's noise levels, and the rule by which its outputs are forecast. All of it is on the host."""

import math
from collections.abc import Sequence

# How much of an error in the latent the model's output takes out again, over the noise that is left. It is 1 where the
# clean image ignores that error, and 0 where the image follows it. Guidance magnifies it.
_PULL, _PULL_PER_GUIDANCE, _DAMPED_PULL_PER_GUIDANCE = 0.75, 1.25, 0.5
_LEAD = 0.25  # the fraction of the first rule's squared miss that another must be under: one miss is weak evidence


def lagrange(known: Sequence[float], level: float) -> list[float]:
    """The Lagrange weights that interpolate values at the `known` levels to `level`."""
    return [math.prod((level - other) / (own - other) for other in known if other != own) for own in known]


class NoiseSchedule:
    def __init__(
        self, levels: list[float], solver_levels: list[float], of_sound: "NoiseSchedule | None" = None
    ) -> None:
        """Takes the fraction of noise at each step, and the coordinate in which the solver's step is Euler's."""
        self.levels, self._solver_levels = levels, solver_levels
        steps, logarithms = list(map(float, range(len(levels)))), [math.log(max(x, 1e-4)) for x in levels]
        # Each is the coordinate in which an output goes straight on, and how much of the way it is taken to go.
        self._rules = (levels, 1.0), (steps, 1.0), (logarithms, 1.0), (levels, 0.5)
        self.rule, self.guidance, self._is_damped = 0, 1.0, False
        self.of_sound = of_sound or self  # for a second output, which may have noise levels of its own

    def stride(self, step: int) -> float:
        return self._solver_levels[step + 1] - self._solver_levels[step]

    def weight(self, start: int, end: int) -> float:
        """How far the outputs between those steps move the latent, relative to its size, if they are as large."""
        return abs(self._solver_levels[end] - self._solver_levels[start]) / (1 + abs(self._solver_levels[end]))

    def pull(self, step: int) -> float:
        """The output's slope by the latent. It is not known for a solver whose coordinate rises."""
        level, per_guidance = (
            self._solver_levels[step],
            _DAMPED_PULL_PER_GUIDANCE if self._is_damped else _PULL_PER_GUIDANCE,
        )
        return (_PULL + per_guidance * (self.guidance - 1)) / level if level > 0 > self.stride(step) else 0.0

    def reach(self, before: int, last: int, step: int, rule: int | None = None) -> float:
        """How far an output moves from `last` to `step`, in units of its move from `before` to `last`."""
        coordinate, share = self._rules[self.rule if rule is None else rule]
        span = coordinate[last] - coordinate[before]
        return share * (coordinate[step] - coordinate[last]) / span if span else 0.0

    def losses(self, steps: Sequence[int], moved: float, along: float, earlier: float) -> list[float]:
        """Each rule's squared miss at the last of three steps, from the inner products of the two moves."""
        reaches = (self.reach(steps[0], steps[1], steps[2], rule) for rule in range(len(self._rules)))
        return [moved - 2 * x * along + x * x * earlier for x in reaches]

    def damp(self) -> None:
        """Keeps to half the slope, and expects less pull. Under strong guidance, long gaps overshoot otherwise."""
        self.rule, self._is_damped = len(self._rules) - 1, True

    def choose(self, losses: Sequence[float]) -> None:
        if not self._is_damped:
            self.rule = min(range(len(losses)), key=lambda rule: losses[rule] * (1 if rule else _LEAD))
