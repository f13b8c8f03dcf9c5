"""Today's models, from prompt to pixels and with each option. The table in docs/models.md is what these tests find."""

import random

import pytest
import torch
from peft import LoraConfig

import sd_npu
from sd_npu import Parallel, Sparse
from sd_npu.diagnostics.workloads import RELEASES
from sd_npu.models.spec import spec_of
from tests import models, todays_pipelines
from tests.docs import ROOT
from tests.marks import slow
from tests.models import STEADY, accelerate, assert_differs, assert_same, error, summary
from tests.other_models import TODAY, output, today, todays_inputs
from tests.ranks import on_ranks

VIDEOS = [name for name in TODAY if RELEASES[name].frames_per_token]
FAMILIES = ("flux", "sd3.5", "qwen-image", "wan")


def in_ci(*names, among=TODAY):
    return pytest.mark.parametrize("name", [*names, *slow(*(x for x in among if x not in names))])


def test_the_table_of_models_and_features():
    def takes(model, **options):
        try:
            accelerate(model, **options)
        except sd_npu.UnsupportedError:
            return "no"
        return "yes"

    def row(name):
        model = models.make_model(name) if name in FAMILIES else today(name)
        spec = spec_of(type(model))
        options = {"cache": "balanced"}, {"quantize": "int8"}, {"attention": "sparse"}, {"offload_modulation": True}
        route, splits = "fused blocks" if spec.family else "patterns", "yes" if spec.splits_tokens else "no"
        return [f"`{name}`", route, *(takes(model, **x) for x in options), splits]

    lines = (ROOT / "docs/models.md").read_text(encoding="utf-8").splitlines()
    rows = [
        [cell.strip() for cell in line.split("|")[2:-1]] for line in lines if line.startswith("| ") and "| `" in line
    ]
    assert rows[1 : 1 + len(FAMILIES) + len(TODAY)] == list(map(row, (*FAMILIES, *TODAY)))


@in_ci("minimax-h3 with keyframes", among=todays_pipelines.PIPELINES)
def test_a_pipeline_equals_stock_and_skips_steps(name):
    pipe = todays_pipelines.PIPELINES[name]()
    want = todays_pipelines.call(pipe, name)
    assert error(todays_pipelines.call(accelerate(pipe), name), want) < 1e-5
    result = summary(pipe)
    assert (result["left_stock"], {group["checked"] for group in result["blocks"]}) == ([], {True})
    assert "convolutions on" in str(result["components"]) or "minimax" in name  # whose decoder is a transformer

    want = todays_pipelines.call(sd_npu.restore(pipe), name, num_inference_steps=13)
    got = todays_pipelines.call(accelerate(pipe, cache=STEADY), name, num_inference_steps=13)
    assert summary(pipe)["cache"]["skipped"] >= 4
    assert 1e-5 < error(got, want) < 0.25


@pytest.mark.parametrize("name", ["minimax-h3", *slow("z-image", "hunyuanvideo 1.5")])
def test_offloaded_modulation_takes_one_pass_for_a_request(name):
    pipe = todays_pipelines.PIPELINES[name]()
    want = todays_pipelines.call(pipe, name, num_inference_steps=4)
    assert (
        error(todays_pipelines.call(accelerate(pipe, offload_modulation=True), name, num_inference_steps=4), want)
        < 1e-5
    )
    assert summary(pipe)["modulation"]["passes"] == 1
    assert summary(pipe)["left_stock"] == []


@in_ci("qwen-image-2.1")
def test_a_lora_and_int8(name):
    model, stock = today(name), today(name)
    inputs = todays_inputs(name, model, batch=2)
    plain = output(stock, inputs)
    for each in (accelerate(model), stock):
        torch.manual_seed(0)
        each.add_adapter(LoraConfig(r=4, target_modules=r".*(blocks|layers)\..*to_[qv]", init_lora_weights=False))
    assert_differs(want := output(stock, inputs), plain)
    assert_same(output(model, inputs), want)
    assert 1e-5 < error(output(accelerate(model, quantize="int8"), inputs), want) < 0.04
    assert summary(model)["quantize"]["layers"] > 0


@pytest.mark.cpu_only
@in_ci("minimax-h3", among=VIDEOS)
def test_sparse_attention_is_the_same_on_two_ranks(name):
    """With one layer: in a second, rounding would already sort a few tokens otherwise."""
    in_one = {"wan-vace": {"vace_layers": [0]}, "wan-animate": {"inject_face_latents_blocks": 1}}.get(name, {})
    model, fixed = today(name, num_layers=1, **in_one), Sparse(tolerance=None, dense_tokens=0)
    want = output(model, inputs := todays_inputs(name, model, 20, 21))
    alone = output(accelerate(model, attention=fixed), inputs)
    assert 1e-6 < error(alone, want) < 0.3
    assert summary(model)["attention"]["sparse_calls"] >= 1

    def work(rank):
        assert error(output(accelerate(model, attention=fixed, parallel=Parallel(ulysses=2)), inputs), alone) < 1e-4
        assert summary(model)["attention"]["sparse_calls"] >= 1

    on_ranks(2, work)


@in_ci()
def test_twenty_ordinary_requests_take_a_few_compiles(name):
    model, stock, pick = accelerate(today(name)), today(name), random.Random(0)
    for _ in range(20):
        sizes = pick.choice([2, 4, 8]), pick.choice([2, 6, 10]), pick.choice([1, 1, 2, 4]), pick.randint(5, 100)
        calls = [todays_inputs(name, model, *sizes)]
        calls = [calls[0] | {"kv_cache_mode": "extract"}, *calls] if "kv_cache" in calls[0] else calls
        for inputs in calls:
            assert_same(output(model, inputs), output(stock, inputs))
    assert summary(model)["compiles"] <= 12  # of all its kinds of block
