"""graph="aclgraph". Off-device, the real npugraph_ex runs its passes and then the graph; it cannot capture."""

import copy
import subprocess
import sys
import weakref
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

import sd_npu
from sd_npu.compiler.backends import aclgraph
from sd_npu.compiler.backends.vendor import load_vendor
from tests import models
from tests.blocks import HomeMadeBlock, inputs_for
from tests.marks import slow
from tests.models import accelerate, make_inputs, make_model, run, summary
from tests.operators import noise

npugraph_ex = load_vendor("npugraph_ex")
if not hasattr(npugraph_ex.CompilerConfig(), "clone_output"):
    pytest.skip("this torch_npu is too old for aclgraph", allow_module_level=True)


@pytest.fixture
def options(monkeypatch):
    config = npugraph_ex.CompilerConfig()
    if models.DEVICE.type != "npu":
        config.force_eager = True
        monkeypatch.setattr(torch.npu, "Stream", type("Stream", (), {}))  # the generated code opens one as it loads
    return {"graph": "aclgraph", "graph_config": config}


@pytest.mark.parametrize("family", ["flux", *slow("sd3.5", "qwen-image"), "wan"])
def test_as_accurate_as_stock_at_several_sizes(family, options):
    stock = models.make_harsh(make_model(family, num_layers=2)).to(
        torch.bfloat16 if family == "qwen-image" else torch.half
    )
    model = accelerate(copy.deepcopy(stock), compile="blocks", **options)
    for rows in (4, 5, 6) if family == "flux" else (4,):
        models.assert_as_accurate_as_stock(model, stock, rows=rows)
    assert {(group["graph"], group["checked"]) for group in summary(model)["blocks"]} == {("aclgraph", True)}
    held = run(model)
    before = held.clone()
    run(model, make_inputs(model, seed=2))
    assert torch.equal(held, before)


@torch.no_grad()
def test_a_users_block_and_the_settings_that_the_vendor_is_given(options, monkeypatch):
    given, make_backend = [], npugraph_ex.get_npu_backend

    def recording(compiler_config):
        given.append(compiler_config)
        return make_backend(compiler_config=compiler_config)

    monkeypatch.setattr(npugraph_ex, "get_npu_backend", recording)
    block, inputs = models.randomise(HomeMadeBlock()).half(), inputs_for(9, torch.half)
    want = block(*inputs)
    assert models.error(sd_npu.compile(block, gelu="exact", **options)(*inputs), want) < 2e-3
    (config,) = given
    assert config.clone_output
    assert int(config.capture_limit.value) == aclgraph.MOST_CAPTURES
    assert not options["graph_config"].clone_output


@torch.no_grad()
@pytest.mark.parametrize("route", [sd_npu.accelerate, sd_npu.compile], ids=["fused block", "patterns"])
def test_captures_are_keyed_on_the_weights_and_nothing_else(options, monkeypatch, route):
    """Any other input is copied into the capture: for a weight, a copy of the block on every call."""
    graph_class, keyed = import_module("npugraph_ex._acl_concrete_graph.acl_graph").AclGraph, []
    run_graph = graph_class.__call__

    def recording(graph, *inputs):
        keyed.append({inputs[index].data_ptr() for index in graph._parameter_user_inputs})
        return run_graph(graph, *inputs)

    monkeypatch.setattr(graph_class, "__call__", recording)
    block = make_model("flux").half().single_transformer_blocks[0]
    route(block, **options)(*(noise(1, *x, models.WIDTH, dtype=torch.half) for x in ([24], [7], [])))
    assert keyed == [{weight.data_ptr() for weight in block.parameters()}]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x + torch.rand_like(x), "same random numbers.*torch.rand_like"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "not capturable"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_its_line(options, function, cause):
    with pytest.raises(sd_npu.UnsupportedError, match=cause):
        sd_npu.compile(function, **options)(noise(1, 2, 9, 32))


def test_the_captures_of_all_graphs_stay_under_the_cards_limit(options, monkeypatch):
    graph_class, captured = import_module("npugraph_ex._acl_concrete_graph.acl_graph").AclGraph, set()
    run_graph = graph_class.__call__

    def recording(graph, *inputs):
        captured.add((id(graph), *(inputs[index].data_ptr() for index in graph._parameter_user_inputs)))
        return run_graph(graph, *inputs)

    monkeypatch.setattr(graph_class, "__call__", recording)
    monkeypatch.setattr(aclgraph, "MOST_CAPTURES", 3)
    monkeypatch.setattr(aclgraph._Captures, "_all", weakref.WeakSet())
    stock = make_model("flux", num_layers=0).half()
    model = accelerate(copy.deepcopy(stock), compile="blocks", **options)
    models.assert_as_accurate_as_stock(model, stock)
    with pytest.warns(sd_npu.FallbackWarning, match="limit of 3 captures"):
        models.assert_as_accurate_as_stock(model, stock, rows=5)
    assert len(captured) == 3


def test_ge_may_come_second_in_a_process(options, monkeypatch):
    x = noise(3, 4)
    assert torch.equal(sd_npu.compile(lambda x: x + 1, **options)(x), x + 1)
    load_vendor("torchair")
    monkeypatch.setattr("torchair._utils.add_npu_patch.has_run", False)
    assert torch.equal(sd_npu.compile(lambda x: x + 2, graph="ge")(x), x + 2)


def test_the_task_queue_level_that_breaks_capture_is_refused(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(sd_npu.UnsupportedError, match="TASK_QUEUE_ENABLE"):
        sd_npu.accelerate(make_model("flux"), graph="aclgraph")


def test_a_servers_signal_handlers_survive():
    script = """
import signal, sd_npu
signal.signal(signal.SIGTERM, print)
signal.signal(signal.SIGINT, print)
sd_npu.Backend(graph="aclgraph")
assert signal.getsignal(signal.SIGTERM) is print and signal.getsignal(signal.SIGINT) is print
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
