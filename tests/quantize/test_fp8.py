"""`quantize="fp8"` and `"mxfp8"`, on their references."""

import copy
import statistics

import diffusers
import pytest
import torch
import torch.nn.functional as F

import sd_npu
from sd_npu import Parallel
from sd_npu.diagnostics.metrics import psnr
from sd_npu.features.quantize.layer import QuantizedLinear
from sd_npu.ops.formats import FORMATS, EncodedWeight
from sd_npu.ops.low_precision import from_mxfp8, to_mxfp8
from sd_npu.ops.reference import TORCH
from tests import models, other_models
from tests.budgets import least_for
from tests.loras import make_lora
from tests.marks import slow
from tests.models import accelerate, denoise, error, make_model, make_pipeline, run, summary
from tests.operators import noise
from tests.ranks import on_ranks


@pytest.fixture(params=["fp8", "mxfp8"])
def mode(request):
    if request.param == "mxfp8" and models.DEVICE.type == "cuda":
        pytest.skip("CUDA has no MXFP8")
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("shape", [(256, 384), (40, 200), (8, 32)])
def test_a_layer_of_any_width_with_outliers(mode, shape, dtype):
    format, weight, bias, x = FORMATS[mode], noise(*shape) / 20, noise(shape[0]).to(dtype), noise(2, 9, shape[1])
    weight[3], weight[:, 7], x[..., 7], x[0, 0] = 0, 0, 300, 0  # so that all of the result is the small channels'
    weight, x = weight.to(dtype), x.to(dtype)
    encoded = format.encode(weight, weight.new_empty(0))
    decoded = format.decode(encoded)[: shape[0], : shape[1]]
    assert 0.015 < error(decoded, weight) < 0.032
    got = EncodedWeight(format, encoded, bias, shape[0]).linear(TORCH, x)
    assert error(got - bias, F.linear(x.float(), weight.float())) < 0.05
    assert torch.equal(got[0, 0], bias)
    assert sum(x.nbytes for x in encoded.values()) == format.nbytes(*shape, dtype)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_token_stays_so(mode, poison):
    x, weight = noise(3, 64), 4 * noise(32, 64)
    x[0, 5] = poison
    out = EncodedWeight(FORMATS[mode], FORMATS[mode].encode(weight, weight), None, 32).linear(TORCH, x)
    assert out.isfinite().all(1).tolist() == [False, True, True]


def test_an_exponent_is_the_mx_standards_and_a_weights_never_clips():
    rows = torch.tensor([1.0, 1.9, 2**-20, 0.0]).repeat_interleave(32)[None]
    assert to_mxfp8(rows)[1].tolist() == [[[119, 119], [99, 1]]]
    assert from_mxfp8(*to_mxfp8(rows))[0, ::32].tolist() == [1, 1.75, 2**-20, 0]
    assert from_mxfp8(*to_mxfp8(rows, clips=False))[0, ::32].tolist() == [1, 1.875, 2**-20, 0]


def test_the_toy_stays_above_30_db(mode):
    pipe = diffusers.FluxPipeline.from_pretrained(sd_npu.tiny_flux_path()).to(models.DEVICE)
    request = {"height": 64, "width": 64, "num_inference_steps": 8, "max_sequence_length": 16, "output_type": "pt"}

    def generate():
        return pipe(
            [f"a red {shape}" for shape in ("circle", "square", "triangle") * 2],
            **request,
            generator=torch.Generator().manual_seed(0),
        ).images

    want = generate()
    accelerate(pipe, quantize=mode)
    assert 30 < statistics.fmean(map(psnr, generate(), want)) < 70
    assert (summary(pipe)["left_stock"], f"  {mode}  " in str(sd_npu.report(pipe))) == ([], True)


@pytest.mark.inductor
@pytest.mark.parametrize("name", ["wan", *slow("flux", "PixArt")])
def test_it_compiles_and_is_restored(mode, name):
    stock, inputs = other_models.make(name) if name == "PixArt" else (x := make_model(name), models.make_inputs(x))
    model, want = accelerate(copy.deepcopy(stock), quantize=mode, compile="blocks"), other_models.output(stock, inputs)
    assert 1e-3 < error(other_models.output(model, inputs), want) < 0.1
    assert {(x["graph"], x["checked"]) for x in summary(model)["blocks"]} == {("inductor", True)}
    assert summary(model)["fallbacks"] == []
    assert torch.equal(other_models.output(sd_npu.restore(model), inputs), want)


def test_a_cast_leaves_the_values_alone(mode):
    model = accelerate(make_model("flux"), quantize=mode, verify=False)
    layer = next(x for x in model.modules() if isinstance(x, QuantizedLinear))
    before = dict(layer._buffers)
    model.half()
    assert all(layer._buffers[name] is before[name] for name in layer.format.tensors)
    assert layer.to("meta").get_buffer("values").dtype == torch.float8_e4m3fn


def test_it_is_saved_and_loaded_and_takes_a_lora(mode, tmp_path):
    stock, pipe = make_pipeline("flux"), make_pipeline("flux")
    plain, lora = denoise(accelerate(pipe, quantize=mode)), make_lora(stock.transformer, 1)
    sd_npu.save_quantized(pipe.transformer, tmp_path / "saved")
    loaded = make_pipeline(
        "flux", transformer=sd_npu.load_quantized(tmp_path / "saved", compile=False).to(models.DEVICE)
    )
    assert torch.equal(denoise(loaded), plain)
    for each in (stock, loaded):
        each.load_lora_weights(dict(lora))
    assert error(denoise(loaded), denoise(stock)) < 0.3 * error(plain, denoise(stock))
    with pytest.raises(sd_npu.OptionError, match=f"saved as '{mode}'"):
        sd_npu.load_quantized(tmp_path / "saved", quantize="int8")


def test_streamed_weights_give_the_same_result(mode):
    want, model = run(accelerate(make_model("flux"), quantize=mode)), make_model("flux")
    least_for(model, lambda: run(model), quantize=mode, verify=False)
    assert torch.equal(run(model), want)
    assert summary(model)["memory"]["streamed_bytes"] > 0


@pytest.mark.cpu_only
def test_on_ranks_with_sharded_weights(mode):
    want, stock = run(accelerate(make_model("wan"), quantize=mode)), run(make_model("wan"))

    def work(rank):
        return error(run(accelerate(make_model("wan"), quantize=mode, parallel=Parallel(2, shard_weights=True))), want)

    assert max(on_ranks(2, work)) < 0.3 * error(want, stock)
