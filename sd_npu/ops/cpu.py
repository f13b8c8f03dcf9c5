"""The CPU's kernels: our C++ ones, and torch's widened to fp32 for a half type that the CPU only emulates."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import cpu
from . import native
from .native import int8
from .native.build import build_fallback
from .reference import TORCH, GeluForm, Kernels, Mask, NormInputs, Quantized, RopeMode, RopeTables, concat
from .registry import is_traced, register

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MIN_ROWS = 16  # below this a product is bound by reading the weight, and repacking it only adds to that
_WIDENED_TILE = 768
_ROTATIONS, _INT4_GROUPS = (32, 64, 128), (32, 64)


def _opaque_in_graphs(function: _Function, name: str, shape_of: Callable[..., Any]) -> _Function:
    """Wraps a function so that it is a custom operator when traced, and a direct call otherwise."""
    operator = torch.library.custom_op(f"sd_npu::{name}", function, mutates_args=(), device_types="cpu")
    operator.register_fake(shape_of)

    def call(first: Any, *rest: Any) -> Any:
        traced = is_traced() or type(first if isinstance(first, Tensor) else first[0]) is not Tensor
        return (operator if traced else function)(first, *rest)

    return cast(_Function, call)


def _linear_shape(inputs: Sequence[Tensor], weight: Tensor, *_: Any) -> Tensor:
    return weight.new_empty(*inputs[0].shape[:-1], weight.shape[0])


def _joined_shape(streams: Sequence[Tensor], *_: Any) -> Tensor:
    batch, _tokens, heads, head_size = streams[0].shape
    return streams[0].new_empty(batch, sum(stream.shape[1] for stream in streams), heads, head_size)


def _attended_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), native.empty_lse(query)


def _quantized_shapes(inputs: Sequence[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    tokens, width = math.prod(inputs[0].shape[:-1]), sum(part.shape[-1] for part in inputs)
    return inputs[0].new_empty(tokens, width, dtype=torch.int8), inputs[0].new_empty(tokens, dtype=torch.float32)


def _int8_linear_shape(x: Tensor, token_scales: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=rest[-1])


def _widened_linear(inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None, gelu: str | None) -> Tensor:
    """The product in fp32, a tile at a time, so that no fp32 copy of the weight or the output ever exists."""
    out = _linear_shape(inputs, weight)
    rows = zip(*(part.flatten(0, -2).split(_WIDENED_TILE) for part in (out, *inputs)), strict=True)
    for out_rows, *input_rows in rows:
        x = concat(input_rows, -1).float()
        for start in range(0, len(weight), _WIDENED_TILE):
            tile = slice(start, start + _WIDENED_TILE)
            y = F.linear(x, weight[tile].float(), None if bias is None else bias[tile].float())
            out_rows[:, tile] = y if gelu is None else TORCH.gelu(y, cast(GeluForm, gelu))
    return out


native_linear = _opaque_in_graphs(native.linear, "linear", _linear_shape)
native_attention = _opaque_in_graphs(native.attention, "attention", lambda query, *_: query.new_empty(query.shape))
native_attention_with_lse = _opaque_in_graphs(native.attention_with_lse, "attention_and_log_sum", _attended_shapes)
native_norm_rope = _opaque_in_graphs(native.norm_rope, "norm_rope", _joined_shape)
native_quantize = _opaque_in_graphs(int8.quantize, "quantize", _quantized_shapes)
native_norm_quantize = _opaque_in_graphs(int8.norm_quantize, "norm_quantize", lambda x, *_: _quantized_shapes([x]))
native_int8_weight_linear = _opaque_in_graphs(
    int8.int8_weight_linear, "int8_weight_linear", lambda x, values, *_: x.new_empty(x.shape[0], values.shape[0])
)
native_int4_weight_linear = _opaque_in_graphs(
    int8.int4_weight_linear, "int4_weight_linear", lambda x, values, *_: x.new_empty(x.shape[0], 8 * values.shape[1])
)
native_int8_linear = _opaque_in_graphs(int8.linear, "int8_linear", _int8_linear_shape)
widened_linear = _opaque_in_graphs(_widened_linear, "widened_linear", _linear_shape)


def all_on_cpu_in(dtype: torch.dtype | None, *tensors: Tensor | None) -> bool:
    return all(tensor is None or (tensor.dtype == dtype and tensor.device.type == "cpu") for tensor in tensors)


def _is_tall_product(dtype: torch.dtype | None, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the operands fit each other and have many rows. Torch words the error for those that do not fit."""
    leading = inputs[0].shape[:-1]
    return (
        all_on_cpu_in(dtype, *inputs, weight, bias)
        and all(part.shape[:-1] == leading for part in inputs)
        and sum(part.shape[-1] for part in inputs) == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        # Tokens count as many. Asking would compile again for a prompt on the other side of the limit.
        and math.prod(leading) >= (1 if len(leading) > 1 else _MIN_ROWS)
    )


def _native_head(head_size: int) -> bool:
    return head_size % native.MULTIPLE == 0 and head_size <= native.MAX_HEAD_SIZE


def _ours_are_widest(dtype: torch.dtype) -> bool:
    """Whether our kernels can be built for this dtype, and torch has no faster instructions: AMX, or native float16."""
    if (cpu.has_avx512() or cpu.has_amx()) and dtype != torch.float32 and cpu.multiplies_natively(dtype):
        return native.instruction_set(dtype) == "avx512-bf16" and not cpu.has_amx()
    return native.can_build(dtype)


def has_passes(dtype: torch.dtype) -> bool:
    """Whether our kernels are there for the passes between the products, whoever computes those."""
    return native.can_build(dtype) and build_fallback(native.library, dtype) is None


def has_products(dtype: torch.dtype) -> bool:
    return _ours_are_widest(dtype) and has_passes(dtype)


def _is_emulated(dtype: torch.dtype) -> bool:
    return not cpu.multiplies_natively(dtype)


_native = partial(register, device="cpu", suits=has_products)
_pass = partial(register, device="cpu", suits=has_passes)
_widened = partial(register, device="cpu", name="widening to fp32", suits=_is_emulated)


@_native("linear", name="cpu linear")
def _linear(k: Kernels, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None, gelu: GeluForm | None) -> Any:
    widths = [weight.shape[0], *(part.shape[-1] for part in inputs)]
    aligned = all(width % native.MULTIPLE == 0 for width in widths)
    if aligned and gelu in native.GELU_COEFFICIENTS and _is_tall_product(k.dtype, inputs, weight, bias):
        return native_linear(list(inputs), weight, bias, gelu)
    return None


@_pass("gelu", name="cpu gelu")
def _gelu(k: Kernels, x: Tensor, form: GeluForm) -> Tensor | None:
    """The tanh form as a sigmoid, for which Inductor's code is faster. Uncompiled, torch's is faster."""
    if form != "tanh" or not torch.compiler.is_dynamo_compiling() or not x.is_cpu or x.dtype not in native.DTYPES:
        return None
    (linear, cubic), wide = native.GELU_COEFFICIENTS[form], x.float()
    return (wide * torch.sigmoid(wide * (linear + cubic * wide * wide))).to(x.dtype)


@_pass("quantize", name="cpu int8")
def _quantize(k: Kernels, inputs: Sequence[Tensor], rotation: Tensor) -> Quantized | None:
    if (
        all_on_cpu_in(k.dtype, *inputs, rotation)
        and all(part.shape[:-1] == inputs[0].shape[:-1] and part.shape[-1] % native.MULTIPLE == 0 for part in inputs)
        and len(rotation) in _ROTATIONS
        and sum(part.shape[-1] for part in inputs) % len(rotation) == 0
    ):
        return Quantized(*native_quantize(list(inputs), rotation, k.activation_levels))
    return None


@_pass("norm_quantize", name="cpu int8")
def _norm_quantize(k: Kernels, normed: Tensor, norm: NormInputs, rotation: Tensor) -> Quantized | None:
    x, shift, scale, eps = norm
    if (
        all_on_cpu_in(k.dtype, x, rotation)
        and x.ndim == 3
        and all(part.ndim == 2 and part.is_cpu and part.shape[1] == x.shape[2] for part in (shift, scale))
        and len(rotation) in _ROTATIONS
        and x.shape[2] % len(rotation) == 0
    ):
        return Quantized(*native_norm_quantize(x, shift, scale, eps, rotation, k.activation_levels))
    return None


def _on_widened(k: Kernels, run: Callable[..., Tensor], x: Tensor, outputs: int, bias: Any, gelu: Any) -> Tensor | None:
    """Calls a kernel that widens a weight, with our product or torch's. None if neither of them suits."""
    if not all_on_cpu_in(k.dtype, x, bias) or x.ndim != 2 or (bias is not None and bias.shape != (outputs,)):
        return None
    is_ours = k.uses("cpu linear") and x.shape[1] % native.MULTIPLE == outputs % native.MULTIPLE == 0
    if is_ours and gelu in native.GELU_COEFFICIENTS:
        return run(bias, gelu, False)
    if not is_ours and k.uses("widening to fp32"):
        return None
    out = run(bias, None, not is_ours)
    return out if gelu is None else k.gelu(out, gelu)


@_pass("int8_weight_linear", name="cpu widening")
def _int8_weight_linear(k: Kernels, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: Any) -> Any:
    if (
        all_on_cpu_in(torch.int8, weight)
        and all_on_cpu_in(torch.float32, scales)
        and weight.shape == (*scales.shape, x.shape[-1])
        and x.shape[-1] % 8 == 0
    ):
        return _on_widened(k, partial(native_int8_weight_linear, x, weight, scales), x, weight.shape[0], bias, gelu)
    return None


@_pass("int4_weight_linear", name="cpu widening")
def _int4_weight_linear(
    k: Kernels, x: Tensor, values: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None, gelu: Any
) -> Any:
    if (
        all_on_cpu_in(torch.int32, values)
        and all_on_cpu_in(k.dtype, scales, offsets)
        and scales.shape == offsets.shape == (scales.shape[0], 8 * values.shape[1])
        and any(group * scales.shape[0] == values.shape[0] == x.shape[-1] for group in _INT4_GROUPS)
    ):
        run = partial(native_int4_weight_linear, x, values, scales, offsets)
        return _on_widened(k, run, x, scales.shape[1], bias, gelu)
    return None


@_pass("int8_linear", name="cpu int8")
def _int8_linear(
    k: Kernels, x: Quantized, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: Any, dtype: torch.dtype
) -> Tensor | None:
    if not (
        dtype == k.dtype
        and all_on_cpu_in(dtype, bias)
        and all_on_cpu_in(torch.int8, x.values, weight)
        and all_on_cpu_in(torch.float32, x.scales, scales)
        and all(width % native.MULTIPLE == 0 for width in weight.shape)
        and x.values.shape[1] == weight.shape[1]
        and (bias is None or bias.shape == scales.shape)
        and x.values.numel() > 0
    ):
        return None
    if gelu in native.GELU_COEFFICIENTS:
        return native_int8_linear(*x, weight, scales, bias, gelu, dtype)
    return k.gelu(native_int8_linear(*x, weight, scales, bias, None, dtype), gelu)


@_pass("norm_rope", name="cpu norm_rope")
def _norm_rope(
    k: Kernels,
    streams: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    eps: float,
    tables: RopeTables | None,
    mode: RopeMode,
) -> Tensor | None:
    batch, _, heads, head_size = streams[0].shape
    table_shape = (1, sum(stream.shape[1] for stream in streams), 1, head_size)
    present = [weight for weight in weights if weight is not None and weight.shape == (head_size,)]
    cos, sin = tables or (None, None)
    if (
        _native_head(head_size)
        and len(present) == len(streams)
        and all_on_cpu_in(k.dtype, *streams, *present)
        and all(stream.shape[0] == batch and stream.shape[2:] == (heads, head_size) for stream in streams)
        and all_on_cpu_in(torch.float32, cos, sin)
        and all(mode == "interleaved" and table.shape == table_shape for table in tables or ())
    ):
        return native_norm_rope(list(streams), present, eps, cos, sin)
    return None


def _attends(k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> bool:
    batch, _, heads, head_size = query.shape
    return (
        mask is None
        and scale > 0
        and _native_head(head_size)
        and all_on_cpu_in(k.dtype, query, key, value)
        and key.shape == value.shape == (batch, key.shape[1], heads, head_size)
        and query.numel() > 0
        and key.numel() > 0
    )


@_native("attention", name="cpu attention")
def _attention(k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> Any:
    return native_attention(query, key, value, scale) if _attends(k, query, key, value, mask, scale) else None


@_native("attention_with_lse", name="cpu attention")
def _attention_with_lse(k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> Any:
    if not _attends(k, query, key, value, mask, scale):
        return None
    out, lse = native_attention_with_lse(query, key, value, scale)
    return out, lse[..., None].transpose(1, 2)


@_widened("linear")
def _linear_in_fp32(k: Kernels, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None, gelu: Any) -> Any:
    return widened_linear(list(inputs), weight, bias, gelu) if _is_tall_product(k.dtype, inputs, weight, bias) else None


def _in_fp32(query: Tensor, key: Tensor, value: Tensor, mask: Mask | None) -> tuple[Tensor, Tensor, Tensor, Any]:
    is_additive = mask is not None and mask.sdpa.is_floating_point()
    return query.float(), key.float(), value.float(), Mask(mask.sdpa.float()) if mask and is_additive else mask


@_widened("attention")
def _attention_in_fp32(k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> Any:
    return k.attention(*_in_fp32(query, key, value, mask), scale).to(query.dtype) if query.dtype == k.dtype else None


@_widened("attention_with_lse")
def _lse_in_fp32(k: Kernels, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> Any:
    return k.attention_with_lse(*_in_fp32(query, key, value, mask), scale) if query.dtype == k.dtype else None


def cpu_kernels(dtype: torch.dtype) -> Kernels:
    if has_passes(dtype):
        products = "" if has_products(dtype) else " with torch's products"
        return Kernels.resolve(f"cpu {native.instruction_set(dtype)}{products}", "cpu", dtype)
    fallback = build_fallback(native.library, dtype) if native.can_build(dtype) else None
    return Kernels.resolve("cpu widened to fp32" if _is_emulated(dtype) else "torch", "cpu", dtype, fallback=fallback)
