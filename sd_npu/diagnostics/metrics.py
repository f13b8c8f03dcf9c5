"""How far one result is from another."""

import math

from torch import Tensor


def relative_error(got: Tensor, want: Tensor) -> float:
    got, want = got.cpu().double(), want.cpu().double()
    return ((got - want).norm() / want.norm()).item()


def psnr(got: Tensor, want: Tensor) -> float:
    """In decibels, for pictures in [0, 1]. Infinite if they are equal."""
    mean_square = (got.cpu().double() - want.cpu().double()).square().mean().item()
    return -10 * math.log10(mean_square) if mean_square else math.inf
