"""Models and inputs to measure on: a family's real widths with random weights, and one denoising step's input."""

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from torch import Tensor

from .spatial import pixels_per_latent

_FLUX, _SD3, _QWEN, _WAN = (
    diffusers.FluxTransformer2DModel,
    diffusers.SD3Transformer2DModel,
    diffusers.QwenImageTransformer2DModel,
    diffusers.WanTransformer3DModel,
)
PIXELS_PER_TOKEN = 16
_SD3_SIZES = {"num_layers": 3, "pos_embed_max_size": 192}
# The released models, cut to a few blocks. Plain "wan" is Wan 2.1's 1.3B.
_REAL_WIDTHS: dict[str, tuple[Any, dict[str, Any]]] = {
    "flux": (_FLUX, {"num_layers": 1, "num_single_layers": 2, "guidance_embeds": True}),
    "sd3": (_SD3, _SD3_SIZES | {"num_attention_heads": 24, "caption_projection_dim": 1536}),
    "sd3.5": (_SD3, _SD3_SIZES | {"num_attention_heads": 38, "caption_projection_dim": 2432, "qk_norm": "rms_norm"}),
    "qwen-image": (_QWEN, {"num_layers": 2}),
    "wan": (_WAN, {"num_layers": 3, "num_attention_heads": 12, "ffn_dim": 8960}),
    "wan-14b": (_WAN, {"num_layers": 2}),
    "wan-ti2v": (
        _WAN,
        {"num_layers": 2, "num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
    ),
}
_KL = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16}
_KL |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
_WAN_22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_WAN_22 |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}


def pixels_per_token(family: str) -> int:
    return PIXELS_PER_TOKEN * (2 if family == "wan-ti2v" else 1)


def real_width_model(family: str, device: torch.device, dtype: torch.dtype) -> Any:
    cls, config = _REAL_WIDTHS[family]
    return random_weights(lambda: cls(**config), device, dtype)


def real_vae(family: str, device: torch.device, dtype: torch.dtype) -> Any:
    if family.startswith("wan"):
        build = functools.partial(diffusers.AutoencoderKLWan, **_WAN_22 if family == "wan-ti2v" else {})
    elif family == "qwen-image":
        build = diffusers.AutoencoderKLQwenImage
    else:
        build = functools.partial(diffusers.AutoencoderKL, **_KL, use_quant_conv=False, use_post_quant_conv=False)
    return random_weights(build, device, dtype)


def random_weights(build: Callable[[], torch.nn.Module], device: torch.device, dtype: torch.dtype) -> Any:
    with init_empty_weights(include_buffers=False):
        model = build()
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_scale = (weight.ndim == 1 and name.endswith("weight")) or name.endswith("gamma")
        is_matrix = weight.ndim > 1 and not is_scale
        weights[name] = noise.mul_(weight[0].numel() ** -0.5 if is_matrix else 0.1).add_(is_scale).to(dtype)
    model.load_state_dict(weights, assign=True, strict=False)
    return model.to(device).eval()


def step_inputs(model: Any, rows: int, columns: int, frames: int = 1) -> dict[str, Any]:
    """For frames x rows x columns tokens, with the batch and text length that the family's pipeline has by default."""
    config, generator = model.config, torch.Generator().manual_seed(1)
    batch, device = 2 if isinstance(model, _SD3) else 1, next(model.parameters()).device

    def noise(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator).to(device, model.proj_out.weight.dtype)

    def constant(value: float) -> Tensor:
        return torch.full((batch,), value, device=device)

    if isinstance(model, _WAN):
        inputs = {"hidden_states": noise(config.in_channels, frames, 2 * rows, 2 * columns)}
        inputs |= {"encoder_hidden_states": noise(512, config.text_dim), "timestep": constant(500.0)}
        if config.in_channels == 48:  # TI2V: the first frame is given, so its timestep is 0
            is_noise = torch.arange(frames * rows * columns, device=device) >= rows * columns
            inputs["timestep"] = inputs["timestep"][:, None] * is_noise
        return inputs | ({"encoder_hidden_states_image": noise(257, config.image_dim)} if config.image_dim else {})
    if isinstance(model, _QWEN):  # its prompts are not padded: this is one of middling length
        shapes = [(1, rows, columns)] * (2 if config.zero_cond_t else 1)
        inputs = {"hidden_states": noise(len(shapes) * rows * columns, config.in_channels), "timestep": constant(0.5)}
        return inputs | {"encoder_hidden_states": noise(128, config.joint_attention_dim), "img_shapes": [shapes]}
    inputs = {
        "encoder_hidden_states": noise(333 if isinstance(model, _SD3) else 512, config.joint_attention_dim),
        "pooled_projections": noise(config.pooled_projection_dim),
    }
    if isinstance(model, _SD3):
        latent = noise(config.in_channels, rows * config.patch_size, columns * config.patch_size)
        return inputs | {"hidden_states": latent, "timestep": constant(500.0)}
    # Flux multiplies these two by 1000 in the model's dtype: 500 and 4000 are exact in all of them.
    inputs |= {"timestep": constant(0.5)} | ({"guidance": constant(4.0)} if config.guidance_embeds else {})
    ids = diffusers.FluxPipeline._prepare_latent_image_ids(1, rows, columns, device, torch.float32)
    latent = noise(rows * columns, config.in_channels)
    return inputs | {"hidden_states": latent, "img_ids": ids, "txt_ids": ids.new_zeros(512, 3)}


def decode_inputs(vae: Any, height: int, width: int, frames: int = 1) -> dict[str, Any]:
    """A latent for this many pixels and latent frames."""
    sides = height // pixels_per_latent(vae.config), width // pixels_per_latent(vae.config)
    channels = (vae.config.z_dim, frames) if "z_dim" in vae.config else (vae.config.latent_channels,)
    return {
        "z": torch.randn(1, *channels, *sides, generator=torch.Generator().manual_seed(1)).to(vae.device, vae.dtype)
    }
