"""Brings what a denoiser is given to the host, in a few numbers and one transfer, so that a change in it can be seen.

Values are read, and not version counters: `torch.inference_mode` and `.data` both go round those.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...blocks.host_linear import HostLinear
from ...interop import hooks
from ...interop.copies import PLAIN_TENSORS, descendants
from ...interop.lora import adapter_state, is_wrapper

_READ_WHOLE = 4096
_WEIGHTS_READ = 8  # of each layer


@functools.lru_cache(maxsize=64)
def _mixture(length: int, device: torch.device) -> Tensor:
    """Uneven weights for a row's sum, so that a reordering shows. They use no random numbers."""
    return (1 + torch.arange(length, dtype=torch.float64).square().cos()).float().to(device)


def sketch(x: Tensor) -> Tensor:
    """x if it is small, or else a weighted sum of each of its rows. It is linear, and any edit moves it."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    if x.numel() <= _READ_WHOLE or x.ndim < 2:
        return x.float().flatten()
    rows = x.flatten(-2) if x.shape[-1] < 8 else x
    return (rows.float().nan_to_num(0, 1e4, -1e4) * _mixture(rows.shape[-1], x.device)).sum(-1).flatten()


def to_host(vectors: Sequence[Tensor]) -> list[np.ndarray]:
    """Copies of float32 vectors on the host. It is one sync, wherever they are."""
    arrived = {}
    for is_cpu in {x.is_cpu for x in vectors}:
        group = [x for x in vectors if x.is_cpu == is_cpu]
        joined = torch.cat([x.to(group[0].device) for x in group]).numpy(force=True)
        arrived[is_cpu] = iter(np.split(joined, np.cumsum([len(x) for x in group])))
    return [next(arrived[x.is_cpu]) for x in vectors]


def _checksums(weights: Iterable[Tensor]) -> list[Tensor]:
    """Sums of the bytes of each weight's first values. Their total is the same wherever the weights are offloaded."""
    groups = defaultdict(list)
    for weight in weights:
        if type(weight) in PLAIN_TENSORS and weight.ndim > 1 and weight.is_contiguous() and not weight.is_meta:
            groups[weight.device].append(weight.detach().view(-1)[:_WEIGHTS_READ].view(torch.uint8))
    return [torch.cat(group).float().sum()[None] for group in groups.values()]


def model_state(model: nn.Module) -> tuple[list[Any], list[Tensor]]:
    """What a callback can change in the model itself: its adapters' settings, and checksums of its weights."""
    settings: list[Any] = []
    weights: list[Any] = []
    modules = descendants(model)
    for module in modules:
        if is_wrapper(module):
            settings.append(adapter_state(module))
        if (processor := vars(module).get("processor", module._modules.get("processor"))) is not None:
            scale = getattr(processor, "scale", None)  # an IP-Adapter's
            settings.append((type(processor), None if isinstance(scale, Tensor) else repr(scale)))
        weights.append(module.host.original if isinstance(module, HostLinear) else module._parameters.get("weight"))
    # Weights that are on their way, or on disk, hold no values.
    return settings, [] if hooks.owner_of_weights(modules[:1], needs_values=False) else _checksums(weights)
