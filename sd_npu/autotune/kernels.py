"""Checks and times the kernels that could do one operator's work, on the calls that a block really makes."""

import math
import zlib
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..devices.runtime import seconds_of
from ..ops.reference import Kernels
from ..ops.registry import PLAIN, REFERENCES, choice_key, size_of
from ..verify.checked_call import AllReduceMax, attempt
from ..verify.compare import reference_on
from .results import Times

DEFAULT = "default"
LEAST_SIZE = 1 << 20  # values. A smaller call is over before the clock can tell
_LEAD = 0.9  # the fraction of the default's time that a candidate must be under, so that noise decides nothing
_ROUNDS, _ENOUGH_SECONDS = 3, 0.5


def _as_floats(output: Any) -> list[Tensor]:
    return [x if x.is_floating_point() else x.to(torch.bfloat16) for x in tree_leaves(output) if isinstance(x, Tensor)]


def _best_time(run: Callable[[], Any], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS:
        times.append(seconds_of(run, device))
    return min(times)


class KernelAutotuner:
    def __init__(self, kernels: Kernels, device: torch.device, barred: Collection[str] = ()) -> None:
        self._kernels, self._device, self._barred = kernels.choosing({}), device, barred
        self.times: dict[str, Times] = {}  # by the key of a choice. A wrong kernel's is infinite
        self.problems: list[str] = []
        self._seen: set[Any] = set()

    def _candidates(self, operator: str) -> dict[str, Callable[..., Any]]:
        """The kernels that autotuning may try for an operator, by name.

        On Ascend plain torch is not among them: it may have no converter, or fall back to the host.
        """
        kernels = self._kernels
        usable = (x for x in kernels.available if x.operator == operator and x.is_candidate)
        candidates = {x.name: x.run for x in usable if x.name not in (*kernels.dropped, *self._barred)}
        return candidates | ({PLAIN: REFERENCES[operator]} if candidates and kernels.chip is None else {})

    def enter(self, operator: str, *arguments: Any) -> None:
        """Autotunes one call. The calls of one operator and size add up, and each shape counts once."""
        key, candidates = choice_key(operator, arguments), self._candidates(operator)
        form = key, repr(tree_map_only(Tensor, lambda x: tuple(x.shape), arguments))
        if not candidates or size_of(arguments) < LEAST_SIZE or form in self._seen:
            return
        self._seen.add(form)
        default = partial(getattr(self._kernels, operator), *arguments)
        # The default is held against stock with its block, and so is the fastest kernel.
        reference, problem = attempt(
            lambda: reference_on(lambda _: _as_floats(default()), torch.ones(1), torch.float32), self._device
        )
        if problem is not None:
            return
        times = {DEFAULT: _best_time(default, self._device)}
        for name, candidate in candidates.items():
            run = partial(candidate, self._kernels, *arguments)
            output, problem = attempt(run, self._device)
            is_declined = output is None and problem is None
            problem = problem or (None if is_declined else reference.mismatch(_as_floats(output)))
            del output
            self.problems += [f"{name} was rejected for {key}: {problem}"] if problem else []
            times[name] = math.inf if problem else times[DEFAULT] if is_declined else _best_time(run, self._device)
        so_far = self.times.get(key, {})
        self.times[key] = {name: so_far.get(name, 0) + x for name, x in times.items()}

    def timing_all(self, known: dict[str, Times]) -> Kernels:
        """A table that times the candidates for each call before it answers it. What is `known` is not timed again."""

        def enter(operator: str, _: Kernels, *arguments: Any) -> None:
            if (key := choice_key(operator, arguments)) in known:
                self.times[key] = known[key]
            else:
                self.enter(operator, *arguments)

        table = replace(self._kernels)
        for operator in REFERENCES:
            table.by_operator[operator] = [partial(enter, operator), *table.by_operator.get(operator, ())]
        return table

    def slowest_rank(self, all_reduce_max: AllReduceMax) -> dict[str, Times]:
        """The slowest rank's times. Nothing, if the ranks have not autotuned the same kernels."""
        entries = sorted((key, name) for key, times in self.times.items() for name in times)
        mark = zlib.crc32(repr(entries).encode()) % (1 << 24)  # exact in float32
        highest, negated_lowest = all_reduce_max([mark, -mark])
        if highest != -negated_lowest or not entries:
            return {}
        slowest = dict(zip(entries, all_reduce_max([self.times[key][name] for key, name in entries]), strict=True))
        return {key: {name: slowest[key, name] for name in times} for key, times in self.times.items()}


def fastest_kernels(times: dict[str, Times], barred: Collection[str] = ()) -> dict[str, str]:
    """The choices in which a kernel clearly beats the default."""
    fastest = {key: min((x for x in own if x not in barred), key=own.__getitem__) for key, own in times.items()}
    return {key: name for key, name in fastest.items() if times[key][name] < _LEAD * times[key][DEFAULT]}


def describe(key: str, times: Times) -> str:
    listed = ", ".join(f"{name} {1000 * x:.2f} ms" for name, x in times.items() if math.isfinite(x))
    return f"For {key}, {fastest_kernels({key: times}).get(key, 'the default')} is kept. Measured here: {listed}"
