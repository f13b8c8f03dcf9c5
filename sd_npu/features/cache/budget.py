"""Which steps of one request are computed."""

import math

from ...options.cache import Cache

# A model that is run in fewer steps is distilled: each of them is a leap, which no forecast can follow.
FEWEST_STEPS = 10
_FEWEST_COMPUTED = 6
_GOOD_STEPS = 3  # in a row, by which a forecast earns its gaps again after a jump
_STRONG_GUIDANCE, _MORE_IF_GUIDED, _ROUGHER_IF_GUIDED = 3, 2, 3


class StepBudget:
    """Spreads a budget evenly after the dense steps, or follows a schedule. Steps count from the request's first."""

    def __init__(self, settings: Cache, steps: int) -> None:
        self._steps, self._tolerance = steps, settings.tolerance
        self._dense = max(1, round(settings.dense * steps))
        budget = max(_FEWEST_COMPUTED, self._dense + 2, int(steps / settings.speedup))
        self.is_guided = False
        self._spread(steps if steps < FEWEST_STEPS else min(steps, budget))
        self._schedule = None
        if settings.schedule is not None and steps >= FEWEST_STEPS:
            given, stretch = settings.schedule, steps / (settings.steps or steps)
            dense = sum(index == step for index, step in enumerate(given))  # such a start stays dense
            self._schedule = [*range(round((dense - 1) * stretch)), *(round(x * stretch) for x in given[dense - 1 :])]
        self.computed: list[int] = []
        self._usual_error = self._tolerance  # of a forecast of one step, as last seen before any jump
        self._jumped_at: int | None = None
        self._good_steps = _GOOD_STEPS

    def _spread(self, budget: int) -> None:
        self._budget = budget
        # The last computed step has a gap after it too, as it would have with fewer steps.
        self._last = self._steps - self._steps // max(1, budget)
        # So that a step which the guard adds is not won back by longer gaps.
        self._longest = math.ceil((self._steps - self._dense) / max(1, budget - self._dense))

    def allow_for(self, guidance: float) -> None:
        """Adapts a plan with long gaps to strong guidance, which magnifies each turn of the output.

        The turns come while the layout is decided, just after the start. So that part gets a few more steps, and the
        first gap, where the latent is still nearly all noise, is a long one. Larger errors are usual there,
        and shorter gaps do not make up for them.
        """
        if (
            guidance >= _STRONG_GUIDANCE
            and not self.is_guided
            and self._budget < self._steps // 2
            and not self._schedule
        ):
            self.is_guided, self._tolerance = True, _ROUGHER_IF_GUIDED * self._tolerance
            self._spread(min(self._budget + _MORE_IF_GUIDED, self._steps // 2))

    def start_again(self, step: int) -> None:
        """Has every step computed from a jump on, until the forecast is as good as it was before."""
        if step > 1:  # the first move has nothing to be compared with, so a large one is no sign of a disturbance
            self._jumped_at, self._good_steps = step, 0

    @property
    def is_waiting(self) -> bool:
        """Whether the forecast has yet to earn its gaps again."""
        return self._good_steps < _GOOD_STEPS

    def _has_earned_gaps(self, error: float) -> bool:
        before, latest = [-1, *self.computed][-2:]
        if self._jumped_at is None:
            gap = latest - before  # a line through two points that far apart misses by 2 / (gap (gap + 1)) as much
            self._usual_error = error * 2 / (gap * (gap + 1)) if latest else self._usual_error
        elif self.is_waiting and latest >= self._jumped_at + 2:  # it takes two outputs to fit a line
            self._good_steps = self._good_steps + 1 if error <= self._usual_error else 0
        return not self.is_waiting

    @property
    def skips_the_second_step(self) -> bool:
        return self._gap([0]) > 1

    def _gap(self, computed: list[int]) -> int:
        latest = computed[-1]
        if self._schedule is not None:
            return next((step for step in self._schedule if step > latest), self._steps) - latest
        if len(computed) < self._dense:
            return 1
        if latest >= self._last:
            return self._steps - latest
        if self.is_guided and latest == 0:
            return math.ceil(self._last / (self._budget - 1))
        # Rounding down puts the shorter gaps first, where the image's layout is decided.
        return min((self._last - latest) // max(1, self._budget - len(computed)), self._longest)

    def next_step(self, error: float) -> int:
        """The next step to compute, given the forecast's error at the latest."""
        may_skip = math.isfinite(error) and self._has_earned_gaps(error)
        latest, gap = self.computed[-1], self._gap(self.computed) if may_skip else 1
        if error > self._tolerance and len(self.computed) > 1:  # a line's error grows with the square of the gap
            gap = min(gap, int((latest - self.computed[-2]) * math.sqrt(self._tolerance / error)))
        if self._jumped_at is not None and len(self.computed) > 1:
            # Gaps grow back one step at a time. None comes last, where no later step would make up for a miss.
            gap = min(gap, latest - self.computed[-2] + 1, self._steps - 1 - latest)
        return latest + max(1, gap)
