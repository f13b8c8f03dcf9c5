"""Queries, keys and values with the structure that training gives, which noise lacks."""

import torch

from tests import models


def clustered(tokens=1024, batch=1, heads=2, head_size=32, clusters=16, spread=0.1, seed=0):
    """Each token is near one of a few centres, in no order."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(3, batch, clusters, heads, head_size, generator=generator)
    members = torch.randint(clusters, (tokens,), generator=generator)
    centres[0] = centres[0] + centres[1]
    noise = torch.randn(3, batch, tokens, heads, head_size, generator=generator)
    return list((centres[:, :, members] + spread * noise).to(models.DEVICE))


def dense(query, key, value, mask=None):
    qkv = (x.cpu().double().transpose(1, 2) for x in (query, key, value))
    mask = mask if mask is None else mask.cpu().double() if mask.is_floating_point() else mask.cpu()
    return torch.nn.functional.scaled_dot_product_attention(*qkv, mask).transpose(1, 2)
