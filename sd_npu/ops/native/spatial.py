"""Our own kernels for VAEs and UNets. They return channels-last tensors; callers check shapes and dtypes."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from ...devices import cpu
from . import address, declare, load_in_fp32, with_huge_pages

CONVOLUTION_MULTIPLE, NORM_MULTIPLE = 16, 8  # of the input channels


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    pointer, size = c_void_p, c_int64
    return declare(
        load_in_fp32("spatial.cpp", dtype),
        ("convolve_scratch", size, [size] * 8),
        ("convolve", None, [*[pointer] * 4, *[size] * 7, pointer, size]),
        ("group_norm_silu", None, [*[pointer] * 4, *[size] * 3, c_float, size]),
        ("pixel_norm_silu", None, [*[pointer] * 3, *[size] * 2, c_float, size]),
    )


def _pixels(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def convolve(clips: Sequence[Tensor], frames: int, weight: Tensor, bias: Tensor | None, doubled: bool) -> Tensor:
    """The last `frames` frames of a causal 3 x 3 convolution over `clips` end to end, which are never joined."""
    clips = [_pixels(clip) for clip in clips]
    batch, _, height, width, inputs = clips[0].shape
    height, width, outputs, taps = height << doubled, width << doubled, len(weight), weight.shape[2]
    if missing := -outputs % (32 if cpu.has_avx512() else 16):
        weight, bias = F.pad(weight, (0, 0) * 4 + (0, missing)), None if bias is None else F.pad(bias, (0, missing))
    weight, bias = weight.contiguous(), None if bias is None else bias.contiguous()
    sources: list[int | None] = []
    for sample in range(batch):
        timeline = [*[None] * (taps - 1), *(frame.data_ptr() for clip in clips for frame in clip[sample])]
        for end in range(len(timeline) - frames, len(timeline)):
            sources += timeline[end + 1 - taps : end + 1]
    kernels, threads = library(weight.dtype), torch.get_num_threads()
    out = with_huge_pages(weight.new_empty(batch, frames, height, width, len(weight)), kernels)
    sizes = (batch * frames, height, width, taps, inputs, len(weight), doubled)
    scratch = with_huge_pages(weight.new_empty(kernels.convolve_scratch(*sizes, threads), dtype=torch.float32), kernels)
    kernels.convolve(
        (c_void_p * len(sources))(*sources), *map(address, (weight, bias, out)), *sizes, address(scratch), threads
    )
    return out[..., :outputs].contiguous().movedim(-1, 1)


def group_norm_silu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    x, weight, bias, kernels = _pixels(x), weight.float().contiguous(), bias.float().contiguous(), library(x.dtype)
    out, sizes = with_huge_pages(torch.empty_like(x), kernels), (x[0].numel() // len(weight), len(weight), groups)
    for image, result in zip(x, out, strict=True):
        kernels.group_norm_silu(*map(address, (image, weight, bias, result)), *sizes, eps, torch.get_num_threads())
    return out.movedim(-1, 1)


def pixel_norm_silu(x: Tensor, weight: Tensor, least: float) -> Tensor:
    x, weight, kernels = _pixels(x), weight.float().contiguous(), library(x.dtype)
    out, sizes = with_huge_pages(torch.empty_like(x), kernels), (x.numel() // x.shape[-1], x.shape[-1])
    kernels.pixel_norm_silu(*map(address, (x, weight, out)), *sizes, least, torch.get_num_threads())
    return out.movedim(-1, 1)
