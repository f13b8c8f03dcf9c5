"""Picks the kernels for a tensor. They follow its device, never the host's."""

import torch

from ..devices import ascend
from ..options import KernelChoice
from . import ascend as _registers_its_kernels  # noqa: F401
from . import ascend_attention as _registers_its_attention  # noqa: F401
from . import ascend_quantized as _registers_its_products  # noqa: F401
from . import cuda as _registers_cudas_kernels  # noqa: F401
from . import mindiesd as _registers_its_candidates  # noqa: F401
from .cpu import cpu_kernels
from .reference import Kernels
from .registry import Table
from .spatial import SpatialKernels
from .spatial_cpu import cpu_spatial_kernels


def _on_ascend(cls: type[Table], choice: KernelChoice, dtype: torch.dtype, needed: str | None = None) -> Table:
    chip = ascend.current_chip()
    ascend.require_dtype(chip, dtype)
    lacking = f" (which has no {needed})" if needed and needed not in chip.operators else ""
    return cls() if choice == "torch" else cls.resolve(f"ascend {chip.name}{lacking}", "npu", dtype, chip=chip)


def select_kernels(choice: KernelChoice, device: torch.device, dtype: torch.dtype) -> Kernels:
    # device.type, not is_cuda, which transfer_to_npu makes true for NPU tensors.
    if choice == "ascend" or device.type == "npu":
        return _on_ascend(Kernels, choice, dtype)
    if choice == "auto" and device.type == "cuda":
        return Kernels.resolve("torch", "cuda", dtype)
    return cpu_kernels(dtype) if choice == "auto" and device.type == "cpu" else Kernels()


def select_spatial_kernels(choice: KernelChoice, device: torch.device, dtype: torch.dtype) -> SpatialKernels:
    if choice == "ascend" or device.type == "npu":
        return _on_ascend(SpatialKernels, choice, dtype, "npu_group_norm_silu")
    if choice == "auto" and device.type == "cuda":
        return SpatialKernels.resolve("torch (channels-last if faster)", "cuda", dtype)
    return cpu_spatial_kernels(dtype) if choice == "auto" and device.type == "cpu" else SpatialKernels()
