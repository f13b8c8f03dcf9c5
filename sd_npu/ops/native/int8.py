"""Our kernels for quantised layers on x86 CPUs. Callers check shapes and dtypes: the C++ trusts its arguments."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int64, c_void_p
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ...devices import cpu
from . import GELU_COEFFICIENTS, address, declare, load_in_fp32, with_huge_pages
from . import linear as float_linear

_TILE_ROWS, _TILE_COLUMNS = 2048, 1024
_of_thread = threading.local()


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
        ("scale_back", None, [pointer, *output, size, size]),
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


def _scratch(shape: Sequence[int], dtype: torch.dtype, kernels: ctypes.CDLL) -> Tensor:
    """This thread's buffer, which the next call overwrites. Faulting in a new one costs as much as filling it."""
    nbytes = math.prod(shape) * dtype.itemsize
    if len(getattr(_of_thread, "buffer", ())) < nbytes:
        _of_thread.buffer = ()
        with torch.inference_mode(False):
            _of_thread.buffer = with_huge_pages(torch.empty(nbytes, dtype=torch.uint8, device="cpu"), kernels)
    return _of_thread.buffer[:nbytes].view(dtype).view(*shape)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str | None, by_torch: bool) -> Tensor:
    return F.linear(x, weight, bias) if by_torch else float_linear([x], weight, bias, gelu)


def int8_weight_linear(
    x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, gelu: str | None, by_torch: bool
) -> Tensor:
    """Widens the weight, and multiplies by it. torch's product applies no GELU."""
    inputs, kernels = (values.contiguous(), scales.contiguous()), library(x.dtype)
    weight = _scratch(values.shape, x.dtype, kernels)
    kernels.widen_int8(*map(address, (*inputs, weight)), *weight.shape, torch.get_num_threads())
    return _product(x, weight, bias, gelu, by_torch)


def int4_weight_linear(
    x: Tensor, values: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None, gelu: str | None, by_torch: bool
) -> Tensor:
    """As `int8_weight_linear`."""
    inputs, kernels = [part.contiguous() for part in (values, scales, offsets)], library(x.dtype)
    weight, group = _scratch((scales.shape[1], len(values)), x.dtype, kernels), len(values) // len(scales)
    kernels.widen_int4(*map(address, (*inputs, weight)), *weight.shape, group, torch.get_num_threads())
    return _product(x, weight, bias, gelu, by_torch)


def linear(
    x: Tensor, token_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: str | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    x, token_scales, weight, scales = (part.contiguous() for part in (x, token_scales, weight, scales))
    bias = None if bias is None else bias.contiguous()
    kernels, threads, width = library(dtype), torch.get_num_threads(), len(weight)
    out = with_huge_pages(x.new_empty(len(x), width, dtype=dtype), kernels)

    operands, activation = (token_scales, scales, bias, out), GELU_COEFFICIENTS[gelu]
    if not cpu.has_amx():
        scratch = with_huge_pages(x.new_empty(kernels.linear_scratch(len(x), threads)), kernels)
        pointers = map(address, (x, weight, *operands))
        kernels.linear(*pointers, *out.shape, *activation, x.shape[1], address(scratch), threads)
        return out
    # Only oneDNN reaches the matrix unit. A tile of its sums is scaled back while it is still in the cache.
    for top, left in product(range(0, len(x), _TILE_ROWS), range(0, width, _TILE_COLUMNS)):
        rows, columns = slice(top, top + _TILE_ROWS), slice(left, left + _TILE_COLUMNS)
        sums = _scratch((tile := out[rows, columns]).shape, torch.int32, kernels)
        torch._int_mm(x[rows], weight[columns].T, out=sums)
        pointers = map(
            address, (sums, token_scales[rows], scales[columns], bias if bias is None else bias[columns], tile)
        )
        kernels.scale_back(*pointers, *tile.shape, *activation, width, threads)
    return out
