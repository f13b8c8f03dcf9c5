"""The kernels of torch_npu. Each keeps to the vendor's documented limits, and passes the call on beyond them.

Adaptive LayerNorm and the gated residual need none: `layer_norm` and `addcmul` are one kernel each on Ascend.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..devices.ascend import ASCEND_950, FUSED_GELU
from .reference import NO_KEYS, TORCH, GeluForm, Mask, Quantized, RopeMode, RopeTables
from .registry import register
from .spatial import SpatialKernels

# The attention operators default to a window, which for npu_prompt_flash_attention makes any mask causal.
_NO_WINDOW = 2**31 - 1
_INFER, _FUSION, _PROMPT = "npu_fused_infer_attention_score", "npu_fusion_attention", "npu_prompt_flash_attention"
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


@_npu("quantize", name="npu_rotate_quant")
def _rotate_quant(k: Any, inputs: Sequence[Tensor], rotation: Tensor) -> Quantized | None:
    width = inputs[0].shape[-1] if len(inputs) == 1 else sum([x.shape[-1] for x in inputs])
    if "npu_rotate_quant" not in k.vendor_operators or not 128 <= width <= 16000 or rotation.shape[0] < 16:
        return None
    x = inputs[0] if len(inputs) == 1 else torch.cat(list(inputs), -1)
    return Quantized(*k.npu.npu_rotate_quant(x.reshape(-1, width), rotation, dst_dtype=torch.int8))


@_npu("quantize", name="npu_dynamic_quant")
def _quantize(k: Any, inputs: Sequence[Tensor], rotation: Tensor) -> Quantized:
    return Quantized(*k.npu.npu_dynamic_quant(k.rotate(inputs, rotation)))


@_npu("int8_linear", name=FUSED_GELU)
def _int8_linear_gelu(
    k: Any, x: Quantized, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: GeluForm | None, dtype: torch.dtype
) -> Tensor | None:
    if gelu not in ("none", "tanh") or FUSED_GELU not in k.vendor_operators:
        return None
    # The scales' dtype sets the output's: float32 gives float16. They were rounded to the model's dtype when made.
    scales, form = (
        scales.to(dtype) if dtype == torch.bfloat16 else scales,
        "gelu_erf" if gelu == "none" else "gelu_tanh",
    )
    return k.npu.npu_quant_matmul_gelu(x.values, weight.T, x.scales, scales, bias=bias, approximate=form)


@_npu("int8_linear", name="npu_quant_matmul")
def _int8_linear(
    k: Any, x: Quantized, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: GeluForm | None, dtype: torch.dtype
) -> Tensor:
    out = k.npu.npu_quant_matmul(x.values, weight.T, scales, pertoken_scale=x.scales, bias=bias, output_dtype=dtype)
    return out if gelu is None else k.gelu(out, gelu)


@_npu("int8_weight_linear", name="npu_weight_quant_batchmatmul")
def _int8_weight_linear(
    k: Any, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: GeluForm | None
) -> Tensor:
    bias = bias.float() if bias is not None and x.dtype == torch.bfloat16 else bias
    out = k.npu.npu_weight_quant_batchmatmul(x, weight.T, scales.to(x.dtype), bias=bias)
    return out if gelu is None else k.gelu(out, gelu)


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


@_npu("gelu", name="erf GELU", is_rival=False)
def _written_out_gelu(k: Any, x: Tensor, form: GeluForm) -> Tensor | None:
    return erf_gelu(x) if _needs_own_erf(k, form) else None


@_npu("rms_norm", name="npu_rms_norm")
def _rms_norm(k: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    row_fits = k.chip.bfloat16 or x.shape[-1] * x.element_size() >= 32
    if not _can_use(k, "npu_rms_norm", 2 <= x.ndim <= 8 and row_fits and x.numel() > 0):
        return None
    if weight is None:
        weight = x.new_ones(x.shape[-1])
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


@_npu("table_dtype", name="npu_rotary_mul", is_rival=False)
def _table_dtype(k: Any, dtype: torch.dtype, mode: RopeMode) -> torch.dtype:
    # The kernel would cast the tables to the input's dtype on every call.
    rotates = "npu_rotary_mul" in k.vendor_operators and (mode == "half" or not k.chip.legacy_rope)
    return dtype if rotates else torch.float32


@_npu("rope", name="npu_rotary_mul")
def _rope(k: Any, x: Tensor, tables: RopeTables, mode: RopeMode) -> Tensor | None:
    batch, _, heads, head_size = x.shape
    if k.chip.legacy_rope:
        fits = mode == "half" and head_size == 128
    elif mode == "half":
        fits = head_size < 896 and batch < 1000 and heads < 1000
    else:
        fits = head_size < 896 and batch * heads < 1000 and tables.cos.shape[0] == 1
    if not _can_use(k, "npu_rotary_mul", fits):
        return None
    if mode == "half":  # the default, and the only mode of releases whose operator has no such argument
        return k.npu.npu_rotary_mul(x, tables.cos, tables.sin)
    return k.npu.npu_rotary_mul(x, tables.cos, tables.sin, rotary_mode="interleave")


@_npu("prepare_mask", name="npu attention mask", is_rival=False)
def _prepare_mask(k: Any, mask: Tensor, like: Tensor, queries: int, keys: int) -> Mask:
    kept = TORCH.prepare_mask(mask, like, queries, keys).sdpa
    if kept.dtype != torch.bool:
        # Telling 0/-inf from a soft bias would take a host sync, and the fused kernels take no bias.
        return Mask(kept.to(like.dtype))
    # A query with no key gives zeros in SDPA and is undefined here: let it attend, and zero it afterwards.
    has_keys = kept.any(-1, keepdim=True)
    excluded = ~kept & has_keys
    heads = kept.shape[1]
    batch = kept.shape[0] if heads == 1 else like.shape[0]
    return Mask(kept, excluded.expand(batch, heads, queries, keys).contiguous(), ~has_keys.transpose(1, 2))


def _attends(k: Any, operator: str, query: Tensor, key: Tensor, mask: Mask | None) -> bool:
    """Whether the call is within that operator's documented limits."""
    batch, queries, heads, head_size = query.shape
    if operator not in k.vendor_operators or heads > 256 or (mask is not None and mask.excluded is None):
        return False
    if operator == _FUSION:
        return head_size <= 768 and max(queries, key.shape[1]) <= 1_000_000
    infers = query.dtype != torch.float32 and head_size <= 512 and head_size % 16 == 0
    infers = infers and heads * head_size < 65535 and (mask is None or mask.sdpa.shape[1] == 1)
    return infers and (operator == _INFER or (batch <= 128 and max(queries, key.shape[1]) <= 65535))


def _call(k: Any, operator: str, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, **settings: Any) -> Any:
    """The operator's results, with the output first and tokens before heads. `input_layout` is that inside."""
    settings["head_num" if operator == _FUSION else "num_heads"] = query.shape[2]
    if is_heads_first := settings["input_layout"] == "BNSD":
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    qkv, excluded = (query.contiguous(), key.contiguous(), value.contiguous()), None if mask is None else mask.excluded
    results = getattr(k.npu, operator)(*qkv, atten_mask=excluded, **settings)
    out, *rest = [results] if operator == _PROMPT else results
    return out.transpose(1, 2) if is_heads_first else out, *rest


def _attention(
    operator: str, heads_first: bool, k: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float
) -> Any:
    if not _attends(k, operator, query, key, mask):
        return None
    # A kernel that was chosen before this one may have left its results so.
    heads_first = heads_first or (bool(k.chosen) and not key.is_contiguous() and key.transpose(1, 2).is_contiguous())
    settings = {"scale_value": scale, "pre_tokens": _NO_WINDOW, "next_tokens": _NO_WINDOW}
    settings = settings if operator == _PROMPT else {"scale": scale}
    out = _call(k, operator, query, key, value, mask, input_layout="BNSD" if heads_first else "BSND", **settings)[0]
    return out if mask is None else out.masked_fill(mask.empty_rows, 0)


def _attention_with_lse(
    operator: str, k: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float
) -> tuple[Tensor, Tensor] | None:
    if not _attends(k, operator, query, key, mask):
        return None
    if operator == _INFER:
        out, lse = _call(k, operator, query, key, value, mask, input_layout="BSND", scale=scale, softmax_lse_flag=True)
    else:  # its statistics come eight times over
        out, top, total, *_ = _call(k, operator, query, key, value, mask, input_layout="BSND", scale=scale)
        lse = top[..., :1] + total[..., :1].log()
    lse = lse.transpose(1, 2)
    if mask is None:
        return out, lse
    return out.masked_fill(mask.empty_rows, 0), lse.masked_fill(mask.empty_rows, NO_KEYS)


for _operator in (_INFER, _FUSION, _PROMPT):
    _npu("attention", name=_operator)(partial(_attention, _operator, False))
    _npu("attention", name=f"{_operator}, BNSD", is_default=False)(partial(_attention, _operator, True))
for _operator in (_INFER, _FUSION):
    _npu("attention_with_lse", name=_operator)(partial(_attention_with_lse, _operator))


# These two only tell the report that no kernel above took the call.
@_npu("attention", name="npu attention mask", is_rival=False)
def _decline_attention(k: Any, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> None:
    is_additive = mask is not None and mask.sdpa.is_floating_point()
    why = "the mask is additive, not bool" if is_additive else "no fused kernel takes this dtype, shape or mask"
    k.decline("Attention", why)


@_npu("attention_with_lse", name="npu attention mask", is_rival=False)
def _decline_lse(k: Any, *arguments: Any) -> None:
    k.decline("Ring attention", "no fused kernel gives the log-sum-exp for this chip, dtype or mask")
