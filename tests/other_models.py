"""Tiny stock models that have no family. To add a denoiser, give `DENOISERS` a row: class name, config and inputs.

Among the inputs, a tuple is the shape of each sample's noise, a float is given to each sample, a function takes the
batch size, and anything else is passed as it is.
"""

import diffusers
import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

from sd_npu.diagnostics.step_inputs import step_inputs
from sd_npu.diagnostics.workloads import RELEASES
from tests import models
from tests.operators import noise


def _padding(tokens, batch=1):
    return (torch.arange(tokens, device=models.DEVICE) < tokens - 2).long().repeat(batch, 1)


def _integers(value):
    return lambda batch: torch.arange(value, value + batch, device=models.DEVICE)


def _rope_tables(_):
    angles = noise(24, 16).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def _ids(axes):
    return {"img_ids": lambda _: noise(24, axes), "txt_ids": lambda _: noise(7, axes)}


def _unet(down, up, **more):
    blocks = {"down_block_types": down, "up_block_types": up, "layers_per_block": 1}
    return {"block_out_channels": (32, 64), "norm_num_groups": 8} | blocks | more


HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}
ONE = HEADS | {"num_layers": 1}
ONE_OF_EACH = ONE | {"num_single_layers": 1}
LIKE_FLUX = ONE_OF_EACH | {"in_channels": 16, "joint_attention_dim": 32, "axes_dims_rope": (8, 12, 12)}
LIKE_WAN = models.WAN | ONE | {"text_dim": 32}
COGVIEW = ONE | {"text_embed_dim": 32, "time_embed_dim": 16, "condition_dim": 8, "pos_embed_max_size": 8}
SANA = ONE | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 32}
CROSS = {"cross_attention_dim": 64, "caption_channels": 32}
LTX = ONE | CROSS | {"in_channels": 8, "out_channels": 8}
SD = _unet(
    ("DownBlock2D", "CrossAttnDownBlock2D"), ("CrossAttnUpBlock2D", "UpBlock2D"), cross_attention_dim=32, sample_size=8
) | {"attention_head_dim": 2}

TEXT = {"encoder_hidden_states": (7, 32), "timestep": 500.0}
PADDED = TEXT | {"encoder_attention_mask": lambda batch: _padding(7, batch)}
TOKENS = TEXT | {"hidden_states": (24, 16), "timestep": 0.5}
COGVIEW_INPUTS = (
    TEXT | {"hidden_states": (16, 6, 8)} | dict.fromkeys(("original_size", "target_size", "crop_coords"), (2,))
)
LTX_INPUTS = PADDED | {"hidden_states": (24, 8), "num_frames": 2, "height": 3, "width": 4}

DENOISERS = {
    "Flux2": (
        "Flux2Transformer2DModel",
        LIKE_FLUX | {"axes_dims_rope": (8, 8, 8, 8)},
        TOKENS | _ids(4) | {"guidance": 4.0},
    ),
    "Z-Image": (
        "ZImageTransformer2DModel",
        {"dim": 64, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 32, "n_layers": 1, "n_refiner_layers": 1}
        | {"axes_dims": [8, 12, 12], "axes_lens": [64, 32, 32]},
        {"x": lambda n: list(noise(n, 16, 1, 8, 8)), "t": 0.5, "cap_feats": lambda n: list(noise(n, 7, 32))},
    ),
    "HunyuanVideo": (
        "HunyuanVideoTransformer3DModel",
        ONE_OF_EACH
        | {"text_embed_dim": 32, "pooled_projection_dim": 8, "rope_axes_dim": (8, 12, 12), "num_refiner_layers": 1},
        PADDED | {"hidden_states": (16, 2, 6, 8), "guidance": 4.0, "pooled_projections": (8,)},
    ),
    "Sana": ("SanaTransformer2DModel", SANA | CROSS, PADDED | {"hidden_states": (32, 4, 6)}),
    "PixArt": (
        "PixArtTransformer2DModel",
        ONE | CROSS | {"sample_size": 8, "use_additional_conditions": False},
        PADDED | {"hidden_states": (4, 8, 12)},
    ),
    "CogVideoX": (
        "CogVideoXTransformer3DModel",
        ONE | {"text_embed_dim": 32, "time_embed_dim": 16, "use_rotary_positional_embeddings": True},
        TEXT | {"hidden_states": (2, 16, 6, 8), "image_rotary_emb": _rope_tables},
    ),
    "AuraFlow": (
        "AuraFlowTransformer2DModel",
        HEADS
        | {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "joint_attention_dim": 32, "caption_projection_dim": 64},
        TEXT | {"hidden_states": (4, 8, 12), "timestep": 0.5},
    ),
    "Bria": ("BriaTransformer2DModel", LIKE_FLUX, TOKENS | _ids(3)),
    "Chroma": (
        "ChromaTransformer2DModel",
        LIKE_FLUX | {"approximator_hidden_dim": 16, "approximator_layers": 1},
        TOKENS | _ids(3),
    ),
    "CogView3": ("CogView3PlusTransformer2DModel", COGVIEW, COGVIEW_INPUTS),
    "CogView4": ("CogView4Transformer2DModel", COGVIEW, COGVIEW_INPUTS),
    "DiT": (
        "DiTTransformer2DModel",
        ONE | {"sample_size": 8},
        {"hidden_states": (4, 8, 8), "timestep": 500.0, "class_labels": _integers(3)},
    ),
    "Latte": (
        "LatteTransformer3DModel",
        ONE
        | CROSS
        | {"in_channels": 4, "sample_size": 8, "patch_size": 2, "norm_type": "ada_norm_single", "video_length": 2},
        TEXT | {"hidden_states": (4, 2, 8, 8)},
    ),
    "LongCat": ("LongCatImageTransformer2DModel", LIKE_FLUX, TOKENS | _ids(3)),
    "LTX": ("LTXVideoTransformer3DModel", LTX, LTX_INPUTS),
    "LTX-2": (
        "LTX2VideoTransformer3DModel",
        LTX
        | {
            f"audio_{name}": x
            for name, x in (HEADS | {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 64}).items()
        },
        LTX_INPUTS | {"audio_hidden_states": (5, 8), "audio_encoder_hidden_states": (7, 32), "audio_num_frames": 5},
    ),
    "Lumina2": (
        "Lumina2Transformer2DModel",
        {"hidden_size": 64, "num_attention_heads": 2, "num_kv_heads": 1, "num_layers": 1, "num_refiner_layers": 1}
        | {"axes_dim_rope": (8, 12, 12), "cap_feat_dim": 32},
        PADDED | {"hidden_states": (16, 6, 8), "timestep": 0.5},
    ),
    "Mochi": (
        "MochiTransformer3DModel",
        ONE | {"pooled_projection_dim": 32, "text_embed_dim": 32, "time_embed_dim": 16},
        PADDED | {"hidden_states": (12, 2, 6, 8)},
    ),
    "Ovis": ("OvisImageTransformer2DModel", LIKE_FLUX | {"out_channels": 16}, TOKENS | _ids(3)),
    "Sana Video": ("SanaVideoTransformer3DModel", SANA | CROSS, PADDED | {"hidden_states": (16, 2, 6, 8)}),
    "SkyReels": ("SkyReelsV2Transformer3DModel", LIKE_WAN, TEXT | {"hidden_states": (4, 2, 6, 8)}),
    "Stable Audio": (
        "StableAudioDiTModel",
        ONE
        | {"num_key_value_attention_heads": 2, "in_channels": 8, "out_channels": 8, "global_states_input_dim": 8}
        | {"cross_attention_dim": 64, "cross_attention_input_dim": 32},
        TEXT
        | {"hidden_states": (8, 23), "global_hidden_states": (1, 8), "rotary_embedding": _rope_tables, "timestep": 0.5},
    ),
    "Wan VACE": (
        "WanVACETransformer3DModel",
        LIKE_WAN | {"vace_layers": [0], "vace_in_channels": 8},
        TEXT | {"hidden_states": (4, 2, 6, 8), "control_hidden_states": (8, 2, 6, 8)},
    ),
    "SD 1.5": ("UNet2DConditionModel", SD, TEXT | {"sample": (4, 8, 12)}),
    "SDXL": (
        "UNet2DConditionModel",
        SD
        | {"use_linear_projection": True, "addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        | {"projection_class_embeddings_input_dim": 32},
        TEXT
        | {"sample": (4, 8, 12), "added_cond_kwargs": lambda n: {"text_embeds": noise(n, 8), "time_ids": noise(n, 6)}},
    ),
    "DDPM": (
        "UNet2DModel",
        _unet(("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D"), sample_size=8, attention_head_dim=32),
        {"sample": (3, 8, 8), "timestep": _integers(500)},
    ),
    "SVD": (
        "UNetSpatioTemporalConditionModel",
        {"block_out_channels": (32,), "num_attention_heads": 1, "layers_per_block": 1, "cross_attention_dim": 32}
        | {"down_block_types": ("DownBlockSpatioTemporal",), "up_block_types": ("UpBlockSpatioTemporal",)},
        TEXT | {"sample": (2, 8, 4, 6), "added_time_ids": (3,)},
    ),
}


SMALL = HEADS | {"num_layers": 2}
AUDIO = {f"audio_{name}": x for name, x in (HEADS | {"in_channels": 8, "out_channels": 8}).items()}
# Today's models, by `bench --family`'s names: what shrinks each, and its frames.
TODAY = {
    "flux2": (LIKE_FLUX | {"num_layers": 2, "num_single_layers": 2, "axes_dims_rope": (8, 8, 8, 8)}, 1),
    "chroma": (LIKE_FLUX | {"num_layers": 2, "num_single_layers": 2, "approximator_hidden_dim": 16}, 1),
    "z-image": (DENOISERS["Z-Image"][1] | {"n_layers": 2, "axes_lens": [256, 32, 32]}, 1),
    "qwen-image-2.1": (SMALL | {"context_in_dim": 32, "axes_dims_rope": (8, 12, 12), "in_channels": 8}, 1),
    "hunyuan-video-1.5": (
        SMALL
        | dict.fromkeys(("text_embed_dim", "text_embed_2_dim", "image_embed_dim", "in_channels"), 32)
        | {"rope_axes_dim": (8, 12, 12)},
        2,
    ),
    "ltx-2": (LTX | SMALL | AUDIO | {"audio_cross_attention_dim": 64}, 2),
    "minimax-h3": (
        SMALL
        | dict.fromkeys(("hidden_size", "time_embed_hidden_dim", "time_embed_dim"), 64)
        | {"ffn_dim": 96, "text_dim": 32, "rope_freq_dim": 4},
        2,
    ),
    "wan-vace": (SMALL | {"text_dim": 32, "ffn_dim": 96, "vace_layers": [0, 1], "vace_in_channels": 8}, 2),
    "wan-animate": (
        SMALL
        | {"text_dim": 32, "ffn_dim": 96, "image_dim": 32, "added_kv_proj_dim": None, "face_encoder_hidden_dim": 32}
        | {"motion_encoder_size": 8, "motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_dim": 4}
        | {"motion_style_dim": 8, "motion_encoder_dim": 16},
        3,
    ),
}


def today(name, **changes):
    cls, config = RELEASES[name][:2]
    if not hasattr(diffusers, cls):
        pytest.skip(f"this diffusers has no {cls}")
    if name == "chroma" and diffusers.utils.is_torch_npu_available() and diffusers.__version__.startswith("0.40"):
        pytest.skip("this diffusers cannot build Chroma where torch_npu is installed")
    return models.randomise(getattr(diffusers, cls)(**config | TODAY[name][0] | changes))


def todays_inputs(name, model, rows=2, columns=6, batch=1, text=7):
    return step_inputs(model, rows, columns, TODAY[name][1], batch, text)


def _input(form, batch):
    if isinstance(form, tuple):
        return noise(batch, *form)
    if isinstance(form, float):
        return torch.full((batch,), form, device=models.DEVICE)
    return form(batch) if callable(form) else form


def t5():
    config = {"d_model": 64, "d_kv": 32, "num_heads": 2, "d_ff": 96, "feed_forward_proj": "gated-gelu"}
    model = transformers.T5EncoderModel(transformers.T5Config(num_layers=1, vocab_size=40, **config))
    return model, {"input_ids": torch.arange(20, device=models.DEVICE)[None], "attention_mask": _padding(20)}


def qwen2():
    config = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 96}
    model = transformers.Qwen2Model(transformers.Qwen2Config(num_hidden_layers=1, vocab_size=40, **config))
    ids = torch.arange(20, device=models.DEVICE)[None]
    return model, {"input_ids": ids, "attention_mask": _padding(20), "use_cache": False}


TEXT_ENCODERS = {"T5": t5, "Qwen2": qwen2}


def make(name, batch=1):
    """The model, with every weight randomised, and its inputs."""
    if name in TEXT_ENCODERS:
        model, inputs = TEXT_ENCODERS[name]()
        return models.randomise(model), inputs
    cls, config, inputs = DENOISERS[name]
    return models.randomise(getattr(diffusers, cls)(**config)), {key: _input(x, batch) for key, x in inputs.items()}


@torch.no_grad()
def output(model, inputs):
    """Every tensor that the model returns, end to end."""
    return torch.cat([x.flatten() for x in tree_leaves(model(**inputs, return_dict=False)) if x is not None])
