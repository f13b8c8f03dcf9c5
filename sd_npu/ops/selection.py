"""Picks the kernels for a tensor. They follow its device, never the host's."""

import torch

from ..devices import ascend
from ..options import KernelChoice
from .ascend import AscendKernels
from .cpu import cpu_kernels
from .reference import Kernels
from .spatial import AscendSpatialKernels, SpatialKernels, TimedLayoutKernels
from .spatial_cpu import cpu_spatial_kernels


def select_kernels(choice: KernelChoice, device: torch.device, dtype: torch.dtype) -> Kernels:
    # device.type, not is_cuda, which transfer_to_npu makes true for NPU tensors.
    if choice == "ascend" or device.type == "npu":
        chip = ascend.current_chip()
        ascend.require_dtype(chip, dtype)
        return Kernels() if choice == "torch" else AscendKernels(chip)
    if choice == "auto" and device.type == "cpu":
        return cpu_kernels(dtype)
    return Kernels()


def select_spatial_kernels(choice: KernelChoice, device: torch.device, dtype: torch.dtype) -> SpatialKernels:
    if choice == "ascend" or device.type == "npu":
        kernels = select_kernels(choice, device, dtype)
        return AscendSpatialKernels(kernels) if isinstance(kernels, AscendKernels) else SpatialKernels()
    if choice == "torch" or device.type not in ("cpu", "cuda"):
        return SpatialKernels()
    return cpu_spatial_kernels(dtype) if device.type == "cpu" else TimedLayoutKernels(device, dtype)
