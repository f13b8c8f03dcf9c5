"""Every kind of pipeline, compared with stock at each denoising step."""

import diffusers
import pytest
import torch

from tests import models
from tests.models import accelerate, assert_differs, assert_same_at_every_step, denoise, make_model, make_pipeline

PICTURE = torch.rand(1, 3, 32, 48, generator=torch.Generator().manual_seed(4))
HOLE = (PICTURE[:, :1] > 0.5).float()
EDIT = {"image": PICTURE, "strength": 0.7}
CASES = {
    "dev": ("flux", None, {}, {}),
    "schnell": ("flux", None, {"guidance_embeds": False}, {}),
    "batch": ("flux", None, {}, {"batch": 2}),
    "true CFG": ("flux", None, {}, {"negative": True, "true_cfg_scale": 3.0}),
    "img2img": ("flux", "FluxImg2ImgPipeline", {}, EDIT),
    "inpaint": ("flux", "FluxInpaintPipeline", {}, EDIT | {"mask_image": HOLE}),
    "Fill": (
        "flux",
        "FluxFillPipeline",
        {"in_channels": 96, "out_channels": 16},
        {"image": PICTURE, "mask_image": HOLE},
    ),
    "Kontext": ("flux", "FluxKontextPipeline", {}, {"image": PICTURE, "max_area": 32 * 48, "_auto_resize": False}),
    "SD3": ("sd3", None, {}, {"batch": 2}),
    "SD3.5": ("sd3.5", None, {}, {"guidance_scale": 1.0}),
    "SD3.5 skip-layer guidance": ("sd3.5", None, {}, {"skip_guidance_layers": [1], "skip_layer_guidance_stop": 1.0}),
    "SD3.5 img2img": ("sd3.5", "StableDiffusion3Img2ImgPipeline", {}, EDIT),
}


@pytest.mark.parametrize("case", CASES)
def test_pipeline(case):
    family, name, config, request = CASES[case]
    pipe = make_pipeline(family, name and getattr(diffusers, name), make_model(family, **config))
    want = denoise(pipe, **request)
    assert_same_at_every_step(denoise(accelerate(pipe), **request), want)
    assert all(group["checked"] for group in models.summary(pipe)["blocks"])
    assert not models.summary(pipe)["left_stock"]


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


@pytest.mark.parametrize(
    ("family", "build", "blocks"),
    [("flux", flux_controlnet, 8), ("sd3.5", sd3_controlnet, 6), ("sd3.5", sd35_controlnet, 6)],
)
def test_a_controlnet_is_accelerated_too_and_still_steers(family, build, blocks):
    cls, controlnet = build()
    pipe = make_pipeline(family, cls, controlnet=models.randomise(controlnet, seed=5))
    want = denoise(pipe, control_image=PICTURE)
    assert_differs(want, denoise(pipe, control_image=PICTURE, controlnet_conditioning_scale=0.0))
    assert_same_at_every_step(denoise(accelerate(pipe), control_image=PICTURE), want)
    assert sum(group["count"] for group in models.summary(pipe)["blocks"] if group["checked"]) == blocks
