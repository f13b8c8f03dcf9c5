"""Every way to read and write a weight that waits on the host."""

import copy
import pickle

import pytest
import torch
from torch import nn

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


def test_whoever_walks_all_parameters_is_told_what_is_missing(option, recwarn):
    model = accelerate(small(), **option)
    assert next(model.parameters()).device.type == run(model).device.type
    assert not [x for x in recwarn if "named_parameters" in str(x.message)]
    for target in (model, copy.deepcopy(model), model.transformer_blocks[0]):
        with pytest.warns(UserWarning, match=r"named_parameters\(\) and parameters\(\) leave out"):
            list(target.parameters())
    pickled = pickle.dumps(model)
    assert b"sd_npu" not in pickled
    for stock in (pickle.loads(pickled), sd_npu.restore(model)):
        assert list(dict(stock.named_parameters())) == list(dict(small().named_parameters()))


def test_merged_layers_are_reported_as_not_in_int8(option):
    model, stock = accelerate(small(), **option), small()
    for x in (model, stock):
        x.fuse_qkv_projections()
    assert error(run(model), run(stock)) < 0.03
    assert any(x["module"].endswith("to_qkv") for x in summary(model)["left_stock"]) == ("quantize" in option)
