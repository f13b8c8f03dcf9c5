"""CUDA graphs. With no GPU, a replay is the captured call run again into the captured outputs."""

from dataclasses import replace

import pytest
import torch

import sd_npu
from sd_npu.compiler.backends import cudagraph
from sd_npu.compiler.static import warming
from sd_npu.runtime.session import Session
from tests import models
from tests.models import accelerate, make_inputs, make_model, run, summary

pytestmark = [pytest.mark.inductor, pytest.mark.usefixtures("no_inductor")]


@pytest.fixture
def captures(monkeypatch):
    """Every capture that is made. Replays win their race."""
    made, on_cuda, inductor = [], cudagraph.capture, Session._inductor

    def stand_in(run, pool):
        outputs = run()
        return lambda: torch._foreach_copy_(list(outputs), list(run())), outputs, None

    def capture(run, pool):
        made.append((on_cuda if models.DEVICE.type == "cuda" else stand_in)(run, pool))
        return made[-1]

    monkeypatch.setattr(cudagraph, "capture", capture)
    monkeypatch.setattr(cudagraph, "_LEAD", float("inf"))
    monkeypatch.setattr(Session, "_inductor", lambda *args: replace(inductor(*args), tries_cuda_graphs=True))
    return made


def warmed(**options):
    model = accelerate(make_model("flux", num_layers=0), compile="blocks", kernels="torch", **options)
    with warming():
        run(model)
    return model


def test_a_warmed_shape_is_replayed_with_each_blocks_weights_and_keeps_earlier_outputs(captures):
    plain = accelerate(make_model("flux", num_layers=0), compile="blocks", kernels="torch")
    other = make_inputs(plain) | {"timestep": make_inputs(plain)["timestep"] / 2}
    want = run(plain), run(plain, other)
    assert captures == []
    model = warmed()
    assert all(map(torch.equal, (run(model), run(model, other)), want))
    assert len(captures) == len(model.single_transformer_blocks)
    assert "a CUDA graph is kept. Measured here" in str(sd_npu.report(model))
    for each in (plain, model):
        layer = each.single_transformer_blocks[1].proj_out
        layer.weight = torch.nn.Parameter(2 * layer.weight)
    assert torch.equal(run(model), run(plain))
    larger, count = make_inputs(plain, rows=7), len(captures)
    assert torch.equal(run(model, larger), run(plain, larger))
    assert len(captures) == count


@pytest.mark.parametrize("fault", ["it is no faster", "it gave another result", "not capturable"])
def test_a_replay_that_is_slow_or_wrong_is_not_used(captures, monkeypatch, fault):
    def faulty(run, pool):
        if fault == "not capturable":
            raise RuntimeError(fault)
        return lambda: None, [torch.zeros_like(x) for x in run()], None

    monkeypatch.setattr(cudagraph, *("_LEAD", 0) if fault == "it is no faster" else ("capture", faulty))
    model = warmed()
    models.assert_as_accurate_as_stock(model, make_model("flux", num_layers=0))
    assert f"no CUDA graph is kept, because {fault}" in str(sd_npu.report(model))
    assert summary(model)["fallbacks"] == []


def test_a_graph_that_runs_python_is_never_captured(captures):
    assert summary(warmed(attention="sparse"))["blocks"][0]["graph"] == "inductor"
    assert captures == []
