"""Tiny stock models of families that have no fused blocks, each with one block of every kind, and their inputs."""

import diffusers
import torch
import transformers

from tests import models
from tests.operators import noise

HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}


def _step(value=500.0):
    return torch.full((1,), value, device=models.DEVICE)


def _padding(tokens):
    return (torch.arange(tokens, device=models.DEVICE) < tokens - 2)[None].long()


def flux2():
    config = {"in_channels": 16, "joint_attention_dim": 32, "axes_dims_rope": (8, 8, 8, 8)}
    model = diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1, **HEADS, **config)
    inputs = {"hidden_states": noise(1, 24, 16), "encoder_hidden_states": noise(1, 7, 32), "timestep": _step(0.5)}
    return model, inputs | {"img_ids": noise(24, 4), "txt_ids": noise(7, 4), "guidance": _step(4.0)}


def z_image():
    config = {"dim": 64, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 32, "axes_dims": [8, 12, 12]}
    model = diffusers.ZImageTransformer2DModel(n_layers=1, n_refiner_layers=1, axes_lens=[64, 32, 32], **config)
    return model, {"x": [noise(16, 1, 8, 8)], "t": _step(0.5), "cap_feats": [noise(7, 32)]}


def hunyuan_video():
    config = {"text_embed_dim": 32, "pooled_projection_dim": 8, "rope_axes_dim": (8, 12, 12), "num_refiner_layers": 1}
    model = diffusers.HunyuanVideoTransformer3DModel(num_layers=1, num_single_layers=1, **HEADS, **config)
    inputs = {"hidden_states": noise(1, 16, 2, 6, 8), "timestep": _step(), "guidance": _step(4.0)}
    text = {"encoder_hidden_states": noise(1, 7, 32), "encoder_attention_mask": _padding(7)}
    return model, inputs | text | {"pooled_projections": noise(1, 8)}


def sana():
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 32, "cross_attention_dim": 64}
    model = diffusers.SanaTransformer2DModel(num_layers=1, caption_channels=32, **HEADS, **cross)
    inputs = {"hidden_states": noise(1, 32, 4, 6), "encoder_hidden_states": noise(1, 7, 32), "timestep": _step()}
    return model, inputs | {"encoder_attention_mask": _padding(7)}


def pixart():
    config = {"sample_size": 8, "cross_attention_dim": 64, "caption_channels": 32, "use_additional_conditions": False}
    model = diffusers.PixArtTransformer2DModel(num_layers=1, **HEADS, **config)
    inputs = {"hidden_states": noise(1, 4, 8, 12), "encoder_hidden_states": noise(1, 7, 32), "timestep": _step()}
    return model, inputs | {"encoder_attention_mask": _padding(7)}


def cogvideox():
    config = {"text_embed_dim": 32, "time_embed_dim": 16, "use_rotary_positional_embeddings": True}
    model = diffusers.CogVideoXTransformer3DModel(num_layers=1, **HEADS, **config)
    inputs = {"hidden_states": noise(1, 2, 16, 6, 8), "encoder_hidden_states": noise(1, 7, 32), "timestep": _step()}
    angles = noise(24, 16).repeat_interleave(2, -1)
    return model, inputs | {"image_rotary_emb": (angles.cos(), angles.sin())}


def t5():
    config = {"d_model": 64, "d_kv": 32, "num_heads": 2, "d_ff": 96, "feed_forward_proj": "gated-gelu"}
    model = transformers.T5EncoderModel(transformers.T5Config(num_layers=1, vocab_size=40, **config))
    return model, {"input_ids": torch.arange(20, device=models.DEVICE)[None], "attention_mask": _padding(20)}


def qwen2():
    config = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 96}
    model = transformers.Qwen2Model(transformers.Qwen2Config(num_hidden_layers=1, vocab_size=40, **config))
    ids = torch.arange(20, device=models.DEVICE)[None]
    return model, {"input_ids": ids, "attention_mask": _padding(20), "use_cache": False}


TRANSFORMERS = {
    "Flux2": flux2,
    "Z-Image": z_image,
    "HunyuanVideo": hunyuan_video,
    "Sana": sana,
    "PixArt": pixart,
    "CogVideoX": cogvideox,
}
TEXT_ENCODERS = {"T5": t5, "Qwen2": qwen2}


def make(name):
    model, inputs = (TRANSFORMERS | TEXT_ENCODERS)[name]()
    return models.randomise(model), inputs


def output(model, inputs):
    out = models.run(model, inputs)
    return out[0] if isinstance(out, list) else out
