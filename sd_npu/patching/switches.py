"""For comparing settings on one pipeline, while it keeps what it has compiled and checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..families.stand_in import StandInLinear
from ..options.cache import Cache, CacheChoice
from ..quantize.layer import Coding, Int8Linear
from . import weights
from .patch import attach, detach, patch_of
from .session import Session
from .targets import denoisers_of, named_modules


def _sessions(pipe: Any) -> set[Session]:
    return {patch.session for model in denoisers_of(pipe) if (patch := patch_of(model))}


def switch_cache(pipe: Any, choice: CacheChoice | Cache | None) -> None:
    for session in _sessions(pipe):
        session.use_cache(choice)


def skipped_so_far(pipe: Any) -> int:
    """Of the steps of the current request."""
    return sum(session.cache.counts["skipped"] for session in _sessions(pipe) if session.cache)


@contextmanager
def stock_meanwhile(pipe: Any) -> Iterator[None]:
    """The weights must not be changed meanwhile."""
    modules = [module for _, module in named_modules(pipe)]
    patches = {module: patch for module in modules if (patch := patch_of(module))}
    layers: weights.Plan = {layer: type(layer) for layer in modules if isinstance(layer, StandInLinear)}
    coding = next((layer.coding for layer in layers if isinstance(layer, Int8Linear)), Coding())
    parked = {layer: layer.parked() for layer in layers if isinstance(layer, Int8Linear)}  # sooner than encoding again
    weights.convert(dict.fromkeys(layers, nn.Linear))
    for module in patches:
        detach(module)
    try:
        yield
    finally:
        weights.convert(layers, coding.with_activations, coding.kernels, parked)
        for module, patch in patches.items():
            attach(module, patch)
