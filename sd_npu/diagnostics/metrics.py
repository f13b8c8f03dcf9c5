"""How far one result is from another."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def relative_error(got: Tensor, want: Tensor) -> float:
    got, want = got.cpu().double(), want.cpu().double()
    return ((got - want).norm() / want.norm()).item()


def psnr(got: Tensor, want: Tensor) -> float:
    """The peak signal-to-noise ratio in decibels, for images in [0, 1]. Infinite if they are equal."""
    pieces = zip(*(x.flatten().split(1 << 22) for x in (got, want)), strict=True)  # a video is large in float64
    mean_square = sum((x.cpu().double() - y.cpu().double()).square().sum().item() for x, y in pieces) / got.numel()
    return -10 * math.log10(mean_square) if mean_square else math.inf


def ssim(got: Tensor, want: Tensor) -> float:
    """Wang et al.'s structural similarity with its 11 x 11 Gaussian window, for (..., height, width) in [0, 1]."""
    side = min(11, *got.shape[-2:])
    bell = torch.exp(-((torch.arange(side, dtype=torch.float64) - (side - 1) / 2) ** 2) / (2 * 1.5**2))
    window = (bell / bell.sum()).view(1, 1, 1, side)
    scores = []
    for x, y in zip(*(z.cpu().reshape(-1, 1, 1, *z.shape[-2:]) for z in (got, want)), strict=True):
        x, y = x.double(), y.double()
        mean_x, mean_y, xx, yy, xy = F.conv2d(F.conv2d(torch.cat([x, y, x * x, y * y, x * y]), window), window.mT)
        cross, squares = mean_x * mean_y, mean_x**2 + mean_y**2
        luminance = (2 * cross + 0.01**2) / (squares + 0.01**2)
        scores.append((luminance * (2 * (xy - cross) + 0.03**2) / (xx + yy - squares + 0.03**2)).mean().item())
    return sum(scores) / len(scores)
