"""Follows each request through its steps, and answers a denoiser's calls from its forecasts."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...executors.calls import Change, DenoiserCall, Feature
from ...executors.discovery import Found
from ...executors.session import Session
from ...interop.schedulers import Loop
from ...options.cache import Cache
from ...verify.ladder import Agree, Ladder
from .branches import Branch, Inputs
from .budget import StepBudget

_MOST_BRANCHES = 32  # beyond this, the pipeline is taken to step a copy of its scheduler
_UNFORESEEN_STEPS = 4  # as many as a second transformer, or a change of guidance, accounts for


def _is_monotonic(levels: list[float]) -> bool:
    strides = [end - start for start, end in pairwise(levels)]
    return all(map(math.isfinite, strides)) and (all(x < 0 for x in strides) or all(x > 0 for x in strides))


class _Request:
    def __init__(self, settings: Cache, loop: Loop, start: int, agree: Agree) -> None:
        self._agree = agree
        self.timesteps, self.thread = loop.scheduler.timesteps, threading.current_thread()
        self._levels, self._solver_levels = (levels[start:] for levels in loop.noise_levels())
        # The last level may repeat the one before it, and is no step's own.
        self._steps = len(self._levels) - 1
        self._budget = StepBudget(settings if _is_monotonic(self._levels[:-1]) else Cache(speedup=1), self._steps)
        self._start, self._step, self._due = start, -1, 0
        self._branches: list[Branch] = []  # of this step
        self._earlier: list[Branch] = []  # of the one before, that no call has continued yet
        self._errors: list[Tensor] = []
        self.overflowed = False
        self.unforeseen = 0  # steps that were to be skipped, but came with a new branch

    @property
    def counts(self) -> dict[str, int]:
        computed = len(self._budget.computed)
        return {"computed": computed, "skipped": self._step + 1 - computed}

    @property
    def is_stuck(self) -> bool:
        return len(self._branches) >= _MOST_BRANCHES

    def continues_at(self, index: int) -> bool:
        return index - self._start in (self._step, self._step + 1) and index - self._start < self._steps

    def _advance(self) -> None:
        self._earlier, self._branches = self._branches, []
        if self._step in self._budget.computed[-1:]:
            # The one host sync of a step.
            errors = torch.stack([x.to(self._errors[0].device) for x in self._errors]).tolist() if self._errors else [0]
            (error,) = self._agree([max(errors) if all(map(math.isfinite, errors)) else math.inf])
            if math.isinf(error):
                self._earlier, self.overflowed = [], True
            self._due, self._errors = self._budget.next_step(error), []
        self._step += 1

    def _branch_of(self, inputs: Inputs) -> Branch:
        branch = next((x for x in self._earlier if x.continues_with(inputs)), None) or Branch(inputs)
        self._earlier = [x for x in self._earlier if x is not branch]
        if self._step < self._steps - 1:  # so that an idle pipeline holds no device memory of ours
            self._branches.append(branch)
        return branch

    def output(self, index: int, inputs: Inputs, compute: Callable[[], Any]) -> Any:
        """The denoiser's output for one call, computed or forecast."""
        if index - self._start > self._step:
            self._advance()
        step, branch = self._step, self._branch_of(inputs)
        level, stride = self._levels[step], self._solver_levels[step + 1] - self._solver_levels[step]
        if step < self._due and branch.can_forecast:
            return branch.forecast(level, stride)
        # The step's later branches are computed too, since guidance magnifies any difference between them.
        self.unforeseen += step < self._due
        self._due = step
        if step not in self._budget.computed[-1:]:
            self._budget.computed.append(step)
        return branch.record(compute(), level, stride, self._errors)


class StepCache(Feature):
    """Its state belongs to a scheduler, so pipelines that have their own share none."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._settings: Any = self.options.cache_settings
        self._requests: weakref.WeakKeyDictionary[Any, _Request] = weakref.WeakKeyDictionary()
        self.counts = {"computed": 0, "skipped": 0}  # of the most recent request

    @property
    def is_on(self) -> bool:
        return self._settings is not None

    def plan(self, found: Found) -> list[Change]:
        if self.is_on and not found.denoisers:
            raise UnsupportedError(f"cache needs a pipeline or a transformer or UNet, not a {found.name}")
        return []

    def _request(self, loop: Loop, index: int) -> _Request:
        request = self._requests.get(loop.scheduler)
        if request is not None and request.timesteps is loop.scheduler.timesteps and request.continues_at(index):
            if request.thread is not threading.current_thread():
                raise UnsupportedError(
                    "two threads are stepping one scheduler. Give each its own: "
                    "type(pipe).from_pipe(pipe, scheduler=copy.deepcopy(pipe.scheduler))"
                )
            return request
        request = self._requests[loop.scheduler] = _Request(self._settings, loop, index, self.session.agree)
        return request

    def around_denoiser(self, call: DenoiserCall, inner: Callable[[DenoiserCall], Any]) -> Any:
        if call.spec.is_controlnet or not call.has_values:
            return inner(call)
        why = "gradients are enabled" if torch.is_grad_enabled() else call.loop.obstacle()
        index = None if why else call.loop.step_index(call.timestep)
        request = (
            self._request(call.loop, index)
            if index is not None and index < len(call.loop.scheduler.timesteps)
            else None
        )
        if index is None or request is None or request.is_stuck:
            self.log.fall_back("cache", f"No step is skipped, because {why or 'the calls do not follow the scheduler'}")
            self.counts = {"computed": 0, "skipped": 0}
            return inner(call)
        output = request.output(index, Inputs(call), lambda: inner(call))
        self.counts = request.counts
        if request.overflowed:
            name = type(call.module).__name__
            self.log.fall_back("non-finite", f"{name} gave non-finite values, from which nothing is forecast")
        if request.unforeseen > _UNFORESEEN_STEPS:
            self.log.note("The cache computes a step whose prompt or settings are new, and here they keep changing")
        return output

    def figures(self, modules: Sequence[nn.Module]) -> dict[str, Any]:
        return {"cache": dict(self.counts)}

    def notes(self, modules: Sequence[nn.Module], ran: Sequence[Ladder]) -> list[str]:
        return [*self.log.notes, "Skipped steps are forecast: an approximation. `sd-npu tune` measures what it costs"]
