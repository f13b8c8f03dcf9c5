"""Every way to read and write a weight that waits on the host."""

import copy
import pickle

import pytest
import torch
from accelerate import cpu_offload
from diffusers.training_utils import EMAModel
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import sd_npu
from sd_npu.blocks.weight_view import WeightView
from tests import models
from tests.models import accelerate, error, make_inputs, make_model, run, summary

LAYERS = {"quantize": "transformer_blocks.0.ff.net.2", "offload_modulation": "transformer_blocks.0.norm1.linear"}
pytestmark = pytest.mark.parametrize("option", [{"quantize": "int8"}, {"offload_modulation": True}], ids=str)


@pytest.fixture(autouse=True)
def _as_on_a_card(monkeypatch):
    """There a read is a copy, so a write to what was read is lost."""
    read = WeightView.read
    monkeypatch.setattr(WeightView, "read", lambda view: read(view).clone())


def small(seed=0):
    return models.randomise(make_model("flux", num_layers=1, num_single_layers=0), seed)


def assert_follows(model, stock, option):
    assert error(run(model), run(stock)) < (0.03 if "quantize" in option else 1e-5)
    assert torch.equal(run(sd_npu.restore(model)), run(stock))


WRITES = {
    "state_dict": lambda layer, state, held: state.mul_(-3),
    "a few rows of state_dict": lambda layer, state, held: state[1:3].mul_(-60),
    "state_dict's data": lambda layer, state, held: state.data.mul_(-3),
    "a few rows of state_dict's data": lambda layer, state, held: state.data[1:3].mul_(-60),
    "a few rows of a parameter's data": lambda layer, state, held: next(layer.parameters()).data[1:3].mul_(-60),
    "a parameter from before": lambda layer, state, held: held.data.mul_(-3),
    "a view": lambda layer, state, held: layer.weight.T[4:].mul_(-3),
    "chunks": lambda layer, state, held: [x.mul_(-3) for x in layer.weight.data.chunk(2)],
    "out": lambda layer, state, held: torch.mul(layer.weight, -3, out=layer.weight),
    "nn.init": lambda layer, state, held: nn.init.constant_(layer.weight, 0.3),
    "foreach": lambda layer, state, held: torch._foreach_mul_([layer.weight], -3),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("write", WRITES)
def test_a_write_under_inference_mode_takes_effect(option, write):
    with torch.inference_mode():
        (name,), model, stock = (LAYERS[x] for x in option), small(), small()
        held = [x.get_submodule(name).weight for x in (model, stock)]
        before = run(accelerate(model, **option))
        for x, weight in zip((model, stock), held, strict=True):
            WRITES[write](x.get_submodule(name), x.state_dict()[f"{name}.weight"], weight)
        assert error(run(stock), before) > 0.06
        assert_follows(model, stock, option)


@pytest.mark.parametrize("way", ["assign", "to_empty", "from meta", "meta and to_empty"])
def test_loading_other_weights_overwrites_nobodys_tensors(option, way):
    model, other = accelerate(small().to("meta") if "meta" in way else small(), **option), small(7)
    kept = model.state_dict() if "meta" not in way else {}
    copies = copy.deepcopy(kept)
    if "to_empty" in way:
        model.to_empty(device=models.DEVICE)
    model.load_state_dict(small(7).state_dict(), assign="to_empty" not in way)
    torch.testing.assert_close(kept, copies, rtol=0, atol=0)
    assert_follows(model, other, option)


def test_a_checkpoint_of_another_dtype_or_shape(option):
    model, half = accelerate(small(), **option), small(7).half()
    model.load_state_dict(copy.deepcopy(half.state_dict()), assign=True)
    assert error(run(model), run(half)) < 0.03
    (name,) = (LAYERS[x] for x in option)
    with pytest.raises(RuntimeError, match=f"size mismatch for {name}"):
        model.load_state_dict({f"{name}.weight": torch.zeros(3, 3)}, strict=False)


def test_functional_call_uses_the_given_weights_and_their_gradients_and_leaves_the_model(option):
    model, other, (name,) = accelerate(small(), **option), small(7), (LAYERS[x] for x in option)
    inputs, given = make_inputs(other) | {"return_dict": False}, other.state_dict()
    with torch.no_grad():
        assert error(torch.func.functional_call(model, given, (), inputs)[0], run(other)) < 0.03
    given[f"{name}.weight"].requires_grad_()
    with pytest.warns(sd_npu.FallbackWarning, match="gradients"):
        torch.func.functional_call(model, given, (), inputs)[0].sum().backward()
    other(**inputs)[0].sum().backward()
    models.assert_same(given[f"{name}.weight"].grad, other.get_submodule(name).weight.grad)
    assert_follows(model, small(), option)


def copy_by_name(model, other):
    for name, weight in model.named_parameters():
        weight.data.copy_(other.get_parameter(name))


def merge_in_order(model, other):
    for weight, theirs in zip(model.parameters(), other.parameters(), strict=True):
        weight.lerp_(theirs, 0.5)


def assign_layer_by_layer(model, other):
    for layer, theirs in zip(model.modules(), other.modules(), strict=True):
        for name, weight in layer.named_parameters(recurse=False):
            weight.data = getattr(theirs, name).data.clone()


LOOPS = {
    "by name": copy_by_name,
    "in order": merge_in_order,
    "layer by layer": assign_layer_by_layer,
    "in a module of the user's": lambda *pair: copy_by_name(*(nn.ModuleDict({"dit": x}) for x in pair)),
    "by diffusers' EMA": lambda model, other: EMAModel(other.parameters()).copy_to(model.parameters()),
    "by torch's vector": lambda model, other: vector_to_parameters(
        parameters_to_vector(other.parameters()), model.parameters()
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
@torch.no_grad()
def test_a_loop_over_the_parameters_reaches_every_weight(option, loop):
    model, stock = accelerate(small(), **option), small()
    before = run(model)
    for x in (model, stock):
        LOOPS[loop](x, small(7))
    assert error(run(stock), before) > 0.3
    assert_follows(model, stock, option)


@torch.no_grad()
def test_a_copy_lists_its_own_weights_and_a_pickle_is_stock(option):
    model, want = accelerate(small(), **option), small()
    copy_by_name(copied := copy.deepcopy(model), small(7))
    pickled = pickle.dumps(model)
    assert b"sd_npu" not in pickled
    for x in (model, pickle.loads(pickled)):
        assert list(dict(x.named_parameters())) == list(dict(want.named_parameters()))
        assert all(isinstance(w, nn.Parameter) for w in x.parameters())
        assert torch.equal(parameters_to_vector(x.parameters()), parameters_to_vector(want.parameters()))
    assert_follows(copied, small(7), option)


@pytest.mark.parametrize("offload", ["sequential", "group"])
def test_offloading_leaves_the_weights_on_the_host_alone(option, offload):
    model, (name,) = accelerate(small(), **option), (LAYERS[x] for x in option)
    want, revision = run(model), model.get_submodule(name).revision
    if offload == "group":
        model.enable_group_offload(models.DEVICE, offload_type="leaf_level")
    else:
        cpu_offload(model, models.DEVICE)
    with torch.no_grad():
        assert error(model(**make_inputs(small())).sample, want) < 0.03
    assert model.get_submodule(name).revision == revision


def test_a_model_that_device_map_has_spilled_is_refused_by_that_name(option, tmp_path):
    small().save_pretrained(tmp_path / "model")
    spilling = {"device_map": "balanced", "max_memory": {"cpu": "200KB"}, "offload_folder": tmp_path / "spill"}
    model = type(small()).from_pretrained(tmp_path / "model", **spilling)
    with pytest.raises(sd_npu.UnsupportedError, match=r"device_map has spilled.*memory='auto'"):
        accelerate(model, **option)
    assert not summary(model)["accelerated"]


def test_merged_layers_are_reported_as_not_in_int8(option):
    model, stock = accelerate(small(), **option), small()
    for x in (model, stock):
        x.fuse_qkv_projections()
    assert error(run(model), run(stock)) < 0.03
    assert any(x["module"].endswith("to_qkv") for x in summary(model)["left_stock"]) == ("quantize" in option)
