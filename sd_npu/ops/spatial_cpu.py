"""A VAE's operators on our own CPU kernels, for the shapes that they take."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import cpu
from .cpu import all_on_cpu_in
from .native import DTYPES, spatial
from .native.build import build_fallback
from .spatial import SpatialKernels, TimedLayoutKernels, least_rms, without_blank_taps

_LARGE_PICTURE, _MANY_CHANNELS = 128 * 128, 64


def _winograd(x: Tensor, weight: Tensor, bias: Tensor | None, doubled: bool) -> Tensor:
    return spatial.convolve([x.unsqueeze(2)], 1, weight.unsqueeze(2), bias, doubled).squeeze(2)


class NativeNormKernels(SpatialKernels):
    """Norms are bound by memory, so ours win on any x86. They need channels-last, as oneDNN's convolutions do."""

    name = "cpu norms, channels-last"

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def arrange(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)

    def _takes(self, x: Tensor, multiple: int, *others: Tensor | None) -> bool:
        return all_on_cpu_in(self.dtype, x, *others) and x.numel() > 0 and x.shape[1] % multiple == 0

    def _convolves(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
    ) -> bool:
        fits = weight.shape[1] == x.shape[1] and (bias is None or bias.shape == weight.shape[:1])
        keeps_size = weight.shape[-2:] == (3, 3) and tuple(stride) == tuple(padding) == (1, 1)
        return fits and keeps_size and self._takes(x, spatial.CONVOLUTION_MULTIPLE, weight, bias)

    def group_norm_silu(self, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if self._takes(x, spatial.NORM_MULTIPLE, weight, bias) and weight.shape == bias.shape == x.shape[1:2]:
            return spatial.group_norm_silu(x, groups, weight, bias, eps)
        return super().group_norm_silu(x, groups, weight, bias, eps)

    def pixel_norm_silu(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._takes(x, spatial.NORM_MULTIPLE, weight) and weight.numel() == x.shape[1]:
            return spatial.pixel_norm_silu(x, weight, least_rms(x))
        return super().pixel_norm_silu(x, weight)


class WinogradKernels(NativeNormKernels):
    """Also our 3 x 3 convolution, which needs a quarter of the multiplications."""

    name = "cpu Winograd, channels-last"

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
    ) -> Tensor:
        if self._convolves(x, weight, bias, stride, padding):
            return _winograd(x, weight, bias, doubled=False)
        if x.dtype == weight.dtype != torch.float32:  # this CPU only emulates the half types
            return (
                super()
                .convolve(x.float(), weight.float(), bias if bias is None else bias.float(), stride, padding)
                .to(x.dtype)
            )
        return super().convolve(x, weight, bias, stride, padding)

    def convolve_doubled(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._convolves(x, weight, bias, (1, 1), (1, 1)):
            return _winograd(x, weight, bias, doubled=True)
        return super().convolve_doubled(x, weight, bias)

    def convolve_causally(
        self, past: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]
    ) -> Tensor:
        clips = [x] if past is None else [past, x]
        alike = len({(clip.dtype, clip.device, clip.shape[:2], clip.shape[3:]) for clip in clips}) == 1
        if alike and self._convolves(x, weight, bias, (1, 1), padding):
            weight = without_blank_taps(weight, sum(clip.shape[2] for clip in clips))
            return spatial.convolve(clips, x.shape[2], weight, bias, doubled=False)
        return super().convolve_causally(past, x, weight, bias, padding)


class HalfTypeKernels(NativeNormKernels):
    """For a half type that the CPU multiplies natively. Our convolution, in fp32, then wins only on large pictures."""

    name = "cpu half type, channels-last"

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
    ) -> Tensor:
        is_large = x.shape[-2] * x.shape[-1] >= _LARGE_PICTURE and min(weight.shape[:2]) >= _MANY_CHANNELS
        if is_large and not cpu.has_amx() and self._convolves(x, weight, bias, stride, padding):
            return _winograd(x, weight, bias, doubled=False)
        return super().convolve(x, weight, bias, stride, padding)

    def convolve_doubled(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Taps that meet copies of one pixel are added up first, which leaves 16 products of 36.
        taps = F.avg_pool2d(self.arrange(weight.transpose(0, 1).flip(2, 3)), 2, 1, padding=1, divisor_override=1)
        return F.conv_transpose2d(self.arrange(x), taps, bias, stride=2, padding=1)


def cpu_spatial_kernels(dtype: torch.dtype) -> SpatialKernels:
    kernels = TimedLayoutKernels(torch.device("cpu"), dtype)
    if dtype not in DTYPES or not (cpu.has_avx2_alone() or cpu.has_avx512()):
        return kernels
    if fallback := build_fallback(spatial.library, dtype):
        kernels.fallback = fallback
        return kernels
    is_native_half = dtype != torch.float32 and cpu.multiplies_natively(dtype)
    return HalfTypeKernels(dtype) if is_native_half else WinogradKernels(dtype)
