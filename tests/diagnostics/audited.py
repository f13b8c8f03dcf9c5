"""Models for `sd-npu audit module:callable`."""

import torch
import torch.nn.functional as F
from torch import nn

import sd_npu
from sd_npu.diagnostics.audit import equivalents
from tests import other_models

EQUIVALENTS = equivalents.BY_KIND | {f"aten.{name}": x for name, x in equivalents.BY_OPERATOR.items()}


class Unported(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1).cuda()

    def forward(self, x):
        print("a model's own output")
        table = torch.arange(8, dtype=torch.float64).cos().float().to(x.device)  # harmless: it is cast on the host
        x = self.conv(x.to(memory_format=torch.channels_last)) * table
        if x.abs().max() > 0:
            x = x.double().sin().float()
        with torch.autocast("cuda", enabled=False):
            x = torch.polar(x, x).real
        torch.cuda.synchronize()
        return torch.hypot(x, x)


def unported():
    return Unported(), (torch.ones(1, 4, 8, 8),)


def broken():
    return lambda x: x.sin() @ x, {"x": torch.ones(2, 3)}


def z_image():
    return other_models.make("Z-Image")


def sample():
    x, y = torch.randn(2, 2, 4, 6, 2)
    return {"x": x.where(x.abs() > 0.2, 0), "y": y, "mask": y > 0}


def evaluate(expression, name="<string>", **tensors):
    return eval(compile(expression, name, "eval"), {"torch": torch, "F": F, "sd_npu": sd_npu}, tensors)


def both_sides():
    """Each expression runs under a file name of its own, which the audit then reports."""

    def run(**tensors):
        for name, equivalent in EQUIVALENTS.items():
            for side in ("original", "replacement"):
                evaluate(getattr(equivalent, side), f"{side} {name}", **tensors)

    return run, sample()
