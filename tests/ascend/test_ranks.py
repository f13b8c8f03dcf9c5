"""Several ranks on the vendor's operators. In the rig they meet over gloo."""

import copy

import pytest
import torch

from sd_npu import Parallel
from tests import models
from tests.ascend.rig import engine
from tests.ascend.rig import kernels as rig
from tests.models import accelerate, make_model, summary
from tests.ranks import on_ranks

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def _no_card(monkeypatch):
    monkeypatch.setattr("sd_npu.devices.choice.has_npu", lambda: False)


@pytest.mark.parametrize(
    ("soc", "precision", "operator"),
    [
        ("A2", torch.bfloat16, "npu_fused_infer_attention_score"),
        ("950", torch.float32, "npu_fusion_attention"),
        ("310P", torch.half, None),
    ],
)
def test_a_ring_takes_the_log_sum_from_the_fused_kernel(become, soc, precision, operator):
    become(soc)
    stock = make_model("qwen-image" if soc != "310P" else "flux").to(precision)

    def work(rank):
        model = accelerate(copy.deepcopy(stock), kernels="ascend", parallel=Parallel(ring=2))
        models.assert_as_accurate_as_stock(model, stock, batch=2, rows=5, columns=5)
        assert any("Ring attention ran on plain torch" in note for note in summary(model)["notes"]) == (not operator)
        return {name for name in rig.calls if "attention" in name}

    assert on_ranks(2, work) == [{operator} - {None}] * 2


@pytest.mark.parametrize(("layout", "collectives"), [(Parallel(2), 2), (Parallel(ring=2), 1)], ids=str)
def test_the_collectives_are_inside_the_ge_graph(layout, collectives):
    stock = make_model("flux", num_layers=0).bfloat16()

    def work(rank):
        model = accelerate(copy.deepcopy(stock), compile="blocks", graph="ge", parallel=layout)
        models.assert_as_accurate_as_stock(model, stock)
        assert [(x["graph"], x["checked"]) for x in summary(model)["blocks"]] == [("ge", True)]
        (graph,) = engine.loaded
        return sum(count for node, count in graph.types.items() if node.startswith("Hcom"))

    assert on_ranks(2, work) == [collectives] * 2
