"""Which steps of one request are computed."""

import math

from ...options.cache import Cache

# A model that is run in fewer steps is distilled: each of them is a leap, which no forecast can follow.
FEWEST_STEPS = 10
_FEWEST_COMPUTED = 6


class StepBudget:
    """Spreads a budget evenly over the steps after the dense ones. Steps count from the request's first."""

    def __init__(self, settings: Cache, steps: int) -> None:
        self._last, self._tolerance = steps - 1, settings.tolerance
        self._dense = max(2, round(settings.dense * steps))  # a line needs two points
        budget = max(_FEWEST_COMPUTED, self._dense + 2, int(steps / settings.speedup))
        self._budget = steps if steps < FEWEST_STEPS else budget
        # So that a step which the guard adds is not won back by longer gaps.
        self._longest = math.ceil((steps - self._dense) / max(1, self._budget - self._dense))
        self.computed: list[int] = []

    def next_step(self, error: float) -> int:
        """The next step to compute, given the forecast's error at the latest. The last step is always computed."""
        latest = self.computed[-1]
        if len(self.computed) < self._dense or not math.isfinite(error):
            return latest + 1
        # Rounding down puts the shorter gaps first, where the picture's layout is decided.
        gap = min((self._last - latest) // max(1, self._budget - len(self.computed)), self._longest)
        if error > self._tolerance:  # a straight line's error grows with the square of the gap
            gap = min(gap, int((latest - self.computed[-2]) * math.sqrt(self._tolerance / error)))
        return latest + max(1, gap)
