"""`memory=` as on a card: the order of streams and events, GE graphs on slots, and what `.to("npu")` moves."""

import inspect

import pytest
import torch
import torch_npu

from sd_npu.features.memory.offload_group import offload_group_of
from tests import streams
from tests.ascend.rig.trace import Trace
from tests.ascend.test_real_width import with_no_values
from tests.budgets import least_for, weight_bytes
from tests.models import accelerate, error, make_model, run, summary
from tests.other_models import output, today, todays_inputs

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def runtime(monkeypatch):
    return streams.as_on_a_card(monkeypatch)


@pytest.fixture
def model(runtime):
    model = make_model("flux", num_layers=0, num_single_layers=8).bfloat16()
    budget = least_for(model, lambda: run(model), kernels="ascend") + weight_bytes(model) // 4
    run(accelerate(model, memory=budget, kernels="ascend"))
    return model


def test_each_streamed_block_is_one_copy_that_races_with_nothing_and_the_host_never_waits(runtime, model):
    want = run(accelerate(make_model("flux", num_layers=0, num_single_layers=8).bfloat16(), kernels="ascend"))
    with runtime, Trace() as trace:
        assert all(torch.equal(run(model), want) for _ in range(2))
    figures = summary(model)["memory"]
    assert 2 < figures["streamed_blocks"] < 8
    assert (len(runtime.side_copies), sum(runtime.side_copies)) == (
        2 * figures["streamed_blocks"],
        2 * figures["streamed_bytes"],
    )
    assert not any("local_scalar" in kernel for kernel in trace.kernels)


def test_a_copy_starts_before_the_blocks_ahead_of_it_have_run(runtime, model):
    started = []
    for block in model.single_transformer_blocks:
        block.register_forward_pre_hook(lambda *_: started.append(len(runtime.side_copies)))
    with runtime:
        run(model)
    needed = (
        torch.tensor([not offload_group_of(x).is_resident for x in model.single_transformer_blocks]).cumsum(0).tolist()
    )
    assert started[1:] == [min(count + 1, needed[-1]) for count in needed[:-1]]


@pytest.mark.parametrize(("waiter", "race"), [("main", "read before it is filled"), ("side", "written while in use")])
def test_a_missing_wait_is_caught(runtime, model, monkeypatch, waiter, race):
    wait = streams.Event.wait
    monkeypatch.setattr(
        streams.Event, "wait", lambda event, x: (x is runtime.main) == (waiter == "main") or wait(event, x)
    )
    with pytest.raises(streams.RaceError, match=race), runtime:
        run(model)


def test_blocks_that_run_out_of_their_order_race_with_nothing(runtime):
    model = today("wan-vace", num_layers=4, vace_layers=[0, 1, 2]).bfloat16()
    inputs = todays_inputs("wan-vace", model)
    want = output(accelerate(model, kernels="ascend"), inputs)
    accelerate(
        model, memory=least_for(model, lambda: output(model, inputs), kernels="ascend"), kernels="ascend", verify=False
    )
    with runtime:
        assert all(torch.equal(output(model, inputs), want) for _ in range(2))
        runtime.side_copies.clear()
        output(model, inputs)
    assert len(runtime.side_copies) == summary(model)["memory"]["streamed_blocks"]


def test_the_stand_ins_take_what_the_vendors_classes_take():
    ours, theirs = streams.Runtime(), torch_npu.npu
    pairs = [(getattr(x.Event, name) for x in (ours, theirs)) for name in ("record", "wait")]
    pairs += [(ours.stream, theirs.stream), (ours.current_stream, theirs.utils.current_stream)]
    for stand_in, real in pairs:
        assert list(inspect.signature(stand_in).parameters) == list(inspect.signature(real).parameters)
    assert "device" in inspect.signature(theirs.Stream).parameters


@pytest.mark.parametrize("quantize", [None, "int4-weights"])
def test_one_ge_graph_serves_resident_and_streamed_blocks(runtime, quantize):
    model = make_model("flux", num_layers=0, num_single_layers=5).bfloat16()
    want = run(accelerate(model, kernels="ascend", quantize=quantize))
    budget = least_for(model, lambda: run(model), kernels="ascend", quantize=quantize) + weight_bytes(model) // 5
    assert error(run(accelerate(model, memory=budget, compile="blocks", graph="ge", quantize=quantize)), want) < 0.02
    result = summary(model)
    assert (result["compiles"], [(x["graph"], x["checked"]) for x in result["blocks"]]) == (1, [("ge", True)])
    assert 0 < result["memory"]["streamed_blocks"] < 5


def test_moving_to_the_card_leaves_the_blocks_on_the_host(monkeypatch):
    """Also on a chip for which torch_npu would first move each linear layer, to give it the NZ layout."""
    monkeypatch.setattr(torch.npu, "is_jit_compile_false", lambda: True)
    monkeypatch.setattr(torch.npu, "get_mm_bmm_format_nd", lambda: asked.append(1) or True)
    asked = []
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        model = accelerate(with_no_values("flux", torch.float32, "cpu"), memory="4GB")
        monkeypatch.setattr(
            torch.utils, "swap_tensors", lambda old, new: setattr(old, "data", new) or vars(old).update(vars(new))
        )
        model.to("npu:0", torch.bfloat16)
    block = model.transformer_blocks[0]
    assert (model.device.type, offload_group_of(block).device.type) == ("npu", "npu")
    assert {(x.device.type, x.dtype) for x in block.parameters()} == {("cpu", torch.bfloat16)}
    assert len(asked) == sum(type(x) is torch.nn.Linear and x.weight.device.type == "npu" for x in model.modules())
