"""UNets in their pipelines."""

import copy
import pickle

import diffusers
import pytest
import torch

import sd_npu
from tests import models, other_models, pipelines, saved_pipelines
from tests.loras import make_lora
from tests.marks import slow
from tests.models import STEADY, accelerate, assert_differs, assert_same, summary
from tests.other_models import output

REQUEST = {"prompt": "a red circle", "height": 32, "width": 48, "num_inference_steps": 3, "output_type": "pt"}


def generate(pipe, **options):
    return pipe(**REQUEST | options, generator=torch.Generator().manual_seed(0)).images


def test_stable_diffusion_with_a_controlnet_then_a_lora_then_the_cache():
    base = saved_pipelines.stable_diffusion()
    controlnet = diffusers.ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=(8, 8, 8))
    scheduler = diffusers.DPMSolverMultistepScheduler.from_config(base.scheduler.config)
    stock = diffusers.StableDiffusionControlNetPipeline.from_pipe(
        base, controlnet=models.randomise(controlnet, 5), scheduler=scheduler
    )
    pipe = accelerate(copy.deepcopy(stock), cache=STEADY)
    steered = generate(stock, image=pipelines.IMAGE)
    assert_differs(generate(stock, image=pipelines.IMAGE, controlnet_conditioning_scale=0.0), steered)
    assert models.error(generate(pipe, image=pipelines.IMAGE), steered) < 1e-4
    result = summary(pipe)
    assert all("norms with SiLU" in result["components"][name] for name in ("unet", "controlnet", "vae.decoder"))
    assert result["left_stock"] == []

    lora = {name.replace("transformer.", "unet.", 1): x for name, x in make_lora(stock.unet, 1).items()}
    for each in (pipe, stock):
        each.load_lora_weights(dict(lora))
    halved = {"image": pipelines.IMAGE, "cross_attention_kwargs": {"scale": 0.5}}
    assert_differs(generate(stock, **halved), steered)
    assert models.error(generate(pipe, **halved), generate(stock, **halved)) < 1e-4
    generate(pipe, **halved, num_inference_steps=12)
    assert summary(pipe)["cache"] == {"computed": 6, "skipped": 6}


@pytest.mark.inductor
@pytest.mark.parametrize("compile", ["blocks", *slow("model")])
def test_after_warm_up_nothing_compiles(compile):
    stock = saved_pipelines.stable_diffusion()
    pipe = accelerate(copy.deepcopy(stock), compile=compile)
    sd_npu.warm_up(pipe, [(48, 32)])
    compiles = summary(pipe)["compiles"]
    assert models.error(generate(pipe), generate(stock)) < 1e-4
    assert summary(pipe)["compiles"] == compiles
    assert {(group["graph"], group["checked"]) for group in summary(pipe)["blocks"]} == {("inductor", True)}


def test_warm_up_needs_no_prompt_or_size_from_an_unconditional_pipeline():
    pipe = accelerate(saved_pipelines.unconditional())
    sd_npu.warm_up(pipe, [(8, 8)])
    assert "checked" in summary(pipe)["components"]["unet"]


def test_hooks_copies_and_formats():
    stock, inputs = other_models.make("DDPM")
    model, seen = accelerate(models.to_channels_last(copy.deepcopy(stock))), []
    for unet in (model, stock):
        unet.mid_block.resnets[0].norm1.register_forward_hook(lambda _, __, y: seen.append(y.clone()) or 2 * y)
    assert_same(output(model, inputs), output(stock, inputs))
    assert_same(*seen)
    assert models.run(model, inputs).is_contiguous()
    assert_same(output(copy.deepcopy(model), inputs), output(stock, inputs))
    model.mid_block.resnets[0].norm1._forward_hooks.clear()
    assert not summary(pickle.loads(pickle.dumps(model)))["accelerated"]
