"""`memory=` on real models: paged as on a CPU, and through slots as on a card."""

import copy
import functools
import io
import mmap
import pickle
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig

import sd_npu
from sd_npu.features.memory.offload_group import offload_group_of
from sd_npu.switching import temporarily_stock
from tests import models, other_models, saved_pipelines, streams
from tests.budgets import least_for, weight_bytes
from tests.loras import make_lora
from tests.marks import slow
from tests.models import accelerate, assert_differs, assert_same, denoise, make_model, make_pipeline, run, summary
from tests.other_models import TODAY, output, today, todays_inputs

DEEP = {"num_layers": 4, "num_single_layers": 6}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("sd_npu.features.memory.packing.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture(params=["own", "slots"])
def transfer(request, monkeypatch):
    """The device's own way, and on a CPU a card's too."""
    if request.param == "slots":
        if models.DEVICE.type != "cpu":
            pytest.skip("a card has its own streams")
        streams.as_on_a_card(monkeypatch)


def tight(target, call, **options):
    """Accelerates it within the least budget, in which most blocks are streamed."""
    least_for(target, call, **options)
    assert summary(target)["memory"]["streamed_blocks"] > summary(target)["memory"]["blocks"] / 2
    return target


def present_bytes(tensors):
    """What the system has of them in this process's memory."""
    pages = [(x.data_ptr() // mmap.PAGESIZE, x.nbytes // mmap.PAGESIZE) for x in tensors]
    entries = (np.fromfile("/proc/self/pagemap", np.uint64, count, offset=8 * first) for first, count in pages)
    return mmap.PAGESIZE * sum(int((x >> np.uint64(63)).sum()) for x in entries)


@pytest.mark.parametrize("family", ["flux", "wan", *slow("sd3.5", "qwen-image")])
def test_every_budget_gives_the_same_bits_and_the_report_adds_up(transfer, family):
    model = make_model(family, num_layers=6)
    want, total = run(accelerate(model)), weight_bytes(model)
    least, streamed = least_for(model, lambda: run(model)), []
    for budget in (least, least + total // 3, least + total, least):
        accelerate(model, memory=budget)
        with torch.inference_mode():
            assert torch.equal(run(model), want)
        assert torch.equal(run(model), want)
        figures = summary(model)["memory"]
        assert total <= figures["resident_bytes"] + figures["streamed_bytes"] < 1.1 * total
        assert figures["peak_bytes"] <= figures["budget_bytes"] == budget
        streamed.append(figures["streamed_blocks"])
    assert streamed[0] > streamed[1] > streamed[2] == 0
    assert (summary(model)["left_stock"], summary(model)["fallbacks"]) == ([], [])
    assert "are streamed in each step" in str(sd_npu.report(model))
    assert torch.equal(run(sd_npu.restore(model)), run(make_model(family, num_layers=6)))
    assert (summary(model)["memory"], any(map(offload_group_of, model.modules()))) == (None, False)


@pytest.mark.inductor
@pytest.mark.parametrize("level", ["blocks", *slow("model")])
def test_streamed_blocks_share_the_resident_ones_graph(transfer, level):
    model = make_model("flux", num_layers=0, num_single_layers=6)
    want, budget = run(model), least_for(model, lambda: run(model)) + weight_bytes(model) // 3
    accelerate(model, memory=budget, compile=level)
    for _ in range(2):
        assert_same(run(model), want)
    result = summary(model)
    assert 0 < result["memory"]["streamed_blocks"] < 6
    assert (result["compiles"], [(x["graph"], x["checked"]) for x in result["blocks"]]) == (1, [("inductor", True)])


@pytest.mark.parametrize(
    "name", ["wan-vace", "z-image", *slow(*(x for x in TODAY if x not in ("wan-vace", "z-image")))]
)
def test_todays_models(monkeypatch, name):
    streams.as_on_a_card(monkeypatch)
    model = today(name, **{"n_layers" if name == "z-image" else "num_layers": 6 if "animate" in name else 5})
    want = output(model, inputs := todays_inputs(name, model))
    least_for(model, lambda: output(model, inputs))
    assert_same(output(model, inputs), want)
    assert summary(model)["memory"]["streamed_blocks"] > 2


def test_a_unet(transfer):
    model, inputs = other_models.make("SD 1.5")
    want = output(model, inputs)
    least_for(model, lambda: output(model, inputs))
    assert_same(output(model, inputs), want)
    assert summary(model)["memory"]["streamed_blocks"] > 0


@pytest.mark.cpu_only
@pytest.mark.parametrize("home", ["its files", "memory"])
def test_on_a_cpu_what_is_streamed_leaves_the_process(tmp_path, home):
    model = make_model("flux", num_attention_heads=8, **DEEP)
    if home == "its files":
        model.save_pretrained(tmp_path / "model")
        model = type(model).from_pretrained(tmp_path / "model")
    addresses, want = [x.data_ptr() for x in model.parameters()], run(accelerate(model))
    assert present_bytes(model.parameters()) > 0.95 * weight_bytes(model)
    accelerate(model, memory=least_for(model, lambda: run(model)) + weight_bytes(model) // 4)
    assert torch.equal(run(model), want)
    figures = summary(model)["memory"]
    assert present_bytes(model.parameters()) < figures["resident_bytes"] + 0.1 * figures["streamed_bytes"]
    assert figures["resident_bytes"] < 0.4 * weight_bytes(model)
    assert ([x.data_ptr() for x in model.parameters()] == addresses) == (home == "its files")
    assert list((tmp_path / "cache").glob("*")) == []

    saved = [file.read_bytes() for file in tmp_path.glob("model/*.safetensors")]
    stock = copy.deepcopy(model)
    for each in (model, sd_npu.restore(stock)):  # one value, through `.data`, which nothing counts
        each.single_transformer_blocks[4].proj_out.weight.data[100, 100] += 50
    for _ in range(2):
        assert_same(run(model), run(stock))
    assert_differs(run(model), want)
    assert [file.read_bytes() for file in tmp_path.glob("model/*.safetensors")] == saved


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_loras_life(transfer, quantize):
    pipe, resident = (make_pipeline("flux", transformer=make_model("flux", **DEEP)) for _ in range(2))
    budget = least_for(pipe, lambda: denoise(pipe), quantize=quantize) + weight_bytes(pipe.transformer) // 4
    accelerate(pipe, memory=budget, quantize=quantize)
    before, lora = denoise(accelerate(resident, quantize=quantize)), make_lora(pipe.transformer, 1)
    assert torch.equal(denoise(pipe), before)
    for change in (
        lambda x: x.load_lora_weights(dict(lora), adapter_name="style"),
        lambda x: x.set_adapters("style", 0.5),
        lambda x: (x.fuse_lora(lora_scale=2), x.unload_lora_weights()),
    ):
        change(pipe), change(resident)
        assert_differs(want := denoise(resident), before)
        assert_same(denoise(pipe), before := want)
    assert summary(pipe)["memory"]["streamed_blocks"] > 2


def test_with_the_other_options(transfer):
    pipe, options = make_pipeline("flux", transformer=make_model("flux", **DEEP)), {"cache": models.STEADY}
    options |= {"quantize": "int8-weights", "offload_modulation": True}
    want = denoise(accelerate(pipe, **options), num_inference_steps=10)
    tight(pipe, lambda: denoise(pipe, num_inference_steps=10), **options)
    assert torch.equal(denoise(pipe, num_inference_steps=10), want)
    tight(pipe, lambda: denoise(pipe))
    with temporarily_stock(pipe):
        stock = denoise(pipe)
    assert torch.equal(stock, denoise(sd_npu.restore(pipe)))


def test_saving_copying_and_casting_are_stocks(transfer, tmp_path):
    model, stock = make_model("flux", **DEEP), make_model("flux", **DEEP)
    tight(model, lambda: run(model))
    model.save_pretrained(tmp_path / "model")
    torch.save(model.state_dict(), io.BytesIO())
    for other in (type(model).from_pretrained(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert torch.equal(run(other.to(models.DEVICE)), run(stock))
    assert_same(run(copy.deepcopy(model).to(models.DEVICE)), run(stock))
    model.load_state_dict(models.randomise(stock, seed=3).state_dict())
    assert_same(run(model), run(stock))
    assert models.error(run(model.half()), run(stock)) < 0.01
    assert {x.dtype for x in model.parameters()} == {torch.half}


def test_an_interrupt_leaves_every_weight_in_its_place(transfer):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = make_model("flux", **DEEP)
    want = run(tight(model, lambda: run(model)))
    hook = model.single_transformer_blocks[1].proj_out.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(model)
    hook.remove()
    assert all(
        map(torch.equal, (x.to(models.DEVICE) for x in model.parameters()), make_model("flux", **DEEP).parameters())
    )
    assert torch.equal(run(model), want)


def test_a_backward_pass_is_refused_and_never_wrong(transfer):
    model = make_model("flux", **DEEP)
    tight(model, lambda: run(model)).add_adapter(LoraConfig(r=2, target_modules=["to_q"]))
    accelerate(model, memory=summary(model)["memory"]["budget_bytes"] + 50_000)
    with pytest.warns(sd_npu.FallbackWarning, match="gradients"):
        loss = model(**models.make_inputs(model)).sample.sum()
    with pytest.raises(sd_npu.UnsupportedError, match="no backward pass"):
        loss.backward()


def test_idle_experts_and_the_text_encoder_leave_before_any_block(transfer):
    experts = [models.randomise(make_model("wan", num_layers=6), seed) for seed in (1, 2)]
    pipe = saved_pipelines.wan(transformer=experts[0], transformer_2=experts[1], boundary_ratio=0.7)
    request = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 4, "max_sequence_length": 8}

    def latents():
        return pipe("a red circle", **request, generator=torch.Generator().manual_seed(0), output_type="latent")[0]

    accelerate(pipe)
    want, one = latents(), weight_bytes(experts[0].blocks)
    accelerate(pipe, memory=least_for(pipe, latents) + 3 * one // 4)
    for _ in range(2):
        assert torch.equal(latents(), want)
    figures = summary(pipe)["memory"]
    assert figures["streamed_blocks"] == 0
    assert figures["idle_bytes"] > one


@pytest.mark.parametrize("kind", ["kl", "wan"])
def test_the_vae_tiles_only_if_it_must_and_the_report_says_so(kind):
    vae = models.make_vae(kind)
    latent = torch.randn(1, vae.config.get("z_dim") or vae.config.latent_channels, *[1] * (kind == "wan"), 24, 24)
    if kind == "kl":
        vae.tile_sample_min_size, vae.tile_latent_min_size = 128, 32

    @torch.no_grad()
    def decoded(**options):
        return accelerate(vae, **options).decode(latent.to(models.DEVICE)).sample

    want, settings = decoded(), {name: x for name, x in vars(vae).items() if "tile" in name or "tiling" in name}
    assert torch.equal(decoded(memory="1GB"), want)
    assert summary(vae)["notes"] == []
    with pytest.warns(sd_npu.FallbackWarning, match="may exceed the budget") as caught:
        decoded(memory=weight_bytes(vae) * 2)
    over = sd_npu.options.memory.to_bytes(re.search(r"by (\S+),", str(caught[0].message))[1])
    tiled = decoded(memory=weight_bytes(vae) * 2 + over)
    assert (tiled.shape, summary(vae)["fallbacks"]) == (want.shape, [])
    assert not torch.equal(tiled, want)
    assert f"in tiles of {32 if kind == 'kl' else 64} pixels, to fit the budget" in summary(vae)["notes"][0]
    with torch.no_grad():
        assert torch.equal(vae.decode(z=latent.to(models.DEVICE)).sample, tiled)
    assert {name: vars(vae)[name] for name in settings} == settings
    assert "decode" not in vars(sd_npu.restore(vae))


def test_a_vae_whose_decode_was_replaced_is_named():
    vae = models.make_vae("kl")
    vae.decode = functools.partial(vae.decode, return_dict=False)
    with pytest.warns(sd_npu.FallbackWarning, match="decode is not held to the budget"):
        accelerate(vae, memory="1GB")


def test_a_budget_that_cannot_work_is_refused_with_the_least_that_would():
    model = make_model("flux", **DEEP)
    with pytest.raises(sd_npu.OptionError, match=r"need at least \d") as refusal:
        accelerate(model, memory="10kB", quantize="int8")
    assert not summary(model)["accelerated"]
    accelerate(model, memory=re.search(r"least (\S+),", str(refusal.value))[1], quantize="int8")
    with pytest.raises(sd_npu.UnsupportedError, match="this request needs about") as refusal:
        run(model, large := models.make_inputs(model, rows=16, columns=16))
    run(accelerate(model, memory=re.search("memory='(.*)'", str(refusal.value))[1], quantize="int8"), large)


def test_auto_is_what_is_free():
    model = accelerate(make_model("flux"), memory="auto")
    assert "planned: no step has run" in str(sd_npu.report(model))
    run(model)
    assert "planned" not in str(sd_npu.report(model))
    figures = summary(model)["memory"]
    assert (figures["streamed_bytes"], figures["budget_bytes"] > 1e8) == (0, True)


def test_other_offloading_is_refused_in_either_order():
    pipe = make_pipeline("flux")
    models.sequential_offload(pipe)
    with pytest.raises(sd_npu.UnsupportedError, match="cannot be combined"):
        accelerate(pipe, memory="1GB")
    model = accelerate(make_model("flux"), memory="1GB")
    model.enable_layerwise_casting(torch.float16, torch.float32)
    with pytest.raises(sd_npu.UnsupportedError, match="cannot be combined"):
        run(model)


@pytest.mark.cpu_only
def test_a_folder_that_cannot_be_written_to_is_named(tmp_path):
    Path(tmp_path, "cache").touch()
    model = make_model("flux", **DEEP)
    with pytest.raises(sd_npu.Error, match=r"cannot write weights to .*SD_NPU_CACHE"):
        least_for(model, lambda: run(model))
    assert_same(run(sd_npu.restore(model)), run(make_model("flux", **DEEP)))


@pytest.mark.cpu_only
def test_a_host_that_is_short_of_memory_pins_none(monkeypatch, tmp_path):
    streams.as_on_a_card(monkeypatch)
    monkeypatch.setattr("sd_npu.features.memory.transfer._can_pin", lambda nbytes: False)
    make_model("flux", **DEEP).save_pretrained(tmp_path / "model")
    model = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "model")
    addresses, want = [x.data_ptr() for x in model.parameters()], run(model)
    assert_same(run(tight(model, lambda: run(model))), want)
    assert [x.data_ptr() for x in model.parameters()] == addresses
