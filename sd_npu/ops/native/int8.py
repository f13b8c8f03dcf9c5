"""Our int8 kernels for x86 CPUs. Callers check shapes and dtypes: the C++ trusts its arguments."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor

from ...devices import cpu
from . import GELU_COEFFICIENTS, address, declare, load_in_fp32, with_huge_pages

_SUMS_AT_ONCE = 1 << 23


@functools.cache
def _library(dtype: torch.dtype, vnni: bool) -> ctypes.CDLL:
    pointer, size = c_void_p, c_int64
    output = [*[pointer] * 4, size, size, c_float, c_float]
    return declare(
        load_in_fp32("int8.cpp", dtype, *["-mavx512vnni"] * vnni),
        ("quantize", None, [pointer, pointer, size, pointer, size, c_float, *[pointer] * 2, size, size, pointer, size]),
        ("linear_scratch", size, [size, size]),
        ("linear", None, [pointer, pointer, *output, size, pointer, size]),
        ("scale_back", None, [pointer, *output, size]),
    )


def quantize(inputs: Sequence[Tensor], rotation: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    inputs = [part.contiguous() for part in inputs]
    kernels, threads, count = _library(inputs[0].dtype, cpu.has_vnni()), torch.get_num_threads(), len(inputs)
    rows, width = inputs[0].shape[:-1].numel(), sum(part.shape[-1] for part in inputs)
    signs = rotation[:, 0].float().contiguous()  # the rest of the matrix is Sylvester's
    values = with_huge_pages(signs.new_empty(rows, width, dtype=torch.int8), kernels)
    scales, scratch = signs.new_empty(rows), signs.new_empty(threads, width)
    kernels.quantize(
        (c_void_p * count)(*map(address, inputs)),
        (c_int64 * count)(*(part.shape[-1] for part in inputs)),
        *(count, address(signs), len(signs), levels),
        *(address(values), address(scales), rows, width, address(scratch), threads),
    )
    return values, scales


def linear(
    x: Tensor, token_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: str | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    x, token_scales, weight, scales = (part.contiguous() for part in (x, token_scales, weight, scales))
    bias = None if bias is None else bias.contiguous()
    kernels, threads, width = _library(dtype, cpu.has_vnni()), torch.get_num_threads(), len(weight)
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
