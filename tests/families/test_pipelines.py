"""Every kind of pipeline, compared with stock at each denoising step."""

import diffusers
import pytest

from tests import models
from tests.models import accelerate, assert_differs, assert_same_at_every_step, denoise, make_model, make_pipeline
from tests.pipelines import CASES, PICTURE, make_case


def assert_equal_to_stock(pipe, **request):
    want = denoise(pipe, **request)
    assert_same_at_every_step(denoise(accelerate(pipe), **request), want)
    assert all(group["checked"] for group in models.summary(pipe)["blocks"])
    assert not models.summary(pipe)["left_stock"]


@pytest.mark.parametrize("case", CASES)
def test_pipeline(case):
    pipe, request = make_case(case)
    assert_equal_to_stock(pipe, **request)


def test_wans_two_transformers_each_use_their_own_weights():
    pipe = make_pipeline("wan", transformer_2=models.randomise(make_model("wan"), seed=5), boundary_ratio=0.7)
    assert_differs(denoise(pipe), denoise(make_pipeline("wan")))
    assert_equal_to_stock(pipe)
    assert sum(group["count"] for group in models.summary(pipe)["blocks"]) == 4


def flux_controlnet():
    return diffusers.FluxControlNetPipeline, diffusers.FluxControlNetModel(**models.FLUX)


def sd3_controlnet():
    return diffusers.StableDiffusion3ControlNetPipeline, diffusers.SD3ControlNetModel(**models.SD35)


def sd35_controlnet():
    """Image-only blocks, as in Stability's own ControlNets."""
    config = models.SD3 | {
        "joint_attention_dim": None,
        "use_pos_embed": False,
        "force_zeros_for_pooled_projection": False,
    }
    return diffusers.StableDiffusion3ControlNetPipeline, diffusers.SD3ControlNetModel(**config)


def qwen_controlnet():
    return diffusers.QwenImageControlNetPipeline, diffusers.QwenImageControlNetModel(**models.QWEN)


@pytest.mark.parametrize(
    ("family", "build", "blocks"),
    [
        ("flux", flux_controlnet, 8),
        ("sd3.5", sd3_controlnet, 6),
        ("sd3.5", sd35_controlnet, 6),
        ("qwen-image", qwen_controlnet, 4),
    ],
)
def test_a_controlnet_is_accelerated_too_and_still_steers(family, build, blocks):
    cls, controlnet = build()
    pipe = make_pipeline(family, cls, controlnet=models.randomise(controlnet, seed=5))
    want = denoise(pipe, control_image=PICTURE)
    assert_differs(want, denoise(pipe, control_image=PICTURE, controlnet_conditioning_scale=0.0))
    assert_same_at_every_step(denoise(accelerate(pipe), control_image=PICTURE), want)
    assert sum(group["count"] for group in models.summary(pipe)["blocks"] if group["checked"]) == blocks
