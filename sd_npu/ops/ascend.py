"""torch_npu's kernels for norms, activations and RoPE. Each keeps to its documented limits, or passes the call on.

Adaptive LayerNorm and the gated residual need none: `layer_norm` and `addcmul` are one kernel each on Ascend.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices.ascend import A2, A3, ASCEND_950, cann_before
from .reference import GeluForm, RopeMode, RopeTables, turned
from .registry import is_traced, register
from .spatial import SpatialKernels

_npu = partial(register, device="npu")


def _can_use(k: Any, operator: str, within_limits: bool = True) -> bool:
    """Whether the vendor's operator takes this call. If not, the report is told why."""
    if operator not in k.chip.operators:
        why = f"it is not documented for Ascend {k.chip.name}"
    elif operator not in k.vendor_operators:
        why = "the installed torch_npu lacks it"
    elif not within_limits:
        why = f"Ascend {k.chip.name} has no kernel for this mode, shape or dtype"
    else:
        return True
    k.decline(f"The work of {operator}", why)
    return False


@_npu("gelu", name="npu_fast_gelu")
def _fast_gelu(k: Any, x: Tensor, form: GeluForm) -> Tensor | None:
    return k.npu.npu_fast_gelu(x) if form == "fast" and _can_use(k, "npu_fast_gelu", x.ndim <= 8) else None


def _needs_own_erf(k: Any, form: GeluForm) -> bool:
    """Whether F.gelu would be wrong: before the 950, it computes the tanh form whatever it is asked for."""
    return form == "none" and k.chip != ASCEND_950


@_npu("gelu", name="npu_gelu")
def _exact_gelu(k: Any, x: Tensor, form: GeluForm) -> Tensor | None:
    is_usable = _needs_own_erf(k, form) and _can_use(k, "npu_gelu", x.ndim <= 8)
    return k.npu.npu_gelu(x, approximate="none") if is_usable else None


def erf_gelu(x: Tensor) -> Tensor:
    wide = x.float()
    return (0.5 * wide * (1 + torch.erf(wide * 0.5**0.5))).to(x.dtype)


@_npu("gelu", name="erf GELU", is_candidate=False)
def _written_out_gelu(k: Any, x: Tensor, form: GeluForm) -> Tensor | None:
    return erf_gelu(x) if _needs_own_erf(k, form) else None


@_npu("swiglu", name="npu_swiglu")
def _swiglu(k: Any, x: Tensor) -> Tensor | None:
    return k.npu.npu_swiglu(x.contiguous()) if _can_use(k, "npu_swiglu", x.ndim < 8 and x.numel() > 0) else None


def _stacked_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    """The layers' outputs, stacked. Each product writes into its place; a graph's compiler sees to that itself."""
    if is_traced():
        return torch.stack([F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)])
    out, rows = x.new_empty(len(weights), *x.shape[:-1], len(weights[0])), x.reshape(-1, x.shape[-1])
    for place, weight, bias in zip(out.view(len(weights), rows.shape[0], -1), weights, biases, strict=True):
        if bias is None:
            torch.mm(rows, weight.T, out=place)
        else:
            torch.addmm(bias, rows, weight.T, out=place)
    return out


# A composite, so that it stays whole until a graph is lowered.
_library = torch.library.Library("sd_npu", "FRAGMENT")
_library.define("stacked_linear(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor")
_library.impl("stacked_linear", _stacked_linear, "CompositeImplicitAutograd")


@_npu("swiglu_linear", name="npu_swiglu")
def _swiglu_linear(k: Any, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor | None:
    """Applies `npu_swiglu` to the two layers' stacked outputs.

    The operator takes one tensor. Halved along its first axis, that needs no copy of the weights or the outputs.
    """
    if not _can_use(k, "npu_swiglu", x.ndim < 7 and x.numel() > 0):
        return None
    return k.npu.npu_swiglu(torch.ops.sd_npu.stacked_linear(x, list(weights), list(biases)), dim=0).squeeze(0)


@_npu("rms_norm", name="npu_rms_norm")
def _rms_norm(k: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    row_fits = k.chip.bfloat16 or x.shape[-1] * x.element_size() >= 32
    if not _can_use(k, "npu_rms_norm", 2 <= x.ndim <= 8 and row_fits and x.numel() > 0):
        return None
    if weight is None:
        weight = torch.ones(x.shape[-1], dtype=x.dtype, device=x.device)
    elif not (weight.dtype == torch.float32 and k.chip.bfloat16):  # from A2 on, fp32 weights suit any input
        weight = weight.to(x.dtype)
    return k.npu.npu_rms_norm(x, weight, epsilon=eps)[0]


@_npu("group_norm_silu", name="npu_group_norm_silu")
def _group_norm_silu(
    k: SpatialKernels, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float
) -> Tensor | None:
    if not _can_use(k, "npu_group_norm_silu", x.numel() > 0 and x.dtype == weight.dtype == bias.dtype):
        return None
    return k.npu.npu_group_norm_silu(x.contiguous(), weight, bias, groups, eps)[0]


@_npu("table_dtype", name="npu_rotary_mul", is_candidate=False)
def _table_dtype(k: Any, dtype: torch.dtype, mode: RopeMode) -> torch.dtype:
    # The kernel would cast the tables to the input's dtype on every call.
    rotates = "npu_rotary_mul" in k.vendor_operators and (mode == "half" or not k.chip.legacy_rope)
    return dtype if rotates else torch.float32


@torch.compiler.assume_constant_result
def _takes_a_matrix() -> bool:
    """Whether `npu_rotary_mul` takes a rotation matrix. A CANN before 9.0 would ignore it."""
    has_argument = any(x.name == "rotate" for x in torch.ops.npu.npu_rotary_mul.default._schema.arguments)
    return has_argument and not cann_before("9.0")


@_npu("rope", name="npu_rotary_mul, matrix")
def _partial_rope(k: Any, x: Tensor, tables: RopeTables, mode: RopeMode) -> Tensor | None:
    """Applies RoPE to a part of each head, with no copy of that part or of the rest."""
    (batch, _, heads, head_size), width = x.shape, tables.cos.shape[-1]
    if width == head_size or mode != "half" or k.chip not in (A2, A3) or not k.uses("npu_rotary_mul"):
        return None
    if not _takes_a_matrix() or head_size >= 896 or batch >= 1000 or heads >= 1000:
        return None
    rest, channels = head_size - width, torch.arange(width, device=x.device)
    matrix = F.pad(turned((channels[:, None] == channels).to(x.dtype), mode), (0, rest, 0, rest))
    cos, sin = F.pad(tables.cos, (0, rest), value=1), F.pad(tables.sin, (0, rest))
    return k.npu.npu_rotary_mul(x, cos, sin, rotate=matrix)


def _with_shared_tables(x: Tensor, tables: RopeTables) -> tuple[Tensor, RopeTables]:
    """Reshapes x and the tables so that one table serves all heads and samples, as interleaved RoPE requires.

    Heads or samples whose tables differ count as further tokens.
    """
    if tables.cos.shape[2] == x.shape[2] and (x.shape[2] != 1 or x.shape[3] >= 896):
        width = math.gcd(x.shape[3], 128)
        x, *parts = (y.reshape(y.shape[0], -1, 1, width) for y in (x, *tables))
        tables = RopeTables(*parts)
    if tables.cos.shape[0] != 1:
        x, *parts = (y.flatten(0, 1)[None] for y in (x, *tables))
        tables = RopeTables(*parts)
    return x, tables


@_npu("rope", name="npu_rotary_mul")
def _rope(k: Any, x: Tensor, tables: RopeTables, mode: RopeMode) -> Tensor | None:
    if tables.cos.shape[-1] != x.shape[-1]:  # the reference cuts that part out, and comes back
        return None
    shape = x.shape
    if mode == "interleaved" and not k.chip.legacy_rope:
        x, tables = _with_shared_tables(x, tables)
    elif tables.cos.shape[2] != 1 and tables.cos.shape[0] != shape[0]:  # tables for each head must be for each sample
        tables = RopeTables(*(table.expand(shape).contiguous() for table in tables))
    batch, _, heads, head_size = x.shape
    if k.chip.legacy_rope:
        fits = mode == "half" and head_size == 128 and tables.cos.shape[2] == 1
    elif mode == "half":
        fits = head_size < 896 and batch < 1000 and heads < 1000
    else:
        fits = head_size < 896 and batch * heads < 1000
    if not _can_use(k, "npu_rotary_mul", fits):
        return None
    if mode == "half":  # the default, and the only mode of releases whose operator has no such argument
        return k.npu.npu_rotary_mul(x, tables.cos, tables.sin)
    out = k.npu.npu_rotary_mul(x, tables.cos, tables.sin, rotary_mode="interleave")
    return out if out.shape == shape else out.view(shape)
