"""Times a step on several ranks beside one rank, and beside diffusers' own Ulysses. Every rank runs this."""

import copy
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig

from ..api import accelerate, report
from ..devices.choice import dtype_name
from ..devices.runtime import device_name, seconds_of
from ..errors import one_line
from ..features.parallel.mesh import all_reduce_max
from ..interop.copies import hookless_copy
from ..options import Options
from .meters import peak_bytes_of
from .metrics import relative_error

ALONE, PEER = "sd_npu, one rank", "diffusers, Ulysses"


def _with_diffusers_ulysses(model: Any) -> Any:
    copied = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    # It picks a card by dividing by their number.
    with mock.patch("torch.accelerator.device_count", return_value=1) if model.device.type == "cpu" else nullcontext():
        copied.enable_parallelism(config=ContextParallelConfig(ulysses_degree=dist.get_world_size()))
    return copied


@torch.no_grad()
def run_benchmark(
    model: Any, inputs: dict[str, Any], options: Options, rounds: int, announce: Callable[[str], None]
) -> dict[str, Any]:
    """Times the contenders. Rank 0 gets values for `json.dumps`. A step's time is that of the slowest rank."""
    ours = accelerate(hookless_copy(model), **vars(options))
    models = {ALONE: accelerate(hookless_copy(model), **vars(replace(options, parallel=None)))}
    models[f"sd_npu, {options.parallel}"] = ours
    outputs: dict[str, Any] = {}
    skipped = {}

    def step(name: str) -> None:
        if name != ALONE or dist.get_rank() == 0:
            # The copy waits for diffusers' last collective, which it only starts.
            outputs[name] = models[name](**inputs, return_dict=False)[0].clone()

    def timed(name: str) -> float:
        all_reduce_max([0])  # a barrier
        return all_reduce_max([seconds_of(partial(step, name), model.device)])[0]

    announce("First calls")
    first_calls = {name: timed(name) for name in models}
    try:
        models[PEER] = _with_diffusers_ulysses(model)
        first_calls[PEER] = timed(PEER)
    except Exception as error:  # no plan for this family, or sizes that it cannot divide: the same on every rank
        models.pop(PEER, None)
        skipped[PEER] = one_line(error)
    times: dict[str, list[float]] = {name: [] for name in models}
    peaks: dict[str, int | None] = {}
    for index in range(rounds):
        announce(f"Round {index + 1} of {rounds}")
        for name in models:
            peaks[name] = peak_bytes_of(lambda name=name: times[name].append(timed(name)), model.device)  # type: ignore[misc]
    rows = [
        {
            "name": name,
            "step_s": statistics.median(times[name]),
            "step_min_s": min(times[name]),
            "step_max_s": max(times[name]),
            "speedup": statistics.median(times[ALONE]) / statistics.median(times[name]),
            "first_call_s": first_calls[name],
            "peak_bytes": peaks[name],
            "error_vs_one_rank": relative_error(outputs[name], outputs[ALONE]),
        }
        for name in (models if dist.get_rank() == 0 else ())
    ]
    return {
        "format_version": 1,
        "measured_on": f"{dist.get_world_size()} ranks of {device_name(model.device)}",
        "dtype": dtype_name(model.dtype),
        "rounds": rounds,
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "matmul_flops": None,
        "results": rows,
        "skipped": skipped,
        "report": report(ours).to_dict(),
    }
