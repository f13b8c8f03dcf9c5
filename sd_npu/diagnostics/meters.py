"""Measures the peak memory, the host syncs and the arithmetic of one call."""

import gc
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ..devices.pages import trim_heap


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes_of(run: Callable[[], Any], device: torch.device) -> int | None:
    """The most memory that `run` adds to what was in use before it. None where the system cannot tell."""
    gc.collect()
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        run()
        return backend.max_memory_allocated(device) - before
    try:
        trim_heap()  # or memory that an earlier call freed would count as already in use
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _resident_peak()
    except (IndexError, OSError, TypeError):
        run()
        return None
    run()
    return _resident_peak() - before


def host_syncs_of(run: Callable[[], Any], device: torch.device) -> int | None:
    """How often `run` waits for the device, by torch's own debug mode. None on a device that has no such mode."""
    if not hasattr(backend := torch.get_device_module(device), "set_sync_debug_mode"):
        return None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        backend.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            backend.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(x.message) for x in caught)


class ProductCounter(TorchFunctionMode):
    """Counts the floating-point operations of linear layers and attention in eager code."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if func is F.linear:
            self.flops += 2 * out.numel() * args[0].shape[-1]
        elif func is F.scaled_dot_product_attention:
            key = kwargs["key"] if "key" in kwargs else args[1]
            self.flops += 4 * out.numel() * key.shape[-2]
        return out
