"""`quantize="int4-weights"`, and `quantize_text_encoder`."""

import copy

import diffusers
import pytest
import torch
import torch.nn.functional as F

import sd_npu
from sd_npu.diagnostics import workloads
from sd_npu.features.quantize.layer import QuantizedLinear
from sd_npu.ops.formats import FORMATS, EncodedWeight
from sd_npu.ops.reference import TORCH
from tests import models, other_models, saved_pipelines
from tests.marks import slow
from tests.models import accelerate, assert_same, error, make_model, run, summary
from tests.operators import noise

INT4 = FORMATS["int4-weights"]


def plainly_rounded(weight):
    """To sixteen levels between the ends of each group of 64."""
    groups = weight.unflatten(1, (-1, 64))
    low, step = groups.amin(-1, keepdim=True), (groups.amax(-1, keepdim=True) - groups.amin(-1, keepdim=True)) / 15
    return (((groups - low) / step).round() * step + low).flatten(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half])
@pytest.mark.parametrize("shape", [(256, 384), (40, 200), (8, 32), (64, 64), (16400, 96)])
def test_a_layer_of_any_width(shape, dtype):
    weight, bias, x = (noise(*shape) / 20).to(dtype), noise(shape[0]).to(dtype), noise(2, 5, shape[1]).to(dtype)
    weight[3] = 0
    encoded = INT4.encode(weight, weight.new_empty(0))
    decoded = INT4.decode(encoded)[: shape[0], : shape[1]]
    assert 0.04 < error(decoded, weight) < 0.09
    assert decoded[3].abs().max() < 1e-6
    got = EncodedWeight(INT4, encoded, bias, shape[0]).linear(TORCH, x)
    assert error(got, F.linear(x.float(), decoded, bias.float())) < (1e-5 if dtype == torch.float32 else 0.01)
    assert sum(x.nbytes for x in encoded.values()) == INT4.nbytes(*shape, dtype)


@pytest.mark.parametrize(("outliers", "share"), [(1, 0.96), (30, 0.6)])
def test_it_beats_plain_rounding_in_the_same_groups(outliers, share):
    weight = noise(256, 512)
    weight[:, ::61] *= outliers
    assert error(INT4.decode(INT4.encode(weight, weight)), weight) < share * error(plainly_rounded(weight), weight)


@pytest.mark.parametrize("family", ["flux", *slow("sd3.5", "qwen-image", "wan")])
def test_a_model_computes_with_the_decoded_weights_and_is_restored(family):
    stock, model = make_model(family), accelerate(make_model(family), quantize="int4-weights")
    got, decoded = run(model), copy.deepcopy(stock)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            decoded.get_submodule(name).weight.data = layer.format.decode(layer.encoded())[: layer.out_features]
    assert error(got, run(decoded)) < 1e-4
    assert 0.01 < error(got, run(stock)) < 0.25
    assert (summary(model)["left_stock"], "  int4  " in str(sd_npu.report(model))) == ([], True)
    assert 1e-4 < error(run(accelerate(model, quantize="int8-weights")), run(stock)) < 0.02
    assert torch.equal(run(sd_npu.restore(model)), run(stock))


@pytest.mark.parametrize("name", ["flux", "PixArt"])
def test_a_sensitive_layer_steps_up_to_int8_and_a_worse_one_gets_its_weights_back(name):
    model, inputs = other_models.make(name) if name != "flux" else (x := make_model(name), models.make_inputs(x))
    block, seen = model.transformer_blocks[0], {}
    attention = block.attn if name == "flux" else block.attn1
    hook = attention.to_q.register_forward_pre_hook(lambda _, args: seen.update(x=args[0][0]))
    other_models.output(model, inputs)
    hook.remove()
    unused = torch.linalg.svd(seen["x"].cpu()).Vh[len(seen["x"]) :].to(models.DEVICE)  # what no token has
    for layer, size in ((attention.to_q, 0.6), (attention.to_v, 12)):
        layer.weight.data += size * noise(layer.out_features, len(unused)) @ unused
    want = other_models.output(model, inputs)
    for _ in range(2):
        assert error(other_models.output(accelerate(model, quantize="int4-weights"), inputs), want) < 0.25
        assert [x.format.name for x in (attention.to_q, attention.to_k)] == ["int8-weights", "int4-weights"]
        assert type(attention.to_v) is torch.nn.Linear
        assert any("in int8, being too sensitive for int4" in note for note in summary(model)["notes"])
        assert [x["reason"] for x in summary(model)["left_stock"]] == ["is too sensitive for int8 (over 5% off)"]


@pytest.mark.inductor
def test_it_compiles():
    model = accelerate(make_model("flux", num_layers=0), quantize="int4-weights")
    want = run(model)
    assert_same(run(accelerate(model, quantize="int4-weights", compile="blocks")), want)
    assert [(x["graph"], x["checked"]) for x in summary(model)["blocks"]] == [("inductor", True)]


@pytest.mark.parametrize("name", ["sd3", "qwen-image"])
def test_text_encoders(name):
    pipe = saved_pipelines.PIPELINES[name]()

    @torch.no_grad()
    def embedding():
        return pipe.encode_prompt(*["a red circle"] * (3 if name == "sd3" else 1))[0]

    want = embedding()
    accelerate(pipe, quantize_text_encoder=True)
    assert 1e-4 < error(first := embedding(), want) < 0.03
    assert torch.equal(embedding(), first)
    holders = [name for name, x in pipe.components.items() if any(map(_is_quantised, getattr(x, "modules", list)()))]
    assert holders == [name for name in pipe.components if name.startswith("text_encoder")]
    assert summary(pipe)["quantize"]["layers"] == {"sd3": 31, "qwen-image": 12}[name]
    sd_npu.restore(pipe)
    assert torch.equal(embedding(), want)


def _is_quantised(module):
    return isinstance(module, QuantizedLinear)


def test_a_target_with_no_text_encoder_is_refused():
    with pytest.raises(sd_npu.UnsupportedError, match="needs a text encoder"):
        accelerate(make_model("flux"), quantize_text_encoder=True)


@pytest.mark.parametrize("family", ["flux", "qwen-image", "wan", "wan-14b"])
def test_the_most_sensitive_layers_take_8_bits_and_the_mean_stays_under_5(family):
    with torch.device("meta"):
        model = getattr(diffusers, workloads.RELEASES[family].cls)(**workloads.RELEASES[family].config).bfloat16()
    accelerate(model, quantize="int4-weights")
    formats = {name: x.format.name for name, x in model.named_modules() if isinstance(x, QuantizedLinear)}
    wider = {name.removesuffix(".0").rpartition(".")[2] for name, x in formats.items() if x == "int8-weights"}
    assert wider == ({"to_v"} if "wan" in family else {"to_v", "add_v_proj", "to_out"})
    sizes = summary(model)["quantize"]
    assert 4.7 < 16 * sizes["bytes"] / sizes["original_bytes"] <= 5
