"""Models that have no family, on the vendor's operators and graphs."""

import copy

import pytest
import torch

from tests import models, other_models
from tests.ascend.rig import kernels as rig
from tests.marks import slow
from tests.models import accelerate, assert_same, summary
from tests.other_models import DENOISERS, output

IN_CI = ("Flux2", "SD 1.5", "DDPM")


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", [*IN_CI, *slow(*(x for x in DENOISERS if x not in IN_CI))])
def test_it_equals_stock_on_the_vendors_operators(name):
    model, inputs = other_models.make(name, batch=2)
    want = output(model, inputs)
    assert_same(output(accelerate(model, kernels="ascend"), inputs), want)
    assert {(x["kernels"], x["checked"]) for x in summary(model)["blocks"]} == {("ascend A2", True)}
    assert (rig.calls["npu_group_norm_silu"] > 0) == DENOISERS[name][0].startswith("UNet")


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ["SD 1.5", *slow("Flux2", "PixArt", "DDPM")])
def test_its_blocks_become_ge_graphs(name, quantize):
    stock, inputs = other_models.make(name)
    want = output(stock, inputs)
    inputs = {key: x.half() if torch.is_tensor(x) and x.is_floating_point() else x for key, x in inputs.items()}
    model = accelerate(copy.deepcopy(stock).half(), compile="blocks", graph="ge", quantize=quantize)
    assert models.error(output(model, inputs), want) < (0.04 if quantize else 0.005)
    assert {(x["graph"], x["checked"]) for x in summary(model)["blocks"]} == {("ge", True)}
