"""Follows one request through its steps, and answers each call of the denoiser: computed, or forecast."""

import math
import threading
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...interop.schedulers import Loop
from ...options.cache import Cache
from ...runtime.calls import DenoiserCall
from ...verify.checked_call import AllReduceMax
from .branches import Branch, Inputs
from .budget import StepBudget
from .noise_schedule import NoiseSchedule
from .readings import model_state, sketch, to_host

_MOST_BRANCHES = 32  # beyond this, the pipeline is taken to step a copy of its scheduler
# Paying a miss back turns the latents twice, each time by about twice that miss, or more under guidance.
_TURN_PER_ERROR = 5
_DRIFT_PER_ERROR = _DRIFT_PER_GUIDANCE = 2
_USUAL_GUIDANCE = 4.0  # for a loop that has several branches, and does not show its scale


def _is_monotonic(levels: list[float]) -> bool:
    strides = [end - start for start, end in pairwise(levels)]
    return all(map(math.isfinite, strides)) and (all(x < 0 for x in strides) or all(x > 0 for x in strides))


class Request:
    def __init__(self, settings: Cache, loop: Loop, start: int, all_reduce_max: AllReduceMax) -> None:
        self._all_reduce_max = all_reduce_max
        self.timesteps, self.thread = loop.scheduler.timesteps, threading.current_thread()

        def schedule_of(loop: Loop, of_sound: NoiseSchedule | None = None) -> NoiseSchedule:
            levels, solver_levels = loop.noise_levels()
            return NoiseSchedule(levels[start:], solver_levels[start:], of_sound)

        self._schedule = schedule_of(loop, None if loop.sound is None else schedule_of(Loop(loop.sound)))
        self._levels = self._schedule.levels
        # The last level may repeat the one before it, and is no step's own.
        self._steps = len(self._levels) - 1
        self.is_monotonic = _is_monotonic(self._levels[:-1])
        self._budget = StepBudget(settings if self.is_monotonic else Cache(speedup=1), self._steps)
        self._start, self._step, self._due = start, -1, 0
        self._branches: list[Branch] = []  # of this step
        self._earlier: list[Branch] = []  # of the one before, that no call has continued yet
        self._readings: Any = WeakIdKeyDictionary()  # of this step
        self._model_state: Any = None
        self._stats: list[Tensor] = []  # that this step's forecasters have measured
        self._recent_errors: list[float] = [0.0]
        self._drift, self._drifts_until = 0.0, 0
        self._later_call_jumped = False  # in this step, and perhaps on this rank alone
        self.overflowed = False
        self.unforeseen = 0  # steps that were to be skipped, but came with a jump or a new branch

    @property
    def counts(self) -> dict[str, int]:
        computed = len(self._budget.computed)
        return {"computed": computed, "skipped": self._step + 1 - computed}

    @property
    def is_stuck(self) -> bool:
        return len(self._branches) >= _MOST_BRANCHES

    def continues_at(self, index: int) -> bool:
        return index - self._start in (self._step, self._step + 1) and index - self._start < self._steps

    def _read(self, tensors: list[Tensor], others: list[Tensor]) -> list[np.ndarray]:
        """Takes the readings that this step lacks, and returns `others` on the host. This is the host sync."""
        new = list({id(x): x for x in tensors if x not in self._readings}.values())
        on_host = to_host([*others, *map(sketch, new)])
        self._readings.update(zip(new, on_host[len(others) :], strict=True))
        return on_host[: len(others)]

    def _branch_of(self, inputs: Inputs) -> Branch:
        holds = self._step == 0 and self._budget.skips_the_second_step
        alike = [x for x in self._earlier if x.layout == inputs.layout]
        branch = (
            max(alike, key=lambda x: x.prompts_in_common(inputs)) if alike else Branch(inputs, self._schedule, holds)
        )
        self._earlier = [x for x in self._earlier if x is not branch]
        self._branches.append(branch)
        return branch

    def _meets_a_jump(self, branch: Branch, inputs: Inputs, has_latents: bool) -> bool:
        level, roughness = self._levels[self._step], _TURN_PER_ERROR * max(self._recent_errors)
        return branch.meets_a_jump(
            inputs,
            self._readings.__getitem__,
            level,
            roughness,
            self._drift if self._step <= self._drifts_until else 0,
            has_latents,
        )

    def _losses(self, stats: np.ndarray) -> list[float]:
        """Each rule's miss at the last computed step. All branches take one rule, or guidance would magnify the gap."""
        steps, products = self._budget.computed[-3:], stats[:, 1:].sum(0)
        is_known = len(steps) == 3 and np.isfinite(products).all() and products[2] > 0
        return self._schedule.losses(steps if is_known else (0, 0, 0), *(products.tolist() if is_known else (0, 0, 0)))

    def _start_again(self, step: int) -> None:
        self.unforeseen += self._budget.is_waiting
        self._budget.start_again(step)

    def _first_call(self, model: nn.Module, inputs: Inputs, guidance: float | None) -> Branch:
        """Opens a step. The other branches' tensors are read with this one's, so that their calls need no sync."""
        was_computed = self._step in self._budget.computed[-1:]
        self._earlier, self._branches, self._step = self._branches, [], self._step + 1
        self._readings.clear()
        self._schedule.guidance = guidance or (_USUAL_GUIDANCE if len(self._earlier) > 1 else 1.0)
        self._budget.allow_for(self._schedule.guidance)
        if self._budget.is_guided:
            self._schedule.damp()
        if self._step == 1:  # guidance lengthens the first move
            self._drift = _DRIFT_PER_GUIDANCE * (self._schedule.guidance - 1) * abs(self._levels[1] - self._levels[0])
            self._drifts_until = 1
        branch, (settings, checksums) = self._branch_of(inputs), model_state(model)
        tensors = [x for group in (*inputs.tensors.values(), *(x.conditioning for x in self._earlier)) for x in group]
        numbers = self._read(tensors, [*checksums, *self._stats])
        state = id(model), settings, sum(x.item() for x in numbers[: len(checksums)])
        stats = np.array(numbers[len(checksums) :], np.float64).reshape(-1, 4)
        error = float(stats[:, 0].max(initial=0)) if np.isfinite(stats[:, 0]).all() else math.inf
        if was_computed:
            self._recent_errors = [*self._recent_errors[-1:], error]
            before, latest = [0, *self._budget.computed][-2:]
            if latest > before + 1:  # a miss was paid back, which a multistep solver takes three steps to digest
                self._drift = _DRIFT_PER_ERROR * error * self._schedule.weight(before, latest)
                self._drifts_until = self._step + 2
        has_jumped = self._meets_a_jump(branch, inputs, has_latents=True) or self._model_state not in (None, state)
        is_fresh = not all(x.can_forecast for x in self._earlier)  # which a later call may have left on one rank alone
        facts = [error, has_jumped, is_fresh, self._later_call_jumped, *self._losses(stats)]
        error, has_jumped, is_fresh, had_jumped, *losses = self._all_reduce_max(facts)  # type: ignore[assignment]
        if had_jumped:
            self._start_again(self._step - 1)
        if any(losses):
            self._schedule.choose(losses)
        is_next_expert = self._model_state is not None and self._model_state[0] != id(model)  # the path goes on
        self._model_state, self._stats, self._later_call_jumped = state, [], False
        self.overflowed |= math.isinf(error)
        if was_computed:
            self._due = self._budget.next_step(error)
        if has_jumped and not is_next_expert:
            self._start_again(self._step)
        if is_fresh:
            self.unforeseen, self._due = self.unforeseen + (self._step < self._due), self._step
        for other in (branch, *self._earlier) if has_jumped or math.isinf(error) else ():
            other.restart(has_been_read=other is branch)
        return branch

    def _later_call(self, inputs: Inputs) -> Branch:
        """Finds the branch of a further call of the step, and restarts it on a jump.

        The step's first call has already checked the latents.
        """
        branch = self._branch_of(inputs)
        self._read(inputs.conditioning(), [])
        has_jumped = self._meets_a_jump(branch, inputs, has_latents=False)
        if self._step < self._due:  # in a computed step, asking would wait for the ranks that have the first branch
            has_jumped = bool(self._all_reduce_max([has_jumped])[0])
        if has_jumped:
            branch.restart(has_been_read=True)
            self._later_call_jumped = True
        return branch

    def output(self, index: int, call: DenoiserCall, compute: Callable[[], Any]) -> Any:
        """The denoiser's output for one call, computed or forecast."""
        inputs, is_first = Inputs(call), index - self._start > self._step
        branch = self._first_call(call.module, inputs, call.loop.guidance) if is_first else self._later_call(inputs)
        step = self._step
        if step == self._steps - 1:  # so that an idle pipeline holds no device memory of ours
            self._branches = []
        if step < self._due and branch.can_forecast:
            return branch.forecast(step)
        # The step's later branches are computed too, since guidance magnifies any difference between them.
        self.unforeseen += step < self._due
        self._due = step
        if step not in self._budget.computed[-1:]:
            self._budget.computed.append(step)
        return branch.record(compute(), step, self._stats)
