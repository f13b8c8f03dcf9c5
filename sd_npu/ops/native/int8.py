"""Our kernels for quantised layers on x86 CPUs. Callers check shapes and dtypes: the C++ trusts its arguments."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int64, c_void_p
from functools import partial

import torch
from torch import Tensor

from ...devices import cpu
from . import GELU_COEFFICIENTS, address, declare, load_in_fp32, with_huge_pages

_SUMS_AT_ONCE = 1 << 23


@functools.cache
def _library(dtype: torch.dtype, vnni: bool) -> ctypes.CDLL:
    pointer, size = c_void_p, c_int64
    output = [*[pointer] * 4, size, size, c_float, c_float]
    quantized = [pointer, size, c_float, pointer, pointer, size, size, pointer, size]
    return declare(
        load_in_fp32("int8.cpp", dtype, *["-mavx512vnni"] * vnni),
        ("quantize", None, [pointer, pointer, size, *quantized]),
        ("norm_quantize", None, [pointer, pointer, pointer, size, c_float, *quantized]),
        ("widen_int8", None, [*[pointer] * 3, *[size] * 3]),
        ("widen_int4", None, [*[pointer] * 4, *[size] * 4]),
        ("linear_scratch", size, [size, size]),
        ("linear", None, [pointer, pointer, *output, size, pointer, size]),
        ("scale_back", None, [pointer, *output, size]),
    )


def library(dtype: torch.dtype) -> ctypes.CDLL:
    return _library(dtype, cpu.has_vnni())


def _quantized(
    run: Callable[..., None], dtype: torch.dtype, rows: int, width: int, rotation: Tensor, levels: int
) -> tuple[Tensor, Tensor]:
    """Calls a kernel with the arguments that come after its inputs."""
    threads = torch.get_num_threads()
    signs = rotation[:, 0].float().contiguous()  # the rest of the matrix is Sylvester's
    values = with_huge_pages(signs.new_empty(rows, width, dtype=torch.int8), library(dtype))
    scales, scratch = signs.new_empty(rows), signs.new_empty(threads, width)
    run(address(signs), len(signs), levels, address(values), address(scales), rows, width, address(scratch), threads)
    return values, scales


def quantize(inputs: Sequence[Tensor], rotation: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    inputs, dtype = [part.contiguous() for part in inputs], inputs[0].dtype
    widths, count = [part.shape[-1] for part in inputs], len(inputs)
    run = partial(library(dtype).quantize, (c_void_p * count)(*map(address, inputs)), (c_int64 * count)(*widths), count)
    return _quantized(run, dtype, inputs[0].shape[:-1].numel(), sum(widths), rotation, levels)


def norm_quantize(
    x: Tensor, shift: Tensor, scale: Tensor, eps: float, rotation: Tensor, levels: int
) -> tuple[Tensor, Tensor]:
    """Quantises an adaptive LayerNorm's result. x is (batch, tokens, width), and the modulation (1 or batch, width)."""
    batch, tokens, width = x.shape
    inputs = [x.contiguous(), *(part.float().expand(batch, width).contiguous() for part in (shift, scale))]
    run = partial(library(x.dtype).norm_quantize, *map(address, inputs), tokens, eps)
    return _quantized(run, x.dtype, batch * tokens, width, rotation, levels)


def widen_int8(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    inputs, out = (values.contiguous(), scales.contiguous()), values.new_empty(values.shape, dtype=dtype)
    with_huge_pages(out, kernels := library(dtype))
    kernels.widen_int8(*map(address, (*inputs, out)), *out.shape, torch.get_num_threads())
    return out


def widen_int4(values: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    inputs, out = [x.contiguous() for x in (values, scales, offsets)], scales.new_empty(scales.shape[1], len(values))
    with_huge_pages(out, kernels := library(scales.dtype))
    kernels.widen_int4(*map(address, (*inputs, out)), *out.shape, len(values) // len(scales), torch.get_num_threads())
    return out


def linear(
    x: Tensor, token_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: str | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    x, token_scales, weight, scales = (part.contiguous() for part in (x, token_scales, weight, scales))
    bias = None if bias is None else bias.contiguous()
    kernels, threads, width = library(dtype), torch.get_num_threads(), len(weight)
    out = with_huge_pages(x.new_empty(len(x), width, dtype=dtype), kernels)

    def output(rows: slice) -> tuple[float | None, ...]:
        pointers = map(address, (token_scales[rows], scales, bias, out[rows]))
        return *pointers, *out[rows].shape, *GELU_COEFFICIENTS[gelu]

    if not cpu.has_amx():
        scratch = with_huge_pages(x.new_empty(kernels.linear_scratch(len(x), threads)), kernels)
        kernels.linear(address(x), address(weight), *output(slice(None)), x.shape[1], address(scratch), threads)
        return out
    # Only oneDNN reaches the matrix unit.
    at_once = max(1, _SUMS_AT_ONCE // width)
    sums = with_huge_pages(x.new_empty(min(at_once, len(x)), width, dtype=torch.int32), kernels)
    for start in range(0, len(x), at_once):
        rows = slice(start, start + at_once)
        torch._int_mm(x[rows], weight.T, out=sums[: len(x[rows])])
        kernels.scale_back(address(sums), *output(rows), threads)
    return out
