"""The CPU's kernels for VAEs and UNets. Ours need channels-last activations, as oneDNN's convolutions do."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import cpu
from .cpu import all_on_cpu_in
from .native import can_build, spatial
from .native.build import build_fallback
from .registry import register
from .spatial import SpatialKernels, arrange_as_timed, least_rms, without_blank_taps

_LARGE_IMAGE, _MANY_CHANNELS = 128 * 128, 64


def _is_built(dtype: torch.dtype) -> bool:
    return can_build(dtype) and build_fallback(spatial.library, dtype) is None


def _is_native_half(dtype: Any) -> bool:
    """Whether the CPU multiplies this half type natively. Our convolution is in fp32, and then wins less often."""
    return dtype != torch.float32 and cpu.multiplies_natively(dtype)


_native = partial(register, device="cpu", suits=_is_built)
_winograd = partial(_native, name="cpu Winograd", suits=lambda x: _is_built(x) and not _is_native_half(x))
_for_native_half = partial(_native, suits=lambda x: _is_built(x) and _is_native_half(x))
register("arrange", device="cpu", name="channels-last", suits=lambda x: not _is_built(x))(arrange_as_timed)


@_native("arrange", name="channels-last")
def _arrange(k: SpatialKernels, x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _takes(k: SpatialKernels, x: Tensor, multiple: int, *others: Tensor | None) -> bool:
    return all_on_cpu_in(k.dtype, x, *others) and x.numel() > 0 and x.shape[1] % multiple == 0


@_native("group_norm_silu", name="cpu group_norm_silu")
def _group_norm_silu(k: SpatialKernels, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Any:
    if _takes(k, x, spatial.NORM_MULTIPLE, weight, bias) and weight.shape == bias.shape == x.shape[1:2]:
        return spatial.group_norm_silu(x, groups, weight, bias, eps)
    return None


@_native("pixel_norm_silu", name="cpu pixel_norm_silu")
def _pixel_norm_silu(k: SpatialKernels, x: Tensor, weight: Tensor) -> Tensor | None:
    if _takes(k, x, spatial.NORM_MULTIPLE, weight) and weight.numel() == x.shape[1]:
        return spatial.pixel_norm_silu(x, weight, least_rms(x))
    return None


def _fits_winograd(
    k: SpatialKernels, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> bool:
    fits = weight.shape[1] == x.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    keeps_size = weight.shape[-2:] == (3, 3) and tuple(stride) == tuple(padding) == (1, 1)
    return fits and keeps_size and _takes(k, x, spatial.CONVOLUTION_MULTIPLE, weight, bias)


@_winograd("convolve")
def _convolve(k: SpatialKernels, x: Tensor, weight: Tensor, bias: Any, *shape: Any, doubled: bool = False) -> Any:
    if not _fits_winograd(k, x, weight, bias, *shape):
        return None
    return spatial.convolve([x.unsqueeze(2)], 1, weight.unsqueeze(2), bias, doubled).squeeze(2)


@_winograd("convolve_doubled")
def _convolve_doubled(k: SpatialKernels, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    return _convolve(k, x, weight, bias, (1, 1), (1, 1), doubled=True)


@_winograd("convolve_causally")
def _convolve_causally(
    k: SpatialKernels, past: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]
) -> Tensor | None:
    clips = [x] if past is None else [past, x]
    alike = len({(clip.dtype, clip.device, clip.shape[:2], clip.shape[3:]) for clip in clips}) == 1
    if not alike or not _fits_winograd(k, x, weight, bias, (1, 1), padding):
        return None
    weight = without_blank_taps(weight, sum(clip.shape[2] for clip in clips))
    return spatial.convolve(clips, x.shape[2], weight, bias, doubled=False)


@_winograd("convolve", name="widening to fp32")
def _convolve_in_fp32(k: SpatialKernels, x: Tensor, weight: Tensor, bias: Tensor | None, *shape: Any) -> Tensor | None:
    if not x.dtype == weight.dtype != torch.float32:
        return None
    return k.convolve(x.float(), weight.float(), bias if bias is None else bias.float(), *shape).to(x.dtype)


@_for_native_half("convolve", name="cpu Winograd")
def _convolve_if_large(k: SpatialKernels, x: Tensor, weight: Tensor, *rest: Any) -> Tensor | None:
    is_large = x.shape[-2] * x.shape[-1] >= _LARGE_IMAGE and min(weight.shape[:2]) >= _MANY_CHANNELS
    return _convolve(k, x, weight, *rest) if is_large and not cpu.has_amx() else None


@_for_native_half("convolve_doubled", name="transposed convolution")
def _convolve_transposed(k: SpatialKernels, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Taps that meet copies of one pixel are added up first, which leaves 16 products of 36.
    taps = F.avg_pool2d(k.arrange(weight.transpose(0, 1).flip(2, 3)), 2, 1, padding=1, divisor_override=1)
    return F.conv_transpose2d(k.arrange(x), taps, bias, stride=2, padding=1)


def cpu_spatial_kernels(dtype: torch.dtype) -> SpatialKernels:
    if _is_built(dtype):
        label = "cpu half type" if _is_native_half(dtype) else "cpu Winograd"
        return SpatialKernels.resolve(f"{label}, channels-last", "cpu", dtype)
    fallback = build_fallback(spatial.library, dtype) if can_build(dtype) else None
    return SpatialKernels.resolve("torch (channels-last if faster)", "cpu", dtype, fallback=fallback)
