"""Whether compiling pays back within one request. It goes by counted FLOPs and assumed rates, and never by a clock."""

from typing import Any, NamedTuple

import torch

from ..features.parallel.cost import TEXT_TOKENS, Workload
from ..loading.source import ModelSource
from ..ops.formats import FORMATS
from ..options import Options

COMPILE_SECONDS = 30
_USUAL_STEPS = 28


class _Rates(NamedTuple):
    flops: float  # a second, uncompiled
    saved: float  # the fraction of a step that compiling saves
    saved_in_8_bits: float


# On a CPU our own kernels do most of the fusing. On a GPU it is all Inductor's, that of quantising too.
_RATES = {"cpu": _Rates(3e11, 0.05, 0.05), "cuda": _Rates(3e14, 0.25, 0.6)}


def seconds_saved(source: ModelSource, request: dict[str, Any], device: torch.device, options: Options) -> float:
    """The time that compiled blocks are modelled to save in that request. A UNet's blocks save none to speak of."""
    if not source.spec.splits_tokens:
        return 0
    work = Workload.of(source.config, source.tokens(request) + TEXT_TOKENS, source.branches(request))
    in_a_block = 2 * work.tokens * (work.weights + 2 * work.tokens * work.heads * work.head_size)
    steps = {**source.arguments, **request}.get("num_inference_steps") or _USUAL_STEPS
    steps /= cache.speedup if (cache := options.cache_settings) else 1
    rates, ranks = _RATES[device.type], options.parallel.ranks if options.parallel else 1
    in_8_bits = options.quantize is not None and FORMATS[options.quantize].rounds_activations
    seconds = in_a_block * work.blocks * work.branches * steps / (rates.flops * ranks)
    return seconds * (rates.saved_in_8_bits if in_8_bits else rates.saved)


def is_worth_compiling(source: ModelSource, request: dict[str, Any], device: torch.device, options: Options) -> bool:
    """Whether to leave compiling on for one request. On an NPU that costs nothing: it only loads cached graphs."""
    if device.type not in _RATES or options.graph != "auto" or options.asks_for_ascend:
        return True
    return seconds_saved(source, request, device, options) > COMPILE_SECONDS
