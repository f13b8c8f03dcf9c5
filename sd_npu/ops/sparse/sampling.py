"""Picks tokens without random numbers, so that a request generates the same image each time."""

import torch
from torch import Tensor


def spread_over(total: int, count: int, device: torch.device) -> Tensor:
    """Picks `count` indices spread over `total`.

    Steps of the golden ratio meet no period of a grid, as an even stride would.
    """
    places = (torch.arange(1, count + 1, device=device, dtype=torch.float32) * 0.618034).frac()
    return (places * (total - 1)).long()
