"""`warm_up` autotunes the kernels. The clock is planted, so the outcome is known, but every kernel really runs."""

import json

import pytest
import torch

import sd_npu
from sd_npu.autotune import kernels as autotune
from sd_npu.compiler.static import warming
from sd_npu.ops import registry
from sd_npu.ops.reference import TORCH
from tests import models, other_models
from tests.models import accelerate, assert_same, make_model, run, summary
from tests.ranks import on_ranks

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def candidate(monkeypatch, tmp_path):
    """A kernel for attention that is not the default. It takes `seconds`, and everything else one."""

    def attention(k, *arguments):
        attention.calls += 1
        return attention.gain * TORCH.attention(*arguments)

    def clock(function, _):
        before = attention.calls
        function()
        attention.timings += 1
        return attention.seconds if attention.calls > before else 1.0

    vars(attention).update(calls=0, timings=0, gain=1, seconds=0.5)
    monkeypatch.setattr("sd_npu.autotune.results.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(autotune, "LEAST_SIZE", 0)
    monkeypatch.setattr(autotune, "seconds_of", clock)
    registry.register("attention", device="cpu", name="candidate", is_default=False)(attention)
    yield attention
    registry.REGISTRY.pop()


def warmed(model, generate=run):
    with warming():
        generate(model)
    return model


def test_the_fastest_kernel_is_checked_remembered_shown_and_can_be_pinned(candidate, tmp_path):
    run(accelerate(make_model("flux")))
    assert candidate.calls == 0
    model = warmed(accelerate(make_model("flux")))
    assert summary(model)["kernel_choices"] == {"attention 2^12": "candidate"}
    assert "For attention 2^12, candidate is kept. Measured here: default 1000.00 ms" in str(sd_npu.report(model))
    assert_same(image := run(model), run(make_model("flux")))
    assert all(x["checked"] for x in summary(model)["blocks"])

    candidate.calls = candidate.timings = 0
    assert torch.equal(run(accelerate(make_model("flux"))), image)  # as a later process would
    warmed(accelerate(model))
    assert (candidate.calls > 0, candidate.timings) == (True, 0)
    candidate.calls = 0
    run(model, models.make_inputs(model, rows=12))  # of another size
    warmed(accelerate(model, pin={}))
    assert candidate.calls == 0

    (file,) = tmp_path.glob("races-v1/*.json")
    assert json.loads(file.read_text())["format_version"] == 1
    file.unlink()
    assert torch.equal(run(accelerate(model, pin={"attention 2^12": "candidate"})), image)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format_version": 1, "seconds": {"x": 3}}',
        '{"format_version": 1, "seconds": {"x": {"default": 2, "y": 1}}}',
    ],
)
def test_a_damaged_file_counts_as_empty(candidate, tmp_path, text):
    model = warmed(accelerate(make_model("flux")))
    next(tmp_path.glob("races-v1/*.json")).write_text(text)
    run(accelerate(model))
    assert summary(model)["kernel_choices"] == {}
    assert summary(warmed(model))["kernel_choices"] == {"attention 2^12": "candidate"}


@pytest.mark.parametrize(
    ("gain", "seconds", "said"), [(1.01, 0.1, "candidate was rejected"), (1, 0.95, "the default is kept")]
)
def test_a_wrong_kernel_or_a_narrow_lead_wins_nothing(candidate, gain, seconds, said):
    candidate.gain, candidate.seconds = gain, seconds
    model = warmed(accelerate(make_model("flux")))
    assert summary(model)["kernel_choices"] == {}
    assert said in str(sd_npu.report(model))


def test_a_remembered_fastest_kernel_that_has_gone_wrong_falls_back(candidate):
    model = warmed(accelerate(make_model("flux")))
    candidate.gain = 2
    with pytest.warns(sd_npu.FallbackWarning, match="running without candidate"):
        assert_same(run(accelerate(model)), run(make_model("flux")))


def test_a_model_with_no_family(candidate):
    model, inputs = other_models.make("Bria")
    want = run(model, inputs)
    warmed(accelerate(model), lambda x: run(x, inputs))
    assert_same(run(model, inputs), want)
    assert list(summary(model)["kernel_choices"].values()) == ["candidate"]
    candidate.gain = 2  # which shows that it is traced into the graph
    with pytest.warns(sd_npu.FallbackWarning, match="running without candidate"):
        assert_same(run(accelerate(model), inputs), want)


@pytest.mark.parametrize(("slowest", "chosen"), [(0.6, ["candidate"]), (3.0, [])])
def test_the_ranks_agree(candidate, slowest, chosen):
    def work(rank):
        candidate.seconds = slowest if rank else 0.5
        model = warmed(accelerate(make_model("flux"), parallel=sd_npu.Parallel(2)))
        assert_same(run(model), run(make_model("flux")))
        return list(summary(model)["kernel_choices"].values())

    assert on_ranks(2, work) == [chosen] * 2


@pytest.mark.parametrize(
    ("pin", "cause"),
    [
        ("torch", "must name"),
        ({"softmax": "torch"}, "no operator"),
        ({"block_attention": "torch"}, "has no choice"),
        ({"attention": "fast"}, "npu_fusion_attention"),
    ],
    ids=str,
)
def test_a_bad_pin(pin, cause):
    with pytest.raises(sd_npu.OptionError, match=cause):
        accelerate(make_model("flux"), pin=pin)
