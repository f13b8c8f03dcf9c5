"""One denoising step's input for each model that can be measured, with the batch and text of its pipeline's default."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]


@dataclass
class _Step:
    """Makes the tensors for frames x rows x columns tokens."""

    config: Any
    frames: int
    rows: int
    columns: int
    batch: int
    text: int | None  # the prompt's tokens, if not the default
    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(1))

    @property
    def tokens(self) -> int:
        return self.frames * self.rows * self.columns

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(self.batch, *shape, generator=self.generator).to(self.device, self.dtype)

    def constant(self, value: float) -> Tensor:
        return torch.full((self.batch,), value, device=self.device)

    def padding(self, length: int, used: int) -> Tensor:
        return (torch.arange(length, device=self.device) < used).repeat(self.batch, 1)

    def positions(self) -> Tensor:
        """Each token's frame, row and column."""
        return torch.cartesian_prod(*map(torch.arange, (self.frames, self.rows, self.columns))).float().to(self.device)


def _like_flux(s: _Step) -> Inputs:
    # The timestep and the guidance are multiplied by 1000 in the model's dtype: 500 and 4000 are exact in all.
    config, text = s.config, s.text or 512
    ids = torch.nn.functional.pad(s.positions(), (0, len(config.axes_dims_rope) - 3))
    inputs = {"encoder_hidden_states": s.noise(text, config.joint_attention_dim), "timestep": s.constant(0.5)}
    inputs |= {"pooled_projections": s.noise(x)} if (x := config.get("pooled_projection_dim")) else {}
    inputs |= {"guidance": s.constant(4.0)} if config.get("guidance_embeds") else {}
    latent = s.noise(s.tokens, config.in_channels)
    return inputs | {"hidden_states": latent, "img_ids": ids, "txt_ids": ids.new_zeros(text, ids.shape[1])}


def _chroma(s: _Step) -> Inputs:
    text = s.text or 512
    mask = torch.cat([s.padding(text, text // 4), s.padding(s.tokens, s.tokens)], 1)
    return _like_flux(s) | {"attention_mask": mask.to(s.dtype)}


def _sd3(s: _Step) -> Inputs:
    config = s.config
    return {
        "encoder_hidden_states": s.noise(s.text or 333, config.joint_attention_dim),
        "pooled_projections": s.noise(config.pooled_projection_dim),
        "hidden_states": s.noise(config.in_channels, s.rows * config.patch_size, s.columns * config.patch_size),
        "timestep": s.constant(500.0),
    }


def _qwen_image(s: _Step) -> Inputs:
    """Qwen-Image's inputs. Its prompts are not padded, so this one is of middling length."""
    shapes = [(1, s.rows, s.columns)] * (2 if s.config.zero_cond_t else 1)
    inputs = {"hidden_states": s.noise(len(shapes) * s.tokens, s.config.in_channels), "timestep": s.constant(0.5)}
    prompt = s.noise(s.text or 128, s.config.joint_attention_dim)
    return inputs | {"encoder_hidden_states": prompt, "img_shapes": [shapes]}


def _qwen_image_21(s: _Step) -> Inputs:
    """Qwen-Image 2.1's inputs for any step but the first, which has cached the prompt's keys and values."""
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    config, text = s.config, s.text or 128
    cache = QwenImage21KVCache(config.num_layers)
    for layer in cache.layer_caches:
        layer.store(*(s.noise(text, config.num_attention_heads, config.attention_head_dim) for _ in "kv"))
    return {
        "hidden_states": s.noise(s.tokens, config.in_channels),
        "encoder_hidden_states": s.noise(text, config.context_in_dim),
        "timestep": s.constant(0.5),
        "img_shapes": [[(1, s.rows, s.columns)]] * s.batch,
        "img_mask": ~s.padding(text + s.tokens // 4, text),
        "kv_cache": cache,
        "kv_cache_mode": "cached",
    }


def _z_image(s: _Step) -> Inputs:
    """Z-Image's inputs. Samples after the first have a shorter prompt, as the negative one is."""
    prompts = s.noise(s.text or 128, s.config.cap_feat_dim)
    return {
        "x": list(s.noise(s.config.in_channels, 1, 2 * s.rows, 2 * s.columns)),
        "t": s.constant(0.5),
        "cap_feats": [x[:8] if index else x for index, x in enumerate(prompts)],
    }


def _wan(s: _Step) -> Inputs:
    config, sides = s.config, (2 * s.rows, 2 * s.columns)
    inputs = {"hidden_states": s.noise(config.in_channels, s.frames, *sides)}
    inputs |= {"encoder_hidden_states": s.noise(s.text or 512, config.text_dim), "timestep": s.constant(500.0)}
    if config.in_channels == 48:  # TI2V: the first frame is given, so its timestep is 0
        inputs["timestep"] = inputs["timestep"][:, None] * ~s.padding(s.tokens, s.rows * s.columns)
    if config.image_dim:
        inputs["encoder_hidden_states_image"] = s.noise(257, config.image_dim)
    if "vace_in_channels" in config:
        inputs["control_hidden_states"] = s.noise(config.vace_in_channels, s.frames, *sides)
    if size := config.get("motion_encoder_size"):  # Animate: the first frame is the reference image
        inputs["pose_hidden_states"] = s.noise(config.latent_channels, s.frames - 1, *sides)
        inputs["face_pixel_values"] = s.noise(3, max(1, 4 * s.frames - 7), size, size)
    return inputs


def _hunyuan_video_15(s: _Step) -> Inputs:
    config, text = s.config, s.text or 1000
    glyphs, image = (256, 729) if s.text is None else (s.text, s.text)
    return {
        "hidden_states": s.noise(config.in_channels, s.frames, s.rows, s.columns),
        "timestep": s.constant(500.0).to(s.dtype),
        "encoder_hidden_states": s.noise(text, config.text_embed_dim),
        "encoder_attention_mask": s.padding(text, math.ceil(text / 8)).to(s.dtype),
        "encoder_hidden_states_2": s.noise(glyphs, config.text_embed_2_dim),
        "encoder_attention_mask_2": s.padding(glyphs, 0).to(s.dtype),
        "image_embeds": s.noise(image, config.image_embed_dim) * 0,
    }


def _ltx_2(s: _Step) -> Inputs:
    config, text, sound = s.config, s.text or 1024, 8 * s.frames  # 25 latents a second
    inputs = {
        "hidden_states": s.noise(s.tokens, config.in_channels),
        "audio_hidden_states": s.noise(sound, config.audio_in_channels),
        **{"timestep": s.constant(500.0), "sigma": s.constant(500.0)},
        **{"num_frames": s.frames, "height": s.rows, "width": s.columns, "audio_num_frames": sound},
    }
    for kind in ("", "audio_"):
        width = config.caption_channels if config.use_prompt_embeddings else config[f"{kind}cross_attention_dim"]
        inputs[f"{kind}encoder_hidden_states"] = s.noise(text, width)
        inputs[f"{kind}encoder_attention_mask"] = s.padding(text, text - 2).long()
    return inputs


def _minimax_h3(s: _Step) -> Inputs:
    """MiniMax-H3's inputs: one sequence of text, sound and video. The sound is at a timestep of its own."""
    config, text, sound = s.config, s.text or 128, 11 * s.frames  # two channels of 40 latents a second
    counts, places = (text, sound, s.tokens), torch.arange(text + sound + s.tokens, device=s.device)
    leading = torch.nn.functional.pad(places[: text + sound, None].float(), (0, 2))
    tags = torch.cat([places.new_full((count,), tag) for count, tag in zip(counts, (1, 2, 0), strict=True)])
    return {
        "hidden_states": s.noise(s.tokens, config.in_channels * math.prod(config.patch_size)),
        "audio_hidden_states": s.noise(sound, config.audio_in_channels),
        "encoder_hidden_states": s.noise(text, config.text_dim),
        "timestep": torch.linspace(0.25, 0.5, 2, device=s.device),
        "timestep_indices": (tags == 2).long(),
        "token_tags": tags,
        "position_ids": torch.cat([leading, s.positions()]),
        **dict(zip(("text_indices", "audio_indices", "video_indices"), places.split(counts), strict=True)),
    }


_BY_CLASS: dict[str, Callable[[_Step], Inputs]] = {
    "FluxTransformer2DModel": _like_flux,
    "Flux2Transformer2DModel": _like_flux,
    "ChromaTransformer2DModel": _chroma,
    "SD3Transformer2DModel": _sd3,
    "QwenImageTransformer2DModel": _qwen_image,
    "QwenImage21Transformer2DModel": _qwen_image_21,
    "ZImageTransformer2DModel": _z_image,
    **dict.fromkeys(("WanTransformer3DModel", "WanVACETransformer3DModel", "WanAnimateTransformer3DModel"), _wan),
    "HunyuanVideo15Transformer3DModel": _hunyuan_video_15,
    "LTX2VideoTransformer3DModel": _ltx_2,
    "MiniMaxH3Transformer3DModel": _minimax_h3,
}


def knows_inputs(cls: type) -> bool:
    return any(base.__name__ in _BY_CLASS for base in cls.__mro__)


def step_inputs(
    model: Any, rows: int, columns: int, frames: int = 1, batch: int | None = None, text: int | None = None
) -> Inputs:
    """Random inputs for one denoising step of `model`, with frames x rows x columns tokens."""
    build = next(_BY_CLASS[x.__name__] for x in type(model).__mro__ if x.__name__ in _BY_CLASS)
    weight = max(model.parameters(), key=Tensor.numel)  # some small ones are kept in float32
    batch = batch or (2 if build is _sd3 else 1)
    return build(_Step(model.config, frames, rows, columns, batch, text, weight.device, weight.dtype))
