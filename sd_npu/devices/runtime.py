"""A device at work: its name, its clock and how it rounds."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from . import ascend, cpu


def device_name(device: torch.device) -> str:
    return cpu.cpu_name() if device.type == "cpu" else str(torch.get_device_module(device).get_device_name(device))


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def seconds_of(run: Callable[[], Any], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def current_card(device: torch.device) -> AbstractContextManager[Any]:
    """Makes the device current, and puts back the one that was."""
    return nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)


def rounding_dtype(device: torch.device, dtype: torch.dtype, convolves: bool) -> torch.dtype:
    """The dtype that rounds as the device's products do. For float32, cards use TF32 or HF32: float16's digits."""
    if dtype != torch.float32 or device.type not in ("npu", "cuda"):
        return dtype
    if device.type == "npu":  # convolutions do by default, and matrix products when they are allowed to
        return torch.float16 if convolves or ascend.load_torch_npu().npu.matmul.allow_hf32 else dtype
    matmul = torch.backends.cuda.matmul
    is_allowed = matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32
    return torch.float16 if convolves or is_allowed else dtype
