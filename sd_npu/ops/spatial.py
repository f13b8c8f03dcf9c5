"""The operators of VAEs and UNets, on (batch, channels, [frames,] height, width) tensors."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices.runtime import seconds_of
from .registry import KernelTable, operator, register

_LEAST_NORM = 1e-12  # as in F.normalize


def least_rms(x: Tensor) -> float:
    return _LEAST_NORM * x.shape[1] ** -0.5


def without_blank_taps(weight: Tensor, frames: int) -> Tensor:
    """A causal kernel without the early taps, which meet only padding in a clip this short."""
    return weight[:, :, max(0, weight.shape[2] - frames) :]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


class SpatialKernels(KernelTable):
    """The operators of VAEs and UNets.

    The references ask for no memory format but the contiguous one. Weights never change theirs.
    """

    @operator
    def arrange(self, x: Tensor) -> Tensor:
        """x in the memory format in which this device convolves fastest."""
        return x.contiguous()

    @operator
    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
    ) -> Tensor:
        convolve = F.conv2d if x.ndim == 4 else F.conv3d
        # Where the weight is the larger, as deep in a UNet, rearranging it would cost more than the format saves.
        arrange = self.arrange if x.numel() > weight.numel() else Tensor.contiguous
        return convolve(arrange(x), arrange(weight), bias, tuple(stride), tuple(padding))

    @operator
    def convolve_doubled(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Doubles each pixel in both directions, then applies a 3 x 3 convolution that keeps the size."""
        return self.convolve(F.interpolate(self.arrange(x), scale_factor=2.0), weight, bias, (1, 1), (1, 1))

    @operator
    def convolve_causally(
        self, past: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]
    ) -> Tensor:
        """Convolves each frame of x with those before it: the end of `past`, and zeros before that.

        `padding` is in space.
        """
        parts = [x] if past is None else [past, x]
        weight = without_blank_taps(weight, frames := sum(part.shape[2] for part in parts))
        if frames == 1:
            return self.convolve(x[:, :, 0], weight[:, :, 0], bias, (1, 1), padding).unsqueeze(2)
        if lacking := x.shape[2] + weight.shape[2] - 1 - frames:  # zeros are joined in the same copy as the past
            parts.insert(0, x.new_zeros(*x.shape[:2], lacking, *x.shape[3:]))
        clip = x if len(parts) == 1 else torch.cat(list(map(self.arrange, parts)), 2)
        return self.convolve(clip, weight, bias, (1, 1, 1), (0, *padding))

    @operator
    def group_norm_silu(self, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        # On a CPU torch's channels-last kernel loses precision on a large mean, and elsewhere there is none.
        return F.silu(F.group_norm(x.contiguous(), groups, weight, bias, eps), inplace=True)

    @operator
    def pixel_norm_silu(self, x: Tensor, weight: Tensor) -> Tensor:
        """Each pixel over the root mean square of its channels, times `weight`, which broadcasts."""
        norm = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
        rms = (norm * x.shape[1] ** -0.5).clamp_min(max(least_rms(x), torch.finfo(x.dtype).tiny)).to(x.dtype)
        return F.silu((x / rms).mul_(weight), inplace=True)


@functools.cache
def _channels_last_is_faster(device: torch.device, dtype: torch.dtype, rank: int) -> bool:
    """Whether channels-last is faster, by timing a VAE's norm and convolution in both formats with their copies."""
    side, frames = 48 if device.type == "cpu" else 256, (3,) * (rank - 4)
    shapes = (1, 96, *frames, side, side), (96, 96, *frames, 3, 3)
    x, weight = (torch.ones(shape, device=device, dtype=dtype) for shape in shapes)
    convolve = F.conv2d if rank == 4 else F.conv3d

    def seconds(arrange: Callable[[Tensor], Tensor]) -> float:
        given = arrange(x)  # as the layer before has left it
        return seconds_of(lambda: convolve(arrange(F.group_norm(given.contiguous(), 32)), arrange(weight)), device)

    best = [min(x) for x in zip(*((seconds(Tensor.contiguous), seconds(channels_last)) for _ in range(4)), strict=True)]
    return best[1] < best[0]


@register("arrange", device="cuda", name="channels-last")
def arrange_as_timed(k: SpatialKernels, x: Tensor) -> Tensor | None:
    return channels_last(x) if _channels_last_is_faster(x.device, k.dtype, x.ndim) else None
