"""Tells a jump in what a denoiser is given from the way in which its inputs move with the steps."""

import math

import numpy as np

# How far an input may leave its line, in steps of its own. The solver moves the latents along a known output, while a
# ControlNet's residuals wander.
LATENTS_SLACK, OTHER_SLACK = 0.75, 3.0
_FIRST_MOVE = 4  # how far an input may move at first, relative to itself and to the noise level's move
_NEGLIGIBLE = 0.025  # of an input. Early steps are so short that the least bend would be many of them


class InputHistory:
    """One argument's last two readings."""

    def __init__(self, judges_first_move: bool = False) -> None:
        self._judges_first_move = judges_first_move
        self._points: list[tuple[float, np.ndarray]] = []

    def restart(self) -> None:
        del self._points[:-1]
        self._judges_first_move = False

    def jumps_to(
        self, reading: np.ndarray, level: float, slack: float | None, rounding: float, drift: float = 0
    ) -> bool:
        """Adds a reading, and says whether it leaves the line. With no `slack`, any change does.

        `drift` is a further fraction of the input by which it may have been moved on purpose.
        """
        reading = np.nan_to_num(reading.astype(np.float64), posinf=1e4, neginf=-1e4)
        points, self._points = self._points, [*self._points[-1:], (level, reading)]
        if not points or all(np.array_equal(reading, x) for _, x in points):
            return False
        if slack is None:
            return not np.array_equal(reading, points[-1][1])
        if bool(reading.any()) != bool(points[-1][1].any()):  # a ControlNet starts or ends
            return True
        if len(points) == 1 and self._judges_first_move:  # there is no line yet
            limit, moved = _FIRST_MOVE * abs(level - points[0][0]) + _NEGLIGIBLE + drift, reading - points[0][1]
            return any(np.linalg.norm(moved, x) > limit * np.linalg.norm(reading, x) for x in (2, math.inf))
        if len(points) < 2 or points[0][0] == points[1][0]:
            return False
        (first_level, first), (last_level, last) = points
        expected, moved = (last - first) * ((level - last_level) / (last_level - first_level)), reading - last
        if not expected.any():  # it had been steady, unless rounding hid its movement
            return rounding == 0 or bool((abs(moved) > rounding * abs(reading)).any())
        for order in (2, math.inf):  # the second finds an edit of a small part
            miss, *steps, size = (np.linalg.norm(x, order) for x in (moved - expected, moved, expected, reading))
            # The smaller step counts, or a jump between the first two readings would excuse itself.
            if miss > slack * min(steps) + (_NEGLIGIBLE + drift) * size:
                return True
        return False
