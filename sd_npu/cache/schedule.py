"""Finds the scheduler that drives the current call of a transformer."""

import inspect
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler, SchedulerMixin, UniPCMultistepScheduler

from ..errors import OptionError

_declared: ContextVar[Any] = ContextVar("sd_npu_scheduler", default=None)


class _EulerSteps:
    """Stands in for a scheduler in a loop that takes its own Euler steps."""

    begin_index = 0

    def __init__(self, sigmas: Any) -> None:
        try:
            self.sigmas = torch.as_tensor(sigmas, device="cpu").double()
        except (TypeError, ValueError, RuntimeError) as error:
            raise OptionError(f"cached_steps takes a scheduler or sigmas, not a {type(sigmas).__name__}") from error
        if self.sigmas.ndim != 1 or len(self.sigmas) < 2:
            raise OptionError("cached_steps needs one sigma for each step, and the one that the last step ends at")
        self.timesteps: Any = None
        self.step_index: int | None = None

    def __iter__(self) -> Iterator[tuple[float, float]]:
        self.timesteps = self.sigmas[:-1]  # a new object, which marks a new request
        for index, pair in enumerate(pairwise(self.sigmas.tolist())):
            self.step_index = index
            yield pair


@contextmanager
def cached_steps(schedule: SchedulerMixin | Iterable[float]) -> Iterator[Any]:
    """Lets `cache=` work in a hand-written loop. A diffusers pipeline needs none.

    Give it the scheduler that the loop steps. Or give it the sigmas of a loop that takes its own Euler steps, and
    iterate over what it yields: each step's (sigma, next sigma).
    """
    scheduler = schedule if isinstance(schedule, SchedulerMixin) else _EulerSteps(schedule)
    token = _declared.set(scheduler)
    try:
        yield scheduler
    finally:
        _declared.reset(token)


def current_scheduler() -> Any:
    """That of the pipeline which is calling, or else the declared one.

    The caller is looked up on the stack. The pipeline that was accelerated may not be the one that calls (`from_pipe`,
    a copy, a shared transformer), and its scheduler may stand mid-request after an interrupt.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__call__" and isinstance(caller := frame.f_locals.get("self"), DiffusionPipeline):
            return getattr(caller, "scheduler", None)
        frame = frame.f_back
    return _declared.get()


def obstacle(scheduler: Any) -> str | None:
    """Why its steps cannot be forecast."""
    if scheduler is None:
        return "no pipeline made this call: put a hand-written loop in sd_npu.cached_steps"
    name = type(scheduler).__name__
    if type(scheduler) not in (FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler, _EulerSteps):
        return f"{name} is neither flow-matching Euler nor UniPC"
    config = getattr(scheduler, "config", {})
    if config.get("prediction_type", "flow_prediction") != "flow_prediction" or getattr(scheduler, "solver_p", None):
        return f"this {name} does not integrate a flow's velocity itself"
    if config.get("stochastic_sampling"):
        return f"{name} adds fresh noise at each step"
    return "the loop does not iterate over what cached_steps yields" if scheduler.timesteps is None else None


def is_monotonic(sigmas: list[float]) -> bool:
    strides = [end - start for start, end in pairwise(sigmas)]
    return all(map(math.isfinite, strides)) and (all(x < 0 for x in strides) or all(x > 0 for x in strides))
