"""Models and inputs to measure on: a family's real widths with random weights, and one denoising step's input."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import FluxPipeline, FluxTransformer2DModel, SD3Transformer2DModel

PIXELS_PER_TOKEN = 16
# FLUX.1-dev, SD3-medium and SD3.5-large, cut to three blocks.
_SD3 = {"num_layers": 3, "pos_embed_max_size": 192}
_REAL_WIDTHS: dict[str, tuple[Any, dict[str, Any]]] = {
    "flux": (FluxTransformer2DModel, {"num_layers": 1, "num_single_layers": 2, "guidance_embeds": True}),
    "sd3": (SD3Transformer2DModel, _SD3 | {"num_attention_heads": 24, "caption_projection_dim": 1536}),
    "sd3.5": (
        SD3Transformer2DModel,
        _SD3 | {"num_attention_heads": 38, "caption_projection_dim": 2432, "qk_norm": "rms_norm"},
    ),
}


def real_width_model(family: str, device: torch.device, dtype: torch.dtype) -> Any:
    cls, config = _REAL_WIDTHS[family]
    return random_weights(lambda: cls(**config), device, dtype)


def random_weights(build: Callable[[], torch.nn.Module], device: torch.device, dtype: torch.dtype) -> Any:
    with init_empty_weights(include_buffers=False):
        model = build()
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weights[name] = noise.mul_(weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1).add_(is_scale).to(dtype)
    model.load_state_dict(weights, assign=True, strict=False)
    return model.to(device).eval()


def step_inputs(model: Any, rows: int, columns: int) -> dict[str, Any]:
    """For rows x columns image tokens, with the batch and text length that the family's pipeline uses by default."""
    config, generator = model.config, torch.Generator().manual_seed(1)
    is_flux = isinstance(model, FluxTransformer2DModel)
    batch, text_tokens = (1, 512) if is_flux else (2, 333)
    device = next(model.parameters()).device

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, generator=generator).to(device, model.dtype)

    def constant(value: float) -> torch.Tensor:
        return torch.full((batch,), value, device=device)

    inputs = {
        "encoder_hidden_states": noise(text_tokens, config.joint_attention_dim),
        "pooled_projections": noise(config.pooled_projection_dim),
    }
    if not is_flux:
        latent = noise(config.in_channels, rows * config.patch_size, columns * config.patch_size)
        return inputs | {"hidden_states": latent, "timestep": constant(500.0)}
    # Flux multiplies these two by 1000 in the model's dtype: 500 and 4000 are exact in all of them.
    inputs |= {"timestep": constant(0.5)} | ({"guidance": constant(4.0)} if config.guidance_embeds else {})
    ids = FluxPipeline._prepare_latent_image_ids(1, rows, columns, device, torch.float32)
    latent = noise(rows * columns, config.in_channels)
    return inputs | {"hidden_states": latent, "img_ids": ids, "txt_ids": ids.new_zeros(text_tokens, 3)}
