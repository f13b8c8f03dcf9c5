"""`quantize`, as a user meets it."""

import copy
import itertools
import pickle
import sys
from functools import partial
from pathlib import Path

import diffusers
import pytest
import torch
from accelerate.utils import named_module_tensors
from diffusers.hooks import apply_group_offloading
from safetensors.torch import load_file, save_file
from torch import nn

import sd_npu
from sd_npu.diagnostics.meters import peak_bytes_of
from sd_npu.diagnostics.metrics import psnr
from sd_npu.interop import hooks
from sd_npu.ops.formats import FORMATS, EncodedWeight
from sd_npu.ops.reference import Kernels
from tests import models
from tests.loras import make_lora
from tests.models import STEADY, accelerate, assert_differs, denoise, error, make_model, make_pipeline, run, summary
from tests.operators import noise

FAMILIES = ["flux", "sd3.5", "qwen-image", "wan"]
NEAR = 0.04


def assert_int8_of(got, want):
    assert 1e-4 < error(got, want) < NEAR


def assert_stock(model, stock):
    assert [type(x) for x in model.modules()] == [type(x) for x in stock.modules()]
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in stock.named_parameters()]
    assert torch.equal(run(model), run(stock))


@pytest.mark.parametrize("mode", ["int8", "int8-weights"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_near_stock_and_restore_undoes_it(family, mode):
    model, stock = models.make_pair(family, quantize=mode)
    inputs = models.make_inputs(stock, batch=2)
    assert_int8_of(run(model, inputs), run(stock, inputs))
    result = summary(model)
    layers = [name for name, x in stock.named_modules() if isinstance(x, nn.Linear) and "blocks" in name]
    assert result["quantize"]["layers"] == sum(".norm" not in name and "_mod." not in name for name in layers)
    assert not result["left_stock"]
    assert all(group["checked"] for group in result["blocks"])
    assert "Int8 is an approximation" in str(sd_npu.report(model))
    assert_stock(sd_npu.restore(model), stock)


def test_the_bundled_model_keeps_35_db():
    pipe = diffusers.FluxPipeline.from_pretrained(sd_npu.tiny_flux_path()).to(models.DEVICE)
    request = {"height": 64, "width": 64, "num_inference_steps": 8, "max_sequence_length": 16, "output_type": "pt"}

    def generate():
        prompts = ["a red circle", "a blue square left of a yellow triangle"]
        return pipe(prompts, **request, generator=torch.Generator().manual_seed(0)).images

    stock = generate()
    accelerate(pipe, quantize="int8")
    assert 35 < psnr(generate(), stock) < 80


def test_at_real_width_it_takes_half_the_bytes():
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(guidance_embeds=True).bfloat16()

    def on_device():
        return sum(x.nbytes for _, x in named_module_tensors(model, recurse=True)) / 1e9  # what offloading would move

    assert on_device() == pytest.approx(23.8, abs=0.05)
    accelerate(model, offload_modulation=True)
    assert on_device() == pytest.approx(17.3, abs=0.05)
    figures = summary(accelerate(model, offload_modulation=True, quantize="int8"))["quantize"]
    assert on_device() == pytest.approx(8.75, abs=0.05)
    assert 0.5 < figures["bytes"] / figures["original_bytes"] < 0.505


def test_converting_a_layer_needs_less_than_the_layer_gives_up():
    weight = torch.randn(32768, 1024, dtype=torch.half).to(models.DEVICE)  # resident memory moves by megabytes

    def convert():
        FORMATS["int8"].encode(weight, weight)

    assert weight.numel() / 2 < peak_bytes_of(convert, models.DEVICE) < weight.nbytes


@pytest.mark.parametrize("with_lora", [False, True])
def test_an_activation_is_quantised_once_for_all_its_readers(monkeypatch, with_lora):
    pipe = make_pipeline("flux", transformer=make_model("flux", num_layers=1, num_single_layers=1))
    if with_lora:
        pipe.load_lora_weights(make_lora(pipe.transformer, 1))
    calls, quantize = [], Kernels.quantize
    monkeypatch.setattr(Kernels, "quantize", lambda *args: calls.append(None) or quantize(*args))
    run(accelerate(pipe, quantize="int8", kernels="torch", verify=False).transformer)
    assert len(calls) == 2 * 4 + 2  # for 17 layers


def plant_outliers(model, size):
    """The same function, but channels of the values are `size` times the rest, in the last block alone."""
    attn = model.transformer_blocks[-1].attn
    with torch.no_grad():
        for layer in (attn.to_v, attn.add_v_proj):
            layer.weight[5] *= size
            layer.bias[5] *= size
        for layer in (attn.to_out[0], attn.to_add_out):
            layer.weight[:, 5] /= size
    return model


@pytest.mark.parametrize("compile", [False, pytest.param("model", marks=pytest.mark.inductor)])
def test_a_sensitive_layer_gets_its_weights_back_in_whichever_block(compile):
    stock = plant_outliers(make_model("flux", num_layers=1 if compile else 3, num_single_layers=0), 3000)
    assert error(run(accelerate(copy.deepcopy(stock), quantize="int8", verify=False)), run(stock)) > NEAR
    model = accelerate(copy.deepcopy(stock), quantize="int8", compile=compile)
    assert_int8_of(run(model), run(stock))
    last = f"transformer_blocks.{len(stock.transformer_blocks) - 1}.attn"
    left = {x["module"]: x["reason"] for x in summary(model)["left_stock"]}
    assert set(left) == {f"{last}.to_out.0", f"{last}.to_add_out"}
    assert all("too sensitive" in why for why in left.values())
    assert {group["graph"] for group in summary(model)["blocks"]} == {"inductor" if compile else "none"}
    assert_stock(sd_npu.restore(model), stock)


def test_the_check_fires_no_hook_twice():
    model, calls = accelerate(make_model("flux"), quantize="int8"), []
    model.transformer_blocks[0].attn.to_q.register_forward_hook(lambda _, x, y: calls.append(None) or 3 * y.flip(-1))
    got, stock = run(model), make_model("flux")
    assert len(calls) == 1
    assert error(got, run(stock)) > NEAR
    stock.transformer_blocks[0].attn.to_q.register_forward_hook(lambda _, x, y: 3 * y.flip(-1))
    assert_int8_of(got, run(stock))


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize("family", ["flux", "wan"])
def test_each_stage_of_a_loras_life(family, lora_first):
    pipe, stock = make_pipeline(family), make_pipeline(family)
    lora = {name: 2 * x for name, x in make_lora(stock.transformer, 1).items()}
    stages = [
        (lambda x: x.load_lora_weights(dict(lora), adapter_name="a"), True),
        (lambda x: x.set_adapters("a", -1.0), True),
        (lambda x: x.fuse_lora(safe_fusing=lora_first), False),
        (lambda x: x.unfuse_lora(), False),
        (lambda x: x.disable_lora(), True),
        (lambda x: (x.enable_lora(), x.fuse_lora(), x.unload_lora_weights()), True),
    ]
    previous = run(stock.transformer)
    for index, (stage, changes) in enumerate(stages):
        if index == lora_first:
            accelerate(pipe, quantize="int8")
        stage(pipe), stage(stock)
        want = run(stock.transformer)
        assert (error(want, previous) > 3 * NEAR) == changes
        assert error(run(pipe.transformer), previous := want) < NEAR
    assert torch.equal(run(sd_npu.restore(pipe).transformer), previous)


def test_saving_writes_the_originals(tmp_path):
    model, stock = models.make_pair("flux", quantize="int8", offload_modulation=True)
    assert list(model.state_dict()) == list(stock.state_dict())
    model.save_pretrained(tmp_path)
    saved = type(stock).from_pretrained(tmp_path).to(models.DEVICE).state_dict()
    torch.testing.assert_close(saved, stock.state_dict(), rtol=0, atol=0)
    assert b"sd_npu.features.quantize" not in (pickled := pickle.dumps(model.transformer_blocks[0].ff))
    assert torch.equal(pickle.loads(pickled).net[2].weight, stock.transformer_blocks[0].ff.net[2].weight)


@pytest.mark.parametrize("edit", ["load_state_dict", "state_dict", "in place", "a slice", "assignment"])
def test_an_edit_of_the_weights_takes_effect(edit):
    model, stock = models.make_pair("flux", quantize="int8")
    before, name = run(model), "single_transformer_blocks.1.proj_out"
    for x in (model, stock):
        layer = x.get_submodule(name)
        if edit == "load_state_dict":
            x.load_state_dict(models.randomise(make_model("flux"), seed=5).state_dict())
        elif edit == "state_dict":
            x.state_dict()[f"{name}.weight"].mul_(-3)
        elif edit == "in place":
            layer.weight.data.mul_(-3)
        elif edit == "a slice":
            layer.weight.data[:40] *= -3
        else:
            layer.weight = nn.Parameter(-3 * layer.weight)
    assert error(run(stock), before) > 3 * NEAR
    assert_int8_of(run(model), run(stock))


def test_data_that_was_set_aside_can_be_put_back():
    model = accelerate(make_model("flux"), quantize="int8")
    before, weight = run(model), model.single_transformer_blocks[1].proj_out.weight
    aside = weight.data
    weight.data = -3 * aside
    assert error(run(model), before) > 3 * NEAR
    assert torch.equal(weight, -3 * aside)
    weight.data = aside
    assert torch.equal(run(model), before)


def test_layerwise_casting_quantises_nothing_again(monkeypatch):
    model = accelerate(make_model("flux"), quantize="int8", verify=False)
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    monkeypatch.setattr(FORMATS["int8"], "encode", None)
    assert 0 < error(run(model), run(make_model("flux"))) < 3 * NEAR


def test_a_copy_has_weights_of_its_own_and_a_cast_keeps_the_scales():
    model, stock = models.make_pair("flux", quantize="int8")
    want, copied = run(model), copy.deepcopy(model)
    copied.single_transformer_blocks[1].proj_out.weight.data.zero_()
    assert_differs(run(copied), want)
    assert torch.equal(run(model), want)
    assert_int8_of(run(model.half()), run(stock.half()))
    assert_stock(sd_npu.restore(model), stock)


def test_under_autocast_and_inference_mode():
    with torch.inference_mode():
        model, stock = models.make_pair("flux", quantize="int8")
        with torch.autocast(models.DEVICE.type, torch.bfloat16):
            assert_int8_of(run(model), run(stock))


def test_gradients_are_stocks():
    model, stock = models.make_pair("flux", quantize="int8")
    with pytest.warns(sd_npu.FallbackWarning, match="gradients"):
        [x(**models.make_inputs(x)).sample.square().sum().backward() for x in (model, stock)]
    models.assert_same(model.x_embedder.weight.grad, stock.x_embedder.weight.grad)
    models.assert_same(*(x.transformer_blocks[0].attn.to_q.weight.grad for x in (model, stock)))


def test_freed_originals_refuse_what_needs_them_before_anything_changes(tmp_path):
    pipe, stock = accelerate(make_pipeline("flux"), quantize="int8"), make_pipeline("flux")
    before = denoise(pipe)
    assert summary(pipe)["quantize"]["kept_bytes"] > 0
    assert summary(sd_npu.free_originals(pipe))["quantize"]["kept_bytes"] == 0
    assert torch.equal(denoise(pipe), before)
    for x in (pipe, stock):
        x.load_lora_weights(make_lora(make_model("flux"), 1))
    with_lora = denoise(pipe)
    assert_int8_of(with_lora, denoise(stock))
    attempts = [sd_npu.restore, accelerate, lambda x: x.fuse_lora(), lambda x: x.transformer.fuse_lora()]
    for attempt in (
        *attempts,
        lambda x: x.transformer.load_state_dict({name: -y for name, y in stock.transformer.state_dict().items()}),
        lambda x: x.save_pretrained(tmp_path),
        lambda x: x.transformer.save_pretrained(tmp_path),
    ):
        with pytest.raises(sd_npu.UnsupportedError, match="free_originals"):
            attempt(pipe)
    assert not list(tmp_path.iterdir())
    assert torch.equal(denoise(pipe), with_lora)
    assert_int8_of(denoise(accelerate(pipe, quantize="int8-weights")), denoise(stock))


@pytest.mark.parametrize("before", [None, "int8-weights"])
def test_a_failure_half_way_leaves_the_model_as_it_was(monkeypatch, before):
    model, follow_class, calls = accelerate(make_model("flux"), quantize=before, verify=False), hooks.follow_class, []
    want, was = run(model), summary(model)

    def failing(*arguments):
        follow_class(*arguments)
        calls.append(None)
        if len(calls) == 9:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(hooks, "follow_class", failing)
    with pytest.raises(torch.OutOfMemoryError):
        accelerate(model, quantize=None if before else "int8")
    assert summary(model) == was
    assert torch.equal(run(model), want)


OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device=models.DEVICE),
    "sequential": models.sequential_offload,
    "group": lambda pipe: apply_group_offloading(pipe.transformer, models.DEVICE, offload_type="leaf_level"),
}


@pytest.mark.parametrize("offload_first", [False, True])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_with_offloading(offload, offload_first):
    def build():
        return make_pipeline("flux", transformer=plant_outliers(make_model("flux"), 3000))

    pipe, want, options = build(), denoise(build()), {"quantize": "int8", "offload_modulation": True}
    OFFLOADS[offload](pipe if offload_first else accelerate(pipe, **options))
    if offload_first and offload == "sequential":
        with pytest.raises(sd_npu.UnsupportedError, match=r"sequential offloading .* set them before"):
            accelerate(pipe, **options)
    else:
        assert_int8_of(denoise(accelerate(pipe, **options) if offload_first else pipe), want)
    assert torch.equal(denoise(sd_npu.restore(pipe)), want)
    pipe.remove_all_hooks()  # as loading a LoRA does
    assert not any(x.is_meta for x in pipe.transformer.parameters())


@pytest.mark.graphs
def test_what_has_no_such_layers_is_refused(tmp_path):
    with pytest.raises(sd_npu.OptionError, match="'int8', 'fp8', 'mxfp8', 'int8-weights'"):
        accelerate(make_model("flux"), quantize="fp4")
    with pytest.raises(sd_npu.UnsupportedError, match="quantize needs blocks of a transformer"):
        accelerate(models.make_vae("kl"), quantize="int8")
    with pytest.raises(sd_npu.UnsupportedError, match="no quantised layers"):
        sd_npu.free_originals(accelerate(make_model("flux")))
    model = accelerate(make_model("flux"), quantize="int8")
    with pytest.raises(sd_npu.ExportError, match="has quantised"):
        sd_npu.export(model, tmp_path / "x", kwargs=models.make_inputs(model))


@pytest.mark.inductor
def test_with_the_cache_offloaded_modulation_a_lora_and_a_compiled_graph():
    def build():
        pipe = make_pipeline("flux", transformer=make_model("flux", num_layers=0))
        pipe.load_lora_weights(make_lora(pipe.transformer, 1))
        return pipe

    pipe = accelerate(build(), compile="blocks", quantize="int8", cache=STEADY, offload_modulation=True)
    assert_int8_of(*(denoise(x, num_inference_steps=12) for x in (pipe, accelerate(build(), cache=STEADY))))
    result = summary(pipe)
    assert (result["compiles"], result["modulation"]["passes"]) == (1, 1)
    assert [(x["graph"], x["checked"]) for x in result["blocks"]] == [("inductor", True)]
    assert result["cache"]["skipped"] > 0


@pytest.mark.parametrize("mode", FORMATS)
def test_a_formats_tensors_are_all_that_a_layer_needs(mode, tmp_path):
    """Widths that need padding, through a safetensors file, with no original weight."""
    layer, x, format = models.randomise(nn.Linear(40, 24)), noise(2, 5, 40), FORMATS[mode]
    save_file(format.encode(layer.weight, layer.weight), tmp_path / "layer")
    tensors = load_file(tmp_path / "layer", str(models.DEVICE))
    assert sorted(tensors) == sorted(format.tensors)
    with torch.no_grad():
        # Sixteen levels cannot hold a normal weight to much under 8%, nor e4m3 both operands to under 3.7%.
        limit = 0.05 if format.is_float8 else NEAR if format.bits == 8 else 0.1
        assert 1e-4 < error(EncodedWeight(format, tensors, layer.bias, 24).linear(Kernels(), x), layer(x)) < limit
        assert 1e-4 < error(format.decode(tensors)[:24, :40], layer.weight) < limit


@pytest.mark.parametrize("undoing", [False, True], ids=["accelerate", "restore"])
def test_an_interrupt_at_any_point_changes_nothing(undoing):
    def interrupted_at(count, action):
        """Whether the action got as far as that call of our conversions and patches."""

        def trace(frame, *_):
            if (
                Path(frame.f_code.co_filename).name in ("layers.py", "host_linear.py", "patch.py")
                and next(calls) == count
            ):
                raise KeyboardInterrupt

        calls = itertools.count()
        sys.settrace(trace)
        try:
            action(model)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    model, quantize = make_model("flux", num_layers=1, num_single_layers=0), partial(accelerate, quantize="int8")
    want, count = run(quantize(model) if undoing else model), 0
    while interrupted_at(count := count + 7, sd_npu.restore if undoing else quantize):
        assert torch.equal(run(model), want), count
    assert count > 70
