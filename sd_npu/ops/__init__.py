"""The fused operators. Each takes `kernels="auto" | "ascend" | "torch"`, with the meaning it has in `accelerate`."""

from .functional import (
    ada_layer_norm,
    attention,
    channels_last,
    fast_gelu,
    gated_residual,
    gelu,
    rms_norm,
    rms_norm_rope,
    rope,
    sparse_attention,
)

__all__ = [
    "ada_layer_norm",
    "attention",
    "channels_last",
    "fast_gelu",
    "gated_residual",
    "gelu",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "sparse_attention",
]
