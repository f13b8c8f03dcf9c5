"""A block as a user might write it, with every operator spelt out."""

import math

import torch
from torch import nn

from tests.operators import noise


class HomeMadeBlock(nn.Module):
    """A block of the user's own."""

    FUSIONS = dict.fromkeys(("adaln", "gated_residual", "gelu", "attention"), 1) | {
        "rms_norm": 2,
        "rope": 2,
        "swiglu": 0,
    }

    def __init__(self, width=64, heads=2):
        super().__init__()
        self.heads = heads
        self.modulation, self.qkv = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.q_weight, self.k_weight = (nn.Parameter(torch.ones(width // heads)) for _ in "qk")

    def forward(self, x, condition, angles):
        def normed_and_rotated(y, weight):
            y = weight * (y.float() / ((y.float() * y.float()).mean(-1, keepdim=True) + 1e-5).sqrt()).type_as(y)
            even, odd, cos, sin = y[..., 0::2], y[..., 1::2], angles.cos(), angles.sin()
            return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).type_as(y)

        shift, scale, gate = self.modulation(condition)[:, None].chunk(3, -1)
        h = shift + (scale + 1) * nn.functional.layer_norm(x, x.shape[-1:])
        q, k, v = self.qkv(h).view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        q, k = normed_and_rotated(q, self.q_weight), normed_and_rotated(k, self.k_weight)
        h = (q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])).softmax(-1) @ v
        h = self.up(h.transpose(1, 2).reshape(x.shape))
        return x + self.down(0.5 * h * (1 + torch.erf(h / math.sqrt(2)))) * gate


def inputs_for(tokens, dtype=torch.float32):
    return noise(2, tokens, 64, dtype=dtype), noise(2, 64, dtype=dtype), noise(tokens, 16)
