"""The names of npu-adapter 0.2.0, on sd_npu's own operators. docs/adapter.md lists what differs."""

import os
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import ops
from .devices.ascend import load_torch_npu
from .devices.choice import has_npu, pick_device
from .devices.runtime import device_name
from .features.parallel.long_context import LongContextAttention
from .features.parallel.mesh import join_process_group
from .runtime.backend import Backend

__all__ = [
    "HAS_NPU",
    "adapt_to_accelerator_device",
    "adapter_gelu",
    "adapter_norm",
    "adapter_rmsnorm",
    "adpater_rmsnorm",
    "apply_rotary_pos_emb_adapter",
    "contiguous_for_channels_last_3d_memory_format",
    "deterministic_on",
    "get_compiler_backend",
    "get_longcontext_attention",
    "has_npu",
    "init_distributed_adapter",
]
HAS_NPU: bool
_SEED = 42


def __getattr__(name: str) -> bool:
    if name == "HAS_NPU":  # asked late, so that importing this starts nothing
        return has_npu()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def adapt_to_accelerator_device() -> None:
    """On an NPU, makes "cuda" mean the NPU and stops operators being compiled one by one, for the whole process."""
    if has_npu():
        npu = load_torch_npu().npu
        from torch_npu.contrib import transfer_to_npu  # noqa: F401  (importing it is the switch)

        npu.set_compile_mode(jit_compile=False)
        npu.config.allow_internal_format = False
        npu.set_per_process_memory_fraction(0.99)
    print(f"sd_npu.adapter: running on {device_name(pick_device())}")


def init_distributed_adapter() -> None:
    """Joins torchrun's process group, and selects this rank's card. Without torchrun it does nothing."""
    if os.environ.get("LOCAL_RANK"):
        join_process_group(with_gloo=False)  # TorchAir would take a group that has gloo too for one on the CPU


def deterministic_on() -> None:
    """Turns on deterministic kernels and seeds every generator with 42, process-wide. Call it before any other work."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if has_npu():
        os.environ.update(HCCL_DETERMINISTIC="true", CLOSE_MATMUL_K_SHIFT="1")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.manual_seed(_SEED)


def get_longcontext_attention() -> nn.Module:
    """Attention over a sequence of which each rank holds an equal, consecutive part."""
    return LongContextAttention()


def get_compiler_backend() -> Any:
    return Backend(gelu="exact") if has_npu() else "inductor"


def contiguous_for_channels_last_3d_memory_format(tensor: Tensor) -> Tensor:
    return ops.channels_last(tensor)


def adapter_gelu(x: Tensor) -> Tensor:
    """fast_gelu on an NPU, and the tanh form elsewhere."""
    return ops.fast_gelu(x) if x.device.type == "npu" else ops.gelu(x, "tanh")


def adapter_norm(self: Any, x: Tensor) -> Tensor:
    """RMSNorm, to be used as the forward of a module that has `weight` and `eps`."""
    return ops.rms_norm(x, self.weight, self.eps)


def adapter_rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm. The result is in x's dtype on an NPU, and elsewhere in the weight's."""
    if x.device.type == "npu":
        return ops.rms_norm(x, weight, eps)
    out = ops.rms_norm(x.to(torch.promote_types(x.dtype, weight.dtype)), weight, eps)
    return out.to(weight.dtype) if weight.itemsize == 2 else out


adpater_rmsnorm = adapter_rmsnorm


def apply_rotary_pos_emb_adapter(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Half-mode RoPE. The tables broadcast to q and k once they have a new axis at `unsqueeze_dim`."""
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)

    def rotated(x: Tensor) -> Tensor:
        dtype = x.dtype if x.device.type == "npu" else torch.promote_types(x.dtype, cos.dtype)
        shape = torch.broadcast_shapes(x.shape, cos.shape)
        tables = [table[(None,) * (len(shape) - table.ndim)] for table in (cos, sin)]
        heads = next((axis for axis in (2, 1) if len(shape) == 4 and tables[0].shape[axis] == 1), None)
        x = x.to(dtype).expand(shape)
        if heads is None:  # not attention's usual shape: every row is a token
            cosines, sines = (table.expand(shape).reshape(-1, shape[-1]) for table in tables)
            return ops.rope(x.reshape(1, -1, 1, shape[-1]), cosines, sines, "half").reshape(shape)
        x = x.transpose(heads, 2)
        cosines, sines = (table.squeeze(heads).expand(-1, x.shape[1], -1) for table in tables)
        return ops.rope(x, cosines, sines, "half").transpose(heads, 2)

    return rotated(q), rotated(k)
