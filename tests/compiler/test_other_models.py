"""Stock models that we have no fused blocks for. The table in the docs is what these tests expect."""

import copy
from pathlib import Path

import pytest
import torch

import sd_npu
from tests import models, other_models
from tests.marks import slow
from tests.models import summary
from tests.other_models import output


def documented_fusions(name):
    lines = (Path(__file__).parents[2] / "docs" / "compile.md").read_text(encoding="utf-8").splitlines()
    header, row = (next(x for x in lines if x.startswith(f"| {first} |")).split("|") for first in ("Model", name))
    return {key.strip(" `"): int(count) for key, count in zip(header[3:10], row[3:10], strict=True)}


@pytest.mark.parametrize("name", ["Sana", "PixArt", *slow("Flux2", "Z-Image", "HunyuanVideo", "CogVideoX")])
def test_accelerate_takes_the_pattern_route_and_says_so(name):
    model, inputs = other_models.make(name)
    want = output(model, inputs)
    sd_npu.accelerate(model, graph="none", gelu="exact")
    models.assert_same(output(model, inputs), want)
    result = summary(model)
    assert "found by graph patterns" in result["notes"][0]
    assert result["left_stock"] == []
    assert all(group["checked"] for group in result["blocks"])
    assert result["compiles"] == sum(group["count"] for group in result["blocks"]), "a block broke into several graphs"
    assert result["fusions"] == documented_fusions(name)
    assert torch.equal(output(sd_npu.restore(model), inputs), want)
    assert not summary(model)["accelerated"]


@pytest.mark.parametrize("name", other_models.TEXT_ENCODERS)
def test_a_text_encoder_under_the_decorator(name):
    stock, inputs = other_models.make(name)
    encoder = sd_npu.compile(copy.deepcopy(stock), graph="none", gelu="exact")
    models.assert_same(output(encoder, inputs), output(stock, inputs))
    assert summary(encoder)["fusions"] == documented_fusions(name)


def test_the_whole_model_as_one_graph_and_a_change_of_level():
    model, inputs = other_models.make("PixArt")
    want = output(model, inputs)
    for compile, kind in (("model", "PixArtTransformer2DModel"), ("blocks", "BasicTransformerBlock")):
        sd_npu.accelerate(model, compile=compile, graph="none", gelu="exact")
        models.assert_same(output(model, inputs), want)
        assert [group["kind"] for group in summary(model)["blocks"]] == [kind]
