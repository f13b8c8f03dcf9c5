"""What a new kernel or a new feature is written against."""

from dataclasses import replace

import pytest
import torch

import sd_npu
from sd_npu import api
from sd_npu.blocks.attention import Position
from sd_npu.executors.calls import Feature
from sd_npu.ops import registry
from tests import models, other_models
from tests.models import accelerate, assert_same, denoise, make_model, make_pipeline, run, summary
from tests.other_models import output
from tests.ranks import on_ranks

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def kernels(monkeypatch):
    """Registers a wrong RoPE and a right attention ahead of the CPU's own, and lists the latter's calls."""
    calls, own = [], registry.REGISTRY

    def counted_attention(table, *arguments):
        calls.append(None)

    monkeypatch.setattr(registry, "REGISTRY", [])
    registry.register("rope", device="cpu", name="new rope")(lambda table, x, *_: x)
    registry.register("norm_rope", device="cpu", name="new rope")(lambda table, xs, *_: torch.cat(list(xs), 1))
    registry.register("attention", device="cpu", name="new attention")(counted_attention)
    registry.REGISTRY.extend(own)
    return calls


@pytest.mark.parametrize("route", ["fused block", "graph patterns"])
def test_one_wrong_kernel_costs_that_kernel(kernels, route):
    model = make_model("flux")
    model, inputs = (model, models.make_inputs(model)) if route == "fused block" else other_models.make("CogVideoX")
    want = output(model, inputs)
    with pytest.warns(sd_npu.FallbackWarning, match="running without new rope,"):
        assert_same(output(accelerate(model), inputs), want)
    kernels.clear()
    assert_same(output(model, inputs), want)
    result = summary(model)
    assert (len(kernels), result["left_stock"]) == (result["fusions"]["attention"], [])
    assert all(x["checked"] and x["kernels"].endswith("(without new rope)") for x in result["blocks"])


class Watched:
    """An attention around another."""

    reads_position = True

    def __init__(self, inner, seen):
        self.inner, self.seen = inner, seen

    def __call__(self, kernels, query, key, value, site):
        self.seen.append((site.role, site.position, tuple(query.shape[1:3])))
        return self.inner(kernels, query, key, value, site)


@pytest.fixture
def sites(monkeypatch):
    seen = []

    class Watch(Feature):
        is_on = True

        def around_block(self, call, inner):
            return inner(replace(call, attention=Watched(call.attention, seen)))

    monkeypatch.setattr(api, "FEATURES", (*api.FEATURES, Watch))
    return seen


@pytest.mark.parametrize(
    ("family", "grid", "layers"),
    [("flux", (1, 4, 6), 4), ("sd3", (1, 4, 6), 3), ("qwen-image", (1, 2, 3), 2), ("wan", (2, 2, 3), 2)],
)
def test_attention_knows_its_layer_step_and_grid(sites, family, grid, layers):
    denoise(accelerate(make_pipeline(family), verify=False))
    assert {x for _, x, _ in sites} == {Position(layer, step, grid) for layer in range(layers) for step in range(3)}


def test_ranks_go_around_another_features_attention(sites):
    stock = make_model("flux")

    def work(rank):
        model = accelerate(make_model("flux"), parallel=sd_npu.Parallel(2))
        run(model)
        sites.clear()
        assert_same(run(model), run(stock))
        return {shape for _, _, shape in sites}

    # All 31 tokens and one of padding, and this rank's heads.
    assert on_ranks(2, work) == [{(32, models.HEADS // 2)}] * 2
