"""What a new kernel or a new feature is written against."""

from dataclasses import replace

import pytest
import torch

import sd_npu
from sd_npu import api
from sd_npu.devices.config import DeviceConfig
from sd_npu.features.base import Feature
from sd_npu.ops import registry
from sd_npu.options import Options
from sd_npu.runtime.session import Session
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


def test_kernels_that_two_fallback_chains_have_dropped_both_stay_out():
    session, config = Session(Options()), DeviceConfig.of(torch.empty(0))
    chains = [session.chain(name, config) for name in ("one", "another")]
    for chain in chains:
        chain._on_drop(chain.kernels.without([chain.label]))
    assert session.kernels(config).dropped == ("one", "another")


def test_a_traced_block_that_ran_stock_for_its_overflow_is_not_reported_as_fused():
    model, inputs = other_models.make("CogVideoX")
    with pytest.warns(sd_npu.FallbackWarning, match="non-finite"):
        output(accelerate(model), inputs | {"hidden_states": inputs["hidden_states"] * torch.nan})
    assert (summary(model)["blocks"], len(summary(model)["left_stock"])) == ([], len(model.transformer_blocks))
    output(model, inputs)
    assert summary(model)["left_stock"] == []


def test_a_feature_that_needs_blocks_gets_them_from_a_model_with_no_family():
    model = other_models.today("z-image")
    inputs = other_models.todays_inputs("z-image", model)
    want = output(model, inputs)
    assert_same(output(accelerate(model, compile="model", graph="none", offload_modulation=True), inputs), want)
    assert any("runs as with compile='blocks'" in x for x in summary(model)["notes"])


class Watched:
    """An attention around another."""

    def __init__(self, inner, seen):
        self.inner, self.seen = inner, seen

    def __call__(self, kernels, query, key, value, site):
        self.seen.append(tuple(query.shape[1:3]))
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
    ("family", "grid"), [("flux", (1, 4, 6)), ("sd3", (1, 4, 6)), ("qwen-image", (1, 2, 3)), ("wan", (2, 2, 3))]
)
def test_a_feature_can_read_the_grid_of_tokens(monkeypatch, family, grid):
    grids = set()

    class Watch(Feature):
        is_on = True

        def around_denoiser(self, call, inner):
            grids.add(call.spec.token_grid(call.module.config, call.arguments))
            return inner(call)

    monkeypatch.setattr(api, "FEATURES", (*api.FEATURES, Watch))
    denoise(accelerate(make_pipeline(family), verify=False))
    assert grids == {grid}


def test_ranks_go_around_another_features_attention(sites):
    stock = make_model("flux")

    def work(rank):
        model = accelerate(make_model("flux"), parallel=sd_npu.Parallel(2))
        run(model)
        sites.clear()
        assert_same(run(model), run(stock))
        return set(sites)

    # All 31 tokens and one of padding, and this rank's heads.
    assert on_ranks(2, work) == [{(32, models.HEADS // 2)}] * 2
