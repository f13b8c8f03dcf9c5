"""Models to measure on: a few blocks of a released model's real width, with random weights, and its VAE."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
from accelerate import init_empty_weights

from ..errors import UnsupportedError
from ..models.spatial import pixels_per_latent

PIXELS_PER_TOKEN = 16


class _Release(NamedTuple):
    cls: str
    config: dict[str, Any]  # where it differs from the class's defaults
    vae: tuple[str, dict[str, Any]]
    pixels_per_token: int = PIXELS_PER_TOKEN
    frames_per_token: int | None = None


_KL = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16}
_KL |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
_WAN_22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_WAN_22 |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
_FLUX_VAE = "AutoencoderKL", _KL | {"use_quant_conv": False, "use_post_quant_conv": False}
_FLUX2_VAE, _WAN_VAE = ("AutoencoderKLFlux2", dict[str, Any]()), ("AutoencoderKLWan", dict[str, Any]())
_THREE, _TWO = {"num_layers": 1, "num_single_layers": 2}, {"num_layers": 2}
_SD3 = {"num_layers": 3, "pos_embed_max_size": 192}
_SD35 = {"num_attention_heads": 38, "caption_projection_dim": 2432, "qk_norm": "rms_norm"}
_SMALL_WAN = {"num_layers": 3, "num_attention_heads": 12, "ffn_dim": 8960}
_TI2V = {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
_KLEIN = {"num_attention_heads": 24, "joint_attention_dim": 7680, "guidance_embeds": False}
_REFINED = _TWO | {"num_refiner_layers": 1}
# Plain "wan" and "wan-vace" are Wan 2.1's 1.3B, and "flux2-klein" is the 4B.
RELEASES = {
    "flux": _Release("FluxTransformer2DModel", _THREE | {"guidance_embeds": True}, _FLUX_VAE),
    "sd3": _Release(
        "SD3Transformer2DModel", _SD3 | {"num_attention_heads": 24, "caption_projection_dim": 1536}, _FLUX_VAE
    ),
    "sd3.5": _Release("SD3Transformer2DModel", _SD3 | _SD35, _FLUX_VAE),
    "qwen-image": _Release("QwenImageTransformer2DModel", _TWO, ("AutoencoderKLQwenImage", {})),
    "wan": _Release("WanTransformer3DModel", _SMALL_WAN, _WAN_VAE, 16, 4),
    "wan-14b": _Release("WanTransformer3DModel", _TWO, _WAN_VAE, 16, 4),
    "wan-ti2v": _Release("WanTransformer3DModel", _TWO | _TI2V, ("AutoencoderKLWan", _WAN_22), 32, 4),
    "wan-vace": _Release("WanVACETransformer3DModel", _SMALL_WAN | _TWO | {"vace_layers": [0]}, _WAN_VAE, 16, 4),
    "wan-animate": _Release(
        "WanAnimateTransformer3DModel",
        _TWO | {"added_kv_proj_dim": 5120, "inject_face_latents_blocks": 2},
        _WAN_VAE,
        16,
        4,
    ),
    "flux2": _Release("Flux2Transformer2DModel", _THREE | {"num_single_layers": 1}, _FLUX2_VAE),
    "flux2-klein": _Release("Flux2Transformer2DModel", _THREE | _KLEIN, _FLUX2_VAE),
    "chroma": _Release("ChromaTransformer2DModel", _THREE, _FLUX_VAE),
    "z-image": _Release("ZImageTransformer2DModel", {"n_layers": 2, "n_refiner_layers": 1}, _FLUX_VAE),
    "qwen-image-2.1": _Release("QwenImage21Transformer2DModel", _TWO, ("AutoencoderKLQwenImage21", {})),
    "hunyuan-video-1.5": _Release(
        "HunyuanVideo15Transformer3DModel", _REFINED, ("AutoencoderKLHunyuanVideo15", {}), 16, 4
    ),
    "ltx-2": _Release(
        "LTX2VideoTransformer3DModel", _TWO | {"rope_type": "split"}, ("AutoencoderKLLTX2Video", {}), 32, 8
    ),
    "minimax-h3": _Release("MiniMaxH3Transformer3DModel", _REFINED, ("AutoencoderKLMiniMaxH3", {}), 32, 4),
}


def pixels_per_token(model: Any) -> int:
    """A token's side in pixels, taken from the release that the model matches: only its pipeline's VAE could tell."""
    width = model.config.get("in_channels")
    alike = [
        x for x in RELEASES.values() if x.cls == type(model).__name__ and x.config.get("in_channels", width) == width
    ]
    return max((x.pixels_per_token for x in alike), default=PIXELS_PER_TOKEN)


def _released(cls: str, config: dict[str, Any]) -> Callable[[], Any]:
    if not hasattr(diffusers, cls):
        raise UnsupportedError(f"diffusers {diffusers.__version__} has no {cls}: upgrade it")
    return functools.partial(getattr(diffusers, cls), **config)


def real_width_model(family: str, device: torch.device, dtype: torch.dtype) -> Any:
    return random_weights(_released(*RELEASES[family][:2]), device, dtype)


def real_vae(family: str, device: torch.device, dtype: torch.dtype) -> Any:
    return random_weights(_released(*RELEASES[family].vae), device, dtype)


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


def decode_inputs(vae: Any, height: int, width: int, frames: int = 1) -> dict[str, Any]:
    """A latent for this many pixels and latent frames."""
    sides = height // pixels_per_latent(vae.config), width // pixels_per_latent(vae.config)
    is_3d = any(isinstance(layer, torch.nn.Conv3d) for layer in vae.modules()) or "z_dim" in vae.config
    channels = (vae.config.get("z_dim") or vae.config.latent_channels, *[frames] * is_3d)
    return {
        "z": torch.randn(1, *channels, *sides, generator=torch.Generator().manual_seed(1)).to(vae.device, vae.dtype)
    }
