"""Whatever jumps in what the model is given, that step is computed, and no forecast spans it."""

import diffusers
import pytest
import torch

import sd_npu
from sd_npu.diagnostics.metrics import psnr
from sd_npu.features.cache.readings import sketch
from tests import models, pipelines
from tests.loras import make_lora
from tests.models import accelerate, denoise, error, make_model, make_pipeline
from tests.operators import noise

STEPS = 20


@torch.no_grad()
def calm(model):
    """A random timestep embedder leaps from step to step, as no trained one does."""
    model.time_text_embed.timestep_embedder.linear_1.weight.mul_(0.02)
    return model


def pipeline(cls=None, **parts):
    return make_pipeline("flux", cls, calm(make_model("flux", num_layers=1, num_single_layers=1)), **parts)


def computed_steps(pipe):
    steps = []
    pipe.transformer.proj_out.register_forward_hook(lambda *_: steps.append(pipe.scheduler.step_index or 0))
    return steps


def fuse_a_lora(pipe, given):
    pipe.fuse_lora()
    pipe.unload_lora_weights()


def add_and_fuse_a_lora(pipe, given):
    pipe.load_lora_weights(make_lora(pipeline().transformer, 2))
    fuse_a_lora(pipe, given)


EDITS = {
    "latents": lambda pipe, given: given["latents"].add_(0.5 * noise(1, 24, 16)),
    "a few latents": lambda pipe, given: given["latents"][:, 3, :4].add_(3),
    "prompt": lambda pipe, given: given["prompt_embeds"].data.neg_(),
    "negative prompt": lambda pipe, given: given["negative_prompt_embeds"].neg_(),
    "guidance": lambda pipe, given: given["guidance"].mul_(0.5),
    "LoRA scale": lambda pipe, given: pipe.set_adapters("style", 0.2),
    "LoRA off": lambda pipe, given: pipe.disable_lora(),
    "weights": add_and_fuse_a_lora,
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_callback_edits_in_place_under_inference_mode(edit):
    def generate(pipe, at):
        def callback(pipe, index, timestep, given):
            if index + 1 == at:
                torch.manual_seed(1)
                EDITS[edit](pipe, given)
            return {}

        if edit.startswith("LoRA"):
            pipe.load_lora_weights(make_lora(pipeline().transformer, 1), adapter_name="style")
        pipe._callback_tensor_inputs = names = ["latents", "prompt_embeds", "negative_prompt_embeds", "guidance"]
        torch.manual_seed(0)
        with torch.inference_mode():
            sides = ("", "negative_")
            request = {f"{x}prompt_embeds": noise(1, 7, models.TEXT) for x in sides} | {"true_cfg_scale": 2.0}
            request |= {f"{x}pooled_prompt_embeds": noise(1, models.TEXT) for x in sides} | {"height": 32, "width": 48}
            request |= {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": names}
            return pipe(**request, num_inference_steps=STEPS, output_type="latent").images

    steps = computed_steps(pipe := accelerate(pipeline(), cache="fast"))
    usual = error(generate(pipe, None), unedited := generate(pipeline(), None))
    at = next(x for x in range(7, STEPS) if x not in steps and x + 1 not in steps)
    steps = computed_steps(pipe := accelerate(pipeline(), cache="fast"))
    got, want = generate(pipe, at), generate(pipeline(), at)
    assert {*range(at, at + 5), STEPS - 1} <= set(steps)
    assert error(got, want) < min(10 * usual, 0.3 * error(unedited, want))


def test_an_edit_after_the_first_step_has_no_line_to_leave_and_is_seen_all_the_same():
    def steps_with(gain):
        def callback(pipe, index, timestep, given):
            return {"latents": given["latents"] * (gain if index == 0 else 1)}

        steps = computed_steps(pipe := accelerate(pipeline(), cache="fast"))
        request = {"prompt_embeds": noise(1, 7, models.TEXT), "pooled_prompt_embeds": noise(1, models.TEXT)}
        pipe(
            **request,
            height=32,
            width=48,
            num_inference_steps=STEPS,
            output_type="latent",
            callback_on_step_end=callback,
        )
        return steps[:3]

    assert (steps_with(1), steps_with(0.7)) == ([0, 3, 6], [0, 1, 2])


@pytest.mark.parametrize("window", [(0, 0.05), (0, 0.4), (0.4, 0.5), (0.5, 1)], ids=str)
def test_a_controlnet_starts_and_ends(window):
    def errors(start, end):
        request = {"control_image": pipelines.IMAGE, "control_guidance_start": start, "control_guidance_end": end}
        want = denoise(sd_npu.restore(pipe), **request, num_inference_steps=STEPS)
        return error(denoise(accelerate(pipe, cache="balanced"), **request, num_inference_steps=STEPS)[-1], want[-1])

    config = models.FLUX | {"num_layers": 1, "num_single_layers": 1}
    controlnet = calm(models.randomise(diffusers.FluxControlNetModel(**config), seed=5))
    pipe = pipeline(diffusers.FluxControlNetPipeline, controlnet=controlnet)
    assert errors(*map(float, window)) < 5 * errors(0.0, 1.0)
    assert models.summary(pipe)["cache"] == {"computed": 10, "skipped": 10}


def test_a_large_tensor_is_read_in_few_numbers_that_one_edit_or_a_swap_moves():
    x = noise(2, 300, 64)
    edited, swapped = x.clone(), x.flip(-1)
    edited[1, 200, 17] += 1
    assert len(sketch(x)) == 600
    assert torch.equal(sketch(x), sketch(x.clone()))
    assert not any(torch.allclose(sketch(x), sketch(other)) for other in (edited, swapped))


@pytest.mark.cpu_only
def test_after_a_jump_the_toy_is_computed_until_its_forecast_is_good_again():
    """With its long gaps back two steps after the jump, it had 24.7 dB. With none, it has 41.8."""

    def move(pipe, index, timestep, given):
        return {"latents": given["latents"].roll(18, 1)} if index == 10 else {}

    def generate():
        request = {"height": 64, "width": 64, "output_type": "pt", "max_sequence_length": 16}
        request |= {"num_inference_steps": STEPS, "generator": torch.Generator().manual_seed(0)}
        return pipe("a red circle", **request, callback_on_step_end=move).images

    pipe = diffusers.FluxPipeline.from_pretrained(sd_npu.tiny_flux_path())
    want = generate()
    steps = computed_steps(accelerate(pipe, cache="balanced"))
    assert psnr(generate(), want) > 35
    assert steps == [0, 2, 4, 6, 8, 10, 11, 12, 13, 14, 15, 17, 18, 19]
