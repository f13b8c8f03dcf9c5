"""Measures the rows of the benchmark suite. It runs in a child process, which a row may crash."""

import copy
import gc
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..api import accelerate, report
from ..compiler.static import warming
from ..devices.choice import dtype_name
from ..devices.runtime import device_name, require_alive, seconds_of
from ..errors import UnsupportedError, one_line
from ..interop.copies import hookless_copy
from ..interop.schedulers import cached_steps
from ..loading.pipeline import placement
from ..ops.formats import FORMATS
from ..ops.selection import select_kernels
from ..options import Options
from ..options.cache import Cache
from ..options.sparse import Sparse
from . import workloads
from .bench import run_step, with_compiled_blocks, with_torchao
from .child import send
from .meters import host_syncs_of, peak_bytes_of
from .metrics import relative_error
from .step_inputs import step_inputs
from .suite import VARIANTS, Settings

_REQUEST_STEPS = 10
# Random weights have no structure for a guard to find, so these run at the rate that they aim for.
_UNGUARDED: dict[str, Any] = {
    "sparse": Sparse(tolerance=None, dense=0),
    "balanced": Cache(dense=0.04, tolerance=math.inf),
}


@cache
def _workload(family: str, settings: Settings) -> tuple[Any, dict[str, Any]]:
    device, dtype = placement(settings.device, settings.dtype, Options())
    model, release = workloads.real_width_model(family, device, dtype), workloads.RELEASES[family]
    columns, rows = (side // release.pixels_per_token for side in settings.size_of(family, device.type))
    frames = 1 + (settings.frames_on(device.type) - 1) // (release.frames_per_token or math.inf)
    return model, step_inputs(model, rows, columns, int(frames))


def _contender(stock: Any, name: str) -> Any:
    variant = VARIANTS[name]
    if mode := variant.options.get("quantize"):
        kernels = select_kernels("auto", stock.device, stock.dtype)
        FORMATS[mode].require(kernels, stock.dtype)
        if FORMATS[mode].is_float8 and stock.device.type == "cpu":
            raise UnsupportedError(f"a CPU has no {mode} product")
    if variant.by == "torchao":
        return with_torchao(stock, mode or "")
    if variant.by != "sd_npu":
        return with_compiled_blocks(hookless_copy(stock)) if variant.by == "torch" else stock
    options = {key: _UNGUARDED.get(x, x) for key, x in variant.options.items()}
    if "memory" not in options:
        return accelerate(hookless_copy(stock), **options)
    return accelerate(copy.deepcopy(stock), **options)  # it moves the weights, so it needs its own


def _request(model: Any, inputs: dict[str, Any]) -> Tensor:
    """A few steps on the same latents, for an option that works across steps."""
    with cached_steps(torch.linspace(1, 0, _REQUEST_STEPS + 1)) as steps:
        outputs = [run_step(model, inputs) for _ in steps]
    return outputs[-1]


def _measure(family: str, name: str, settings: Settings) -> dict[str, Any]:
    stock, inputs = _workload(family, settings)
    device, variant, model = stock.device, VARIANTS[name], _contender(stock, name)
    steps = _REQUEST_STEPS if variant.spans_steps else 1
    eager = partial(run_step, stock, inputs)
    run: Callable[[], Tensor] = partial(_request if variant.spans_steps else run_step, model, inputs)
    with warming():
        first_call = seconds_of(run, device)
    if (attention := report(model).attention) and not attention["sparse_calls"]:
        raise UnsupportedError("attention stays dense at this size")
    error = relative_error(run(), eager())
    times = [(seconds_of(run, device) / steps, seconds_of(eager, device)) for _ in range(settings.rounds)]
    own, syncs, told = [x for x, _ in times], host_syncs_of(run, device), report(model)
    return {
        "step_s": statistics.median(own),
        "step_min_s": min(own),
        "step_max_s": max(own),
        "speedup": statistics.median(theirs / ours for ours, theirs in times),
        "first_call_s": first_call,
        "error_vs_stock": None if "cache" in variant.options or not math.isfinite(error) else error,
        "is_finite": math.isfinite(error),
        "peak_bytes": peak_bytes_of(run, device),
        "host_syncs": None if syncs is None else syncs / steps,
        "remarks": "\n".join([*told.fallbacks, *told.notes]),
    }


@torch.no_grad()
def main(given: str, rows: str, deadline: str) -> None:
    """Sends the machine, then a result for each row, until the time of `deadline` has passed."""
    warnings.simplefilter("ignore")  # the report has ours
    settings = Settings._make(tuple(x) if isinstance(x, list) else x for x in json.loads(given))
    device, dtype = placement(settings.device, settings.dtype, Options())
    send({"machine": {"measured_on": device_name(device), "dtype": dtype_name(dtype)}})
    for family, name in json.loads(rows):
        if time.time() > float(deadline):
            return
        try:
            result = _measure(family, name, settings)
        except (UnsupportedError, ImportError) as error:
            result = {"skipped": one_line(error)}
        except Exception as error:
            require_alive(device)
            result = {"failed": f"{type(error).__name__}: {one_line(error)}"}
        send(result)
        torch._dynamo.reset()
        gc.collect()
