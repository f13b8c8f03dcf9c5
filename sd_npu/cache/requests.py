"""Follows each request through its steps, and answers a transformer's calls from its forecasts."""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import UnsupportedError
from ..families.deferred import Deferred
from ..options.cache import Cache
from . import schedule
from .forecast import Branch
from .plan import Plan

_PROMPTS = ("encoder_hidden_states", "pooled_projections", "encoder_hidden_states_image")


def _identity(x: Tensor) -> Hashable:
    return x.data_ptr(), x.stride(), 0 if x.is_inference() else x._version


def _question(model: nn.Module, given: dict[str, Any]) -> tuple[Hashable, list[Tensor]]:
    """What sets this call apart from the others of its step, and the tensors whose addresses say so.

    Pipelines need not label their calls: a branch of guidance is known by its prompt. A prompt or a setting that
    changes mid-request is a new branch, and is computed.
    """
    prompts = [x for name in _PROMPTS if isinstance(x := given.get(name), Tensor)]
    plain = (bool, int, float, str, type(None))
    described: list[Any] = [
        (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x if isinstance(x, plain) else type(x)
        for x in tree_leaves(given)
    ]
    return (id(model), *given, *described, *map(_identity, prompts)), prompts


class _Request:
    def __init__(self, settings: Cache, scheduler: Any, start: int, agree: Callable[[float], float]) -> None:
        self._agree = agree
        self.timesteps, self.thread = scheduler.timesteps, threading.current_thread()
        self._sigmas: list[float] = scheduler.sigmas.tolist()[start : len(scheduler.timesteps) + 1]
        # The last sigma may repeat the one before it, and is no step's own.
        steps = len(self._sigmas) - 1
        self._plan = Plan(settings if schedule.is_monotonic(self._sigmas[:-1]) else Cache(speedup=1), steps)
        self._pays_back = schedule.is_monotonic(self._sigmas)
        self._start, self._step, self._due = start, -1, 0
        self._steps = steps
        # Those of this step and of the one before. Holding their prompts keeps the addresses from being reused.
        self._branches: dict[Hashable, tuple[Branch, list[Tensor]]] = {}
        self._earlier: dict[Hashable, tuple[Branch, list[Tensor]]] = {}
        self._asked: Counter[Hashable] = Counter()
        self._errors: list[Tensor] = []
        self.overflowed = False
        self.unforeseen = 0  # steps that were to be skipped, but came with a new branch

    @property
    def counts(self) -> dict[str, int]:
        computed = len(self._plan.computed)
        return {"computed": computed, "skipped": self._step + 1 - computed}

    def continues_at(self, index: int) -> bool:
        return index - self._start in (self._step, self._step + 1) and index - self._start < self._steps

    def _advance(self) -> None:
        self._earlier, self._branches, self._asked = self._branches, {}, Counter()
        if self._step in self._plan.computed[-1:]:
            # The one host sync of a step.
            errors = torch.stack([x.to(self._errors[0].device) for x in self._errors]).tolist() if self._errors else [0]
            error = self._agree(max(errors) if all(map(math.isfinite, errors)) else math.inf)
            if math.isinf(error):
                self._earlier, self.overflowed = {}, True
            self._due, self._errors = self._plan.next_step(error), []
        self._step += 1

    def answer(self, index: int, question: Hashable, prompts: list[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        if index - self._start > self._step:
            self._advance()
        self._asked[question] += 1
        key = question, self._asked[question]
        self._branches[key] = self._earlier.pop(key, (Branch(self._pays_back), prompts))
        branch, _ = self._branches[key]
        sigma, stride = self._sigmas[self._step], self._sigmas[self._step + 1] - self._sigmas[self._step]
        if self._step < self._due and branch.can_forecast:
            return branch.forecast(sigma, stride)
        # The step's later branches are computed too, since guidance magnifies any difference between them.
        self.unforeseen += self._step < self._due
        self._due = self._step
        if self._step not in self._plan.computed[-1:]:
            self._plan.computed.append(self._step)

        def record(computed: Tensor) -> Tensor:
            output, error = branch.record(computed, sigma, stride)
            self._errors += [] if error is None else [error]
            return output

        output = compute()
        if self._step == self._steps - 1:
            del self._branches[key]  # so that an idle pipeline holds no device memory of ours
        # Other ranks may still be computing it.
        return output.then(record) if isinstance(output, Deferred) else record(output)


class StepCache:
    """One for each call of `accelerate`. State belongs to a scheduler, so pipelines with their own share none."""

    def __init__(
        self,
        settings: Cache,
        fall_back: Callable[[str, str], None],
        note: Callable[[str], None],
        agree: Callable[[float], float],
    ) -> None:
        """`agree` makes one error of those that the ranks have measured, so that all skip the same steps."""
        self._settings, self._fall_back, self._note, self._agree = settings, fall_back, note, agree
        self._requests: weakref.WeakKeyDictionary[Any, _Request] = weakref.WeakKeyDictionary()
        self.counts = {"computed": 0, "skipped": 0}  # of the most recent request

    def _request(self, scheduler: Any, index: int) -> _Request:
        request = self._requests.get(scheduler)
        if request is not None and request.timesteps is scheduler.timesteps and request.continues_at(index):
            if request.thread is not threading.current_thread():
                raise UnsupportedError(
                    "two threads are stepping one scheduler. Give each its own: "
                    "type(pipe).from_pipe(pipe, scheduler=copy.deepcopy(pipe.scheduler))"
                )
            return request
        request = self._requests[scheduler] = _Request(self._settings, scheduler, index, self._agree)
        return request

    def call(self, model: nn.Module, given: dict[str, Any], forward: Callable[[], Any]) -> Any:
        """`given` are the arguments of `forward`, by name."""
        scheduler = schedule.current_scheduler()
        why = "gradients are enabled" if torch.is_grad_enabled() else schedule.obstacle(scheduler)
        if why is None:
            index = (scheduler.begin_index or 0) if scheduler.step_index is None else scheduler.step_index
            why = None if index + 1 < len(scheduler.sigmas) else "the scheduler has taken its last step"
        if why is not None:
            self._fall_back("cache", f"No step is skipped, because {why}")
            self.counts = {"computed": 0, "skipped": 0}
            return forward()
        request = self._request(scheduler, index)
        output = request.answer(index, *_question(model, given), lambda: forward()[0])
        self.counts = request.counts
        if request.overflowed:
            self._fall_back(
                "non-finite", f"{type(model).__name__} gave non-finite values, from which nothing is forecast"
            )
        if request.unforeseen > 4:  # more than a second transformer, or a change of guidance, accounts for
            self._note("The cache computes a step whose prompt tensor is new: build prompts once, outside the loop")
        return Transformer2DModelOutput(sample=output) if given.get("return_dict", True) else (output,)
