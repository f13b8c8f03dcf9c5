"""Several ranks on the vendor's operators. In the rig they meet over gloo."""

import copy
import itertools
import os

import pytest
import torch
import torch.distributed as dist

from sd_npu import Parallel, UnsupportedError
from sd_npu.autotune import graphs
from sd_npu.compiler import static
from sd_npu.features.memory import pool
from sd_npu.features.parallel import cost, mesh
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


@pytest.mark.parametrize(
    ("layout", "collectives"), [(Parallel(2), {"HcomAllToAll": 4}), (Parallel(ring=2), {"HcomAllToAllV": 1})], ids=str
)
def test_the_collectives_are_inside_the_ge_graph(layout, collectives, monkeypatch):
    monkeypatch.setattr("torch_npu._C._is_gte_cann_version", lambda *_, **__: True)
    monkeypatch.setattr("sd_npu.features.parallel.cost.LEAST_SHARD", 1)  # so that Ulysses takes two turns
    stock = make_model("flux", num_layers=0, num_attention_heads=4).bfloat16()

    def work(rank):
        model = accelerate(copy.deepcopy(stock), compile="blocks", graph="ge", parallel=layout)
        models.assert_as_accurate_as_stock(model, stock)
        assert [(x["graph"], x["checked"]) for x in summary(model)["blocks"]] == [("ge", True)]
        (graph,) = engine.loaded
        return {node: count for node, count in graph.types.items() if "Hcom" in node}, graph.options["ge.graph_key"]

    nodes, keys = zip(*on_ranks(2, work), strict=True)
    assert (nodes, len(set(keys))) == ((collectives,) * 2, 2)


def test_uncompiled_ulysses_gives_no_sizes_so_that_hccl_takes_its_equal_all_to_all():
    stock = make_model("flux", num_layers=0).bfloat16()

    def work(rank):
        sizes, send = [], dist.ProcessGroup.alltoall_base
        dist.ProcessGroup.alltoall_base = lambda *x: sizes.append(x[3:5]) or send(*x)
        dist.ProcessGroup.all_to_all_single = dist.ProcessGroup.alltoall_base
        models.assert_as_accurate_as_stock(accelerate(copy.deepcopy(stock), parallel=Parallel(2)), stock)
        return sizes

    assert on_ranks(2, work) == [[([], [])] * 4] * 2


@pytest.mark.graphs
def test_the_ranks_keep_a_graph_together_or_not_at_all(monkeypatch, tmp_path):
    monkeypatch.setenv("SD_NPU_CACHE", str(tmp_path))
    stock = make_model("flux", num_layers=0).bfloat16()

    def work(rank):
        clock = itertools.cycle([3.0, 2.0] if rank else [1.0, 2.0])  # the graph, and then the fused operators
        graphs.seconds_of = lambda run, device: (run(), next(clock))[1]
        model = accelerate(copy.deepcopy(stock), compile="blocks", kernels="ascend", parallel=Parallel(2))
        with static.warming():
            models.assert_as_accurate_as_stock(model, stock)
        return len(engine.loaded), [x["graph"] for x in summary(model)["blocks"]]

    assert on_ranks(2, work) == [(1, ["none"])] * 2


def test_hccl_waits_as_long_as_the_ranks_were_told_to(monkeypatch):
    launcher = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    monkeypatch.setattr("os.environ", launcher | {"HCCL_EXEC_TIMEOUT": "60"})
    monkeypatch.setattr(torch.npu, "set_device", lambda _: None)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: 1 / 0)  # which would need a card
    with pytest.raises(ZeroDivisionError):
        mesh.join_process_group(900, [torch.device("npu:0")])
    assert (os.environ["HCCL_CONNECT_TIMEOUT"], os.environ["HCCL_EXEC_TIMEOUT"]) == ("900", "60")


def test_hccls_aiv_mode_never_gets_two_communicators_at_once(monkeypatch):
    monkeypatch.setenv("HCCL_OP_EXPANSION_MODE", "AIV")
    with pytest.raises(UnsupportedError, match="HCCL_OP_EXPANSION_MODE=AIV"):
        accelerate(make_model("flux"), parallel=Parallel(2, shard_weights=True))
    assert cost.turns_for(10**10, ring=1) > cost.turns_for(10**10, ring=2) == 1  # turns would overlap a ring's hops


def test_every_group_has_its_communicator_before_free_memory_is_measured():
    stock = make_model("flux", num_layers=0).bfloat16()

    def work(rank):
        used, measured, reduce = set(), [], dist.all_reduce
        dist.all_reduce = lambda x, op=dist.ReduceOp.SUM, group=None: used.add(group) or reduce(x, op, group)
        pool._free_bytes = lambda _: measured.append(set(used)) or 10**9
        settings = Parallel(2, shard_weights=True)
        models.run(accelerate(copy.deepcopy(stock), parallel=settings, memory="auto"))
        groups = mesh.mesh_for(settings)
        return {groups.ulysses, groups.sequence, groups.weights} <= measured[0]

    assert on_ranks(2, work) == [True] * 2
