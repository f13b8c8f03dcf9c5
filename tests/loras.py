"""Random LoRAs in diffusers' format, on every kind of linear layer in the blocks."""

import torch
from torch import nn


def make_lora(model, seed, rank=4):
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, layer in model.named_modules():
        if "blocks" in name and type(layer) is nn.Linear:
            for half, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank))):
                weights[f"transformer.{name}.lora_{half}.weight"] = 0.1 * torch.randn(shape, generator=generator)
    return weights
