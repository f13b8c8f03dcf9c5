"""Every kind of pipeline, tiny, with a request that suits it."""

import diffusers
import torch
import transformers
from PIL import Image

from tests import models

IMAGE = torch.rand(1, 3, 32, 48, generator=torch.Generator().manual_seed(4))
PHOTO = Image.fromarray((255 * IMAGE[0].permute(1, 2, 0)).byte().numpy())
HOLE = (IMAGE[:, :1] > 0.5).float()
EDIT = {"image": IMAGE, "strength": 0.7}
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
        {"image": IMAGE, "mask_image": HOLE},
    ),
    "Kontext": ("flux", "FluxKontextPipeline", {}, {"image": IMAGE, "max_area": 32 * 48, "_auto_resize": False}),
    "SD3": ("sd3", None, {}, {"batch": 2}),
    "SD3.5": ("sd3.5", None, {}, {"guidance_scale": 1.0}),
    "SD3.5 skip-layer guidance": ("sd3.5", None, {}, {"skip_guidance_layers": [1], "skip_layer_guidance_stop": 1.0}),
    "SD3.5 img2img": ("sd3.5", "StableDiffusion3Img2ImgPipeline", {}, EDIT),
    "Qwen-Image": ("qwen-image", None, {}, {}),
    "Qwen-Image, padded and guided": ("qwen-image", None, {}, {"batch": 3, "negative": True}),
    "Qwen-Image img2img": ("qwen-image", "QwenImageImg2ImgPipeline", {}, EDIT),
    "Qwen-Image inpaint": ("qwen-image", "QwenImageInpaintPipeline", {}, EDIT | {"mask_image": HOLE}),
    "Qwen-Image Edit": ("qwen-image", "QwenImageEditPipeline", {}, {"image": PHOTO, "negative": True}),
    "Qwen-Image Edit 2511": ("qwen-image", "QwenImageEditPlusPipeline", {"zero_cond_t": True}, {"image": [PHOTO] * 2}),
    "Wan": ("wan", None, {}, {"batch": 2}),
    "Wan 2.2 image to video": ("wan", "WanImageToVideoPipeline", {"in_channels": 12}, {"image": PHOTO}),
    "Wan 2.1 image to video": ("wan", "WanImageToVideoPipeline", models.WAN_I2V, {"image": PHOTO, "text_tokens": 512}),
    "Wan TI2V from text": ("wan", None, {}, {"height": 64, "width": 96}),
    "Wan TI2V from an image": ("wan", "WanImageToVideoPipeline", {}, {"image": PHOTO, "height": 64, "width": 96}),
}


def _image_encoder():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    encoder = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=16))
    processor = transformers.CLIPImageProcessor(size=32, crop_size=32)
    return {"image_encoder": models.randomise(encoder), "image_processor": processor}


def make_case(case, **overrides):
    family, name, config, request = CASES[case]
    components = _image_encoder() if "image_dim" in config else {}
    if "TI2V" in case:
        components = {"vae": models.make_vae("wan 2.2"), "expand_timesteps": True}
    transformer = models.make_model(family, **config | overrides)
    return models.make_pipeline(family, name and getattr(diffusers, name), transformer, **components), request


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


CONTROLNETS = {
    "Flux": ("flux", flux_controlnet),
    "SD3": ("sd3.5", sd3_controlnet),
    "SD3.5": ("sd3.5", sd35_controlnet),
    "Qwen-Image": ("qwen-image", qwen_controlnet),
}


def with_controlnet(case):
    family, build = CONTROLNETS[case]
    cls, controlnet = build()
    return models.make_pipeline(family, cls, controlnet=models.randomise(controlnet, seed=5))
