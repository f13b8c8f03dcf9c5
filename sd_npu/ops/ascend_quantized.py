"""torch_npu's kernels for quantised layers. A chip's `quantize_modes` say which of them it may be asked for."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..devices.ascend import FUSED_GELU
from .low_precision import FLOAT8, MX_GROUP
from .reference import GeluForm, Quantized
from .registry import register

_npu = partial(register, device="npu")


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


@_npu("int4_weight_linear", name="npu_weight_quant_batchmatmul")
def _int4_weight_linear(
    k: Any, x: Tensor, values: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None, gelu: GeluForm | None
) -> Tensor:
    """Multiplies by an int4 weight.

    `values` are packed as `npu_convert_weight_to_int4pack` packs them, which itself works on the host.
    """
    bias = bias.float() if bias is not None and x.dtype == torch.bfloat16 else bias
    group = int(values.shape[0]) // int(scales.shape[0])
    out = k.npu.npu_weight_quant_batchmatmul(x, values, scales, offsets, bias=bias, antiquant_group_size=group)
    return out if gelu is None else k.gelu(out, gelu)


@_npu("quantize_fp8", name="npu_dynamic_quant")
def _quantize_fp8(k: Any, x: Tensor) -> Quantized:
    return Quantized(*k.npu.npu_dynamic_quant(x, dst_type=FLOAT8))


@_npu("fp8_linear", name="npu_quant_matmul")
def _fp8_linear(
    k: Any, x: Quantized, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: GeluForm | None, dtype: torch.dtype
) -> Tensor:
    return _int8_linear(k, x, weight, scales, None if bias is None else bias.float(), gelu, dtype)


@_npu("quantize_mxfp8", name="npu_dynamic_mx_quant")
def _quantize_mxfp8(k: Any, x: Tensor) -> Quantized:
    return Quantized(*k.npu.npu_dynamic_mx_quant(x, dst_type=FLOAT8))


@_npu("mxfp8_linear", name="npu_quant_matmul")
def _mxfp8_linear(
    k: Any, x: Quantized, weight: Tensor, exponents: Tensor, bias: Tensor | None, gelu: GeluForm | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    out = k.npu.npu_quant_matmul(
        x.values,
        weight.T,
        exponents.transpose(0, 1),
        scale_dtype=k.npu.float8_e8m0fnu,
        pertoken_scale=x.scales,
        pertoken_scale_dtype=k.npu.float8_e8m0fnu,
        bias=None if bias is None else bias.float(),
        output_dtype=dtype,
        group_sizes=[1, 1, MX_GROUP],
    )
    return out if gelu is None else k.gelu(out, gelu)
