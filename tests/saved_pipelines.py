"""Tiny pipelines with their real tokenizers and text encoders, as `from_pretrained` finds them."""

import contextlib
import io

import diffusers
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from pipelines.tiny_flux import parts
from tests import models, other_models

_SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def umt5():
    sizes = {"d_model": models.TEXT, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 2}
    return models.randomise(transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=64, **sizes)))


def qwen_tokenizer():
    vocab = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>", *_SPECIAL])}
    return transformers.Qwen2Tokenizer(vocab=vocab, merges=[], extra_special_tokens=_SPECIAL)


def vision_tokens():
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return dict(zip(names, qwen_tokenizer().convert_tokens_to_ids(_SPECIAL[2:]), strict=True))


def qwen_vl():
    sizes = {"intermediate_size": 96, "hidden_size": models.TEXT}
    text = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 272}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e6}}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": models.TEXT}
    config = transformers.Qwen2_5_VLConfig(text_config=sizes | text, vision_config=sizes | vision, **vision_tokens())
    return models.randomise(transformers.Qwen2_5_VLForConditionalGeneration(config))


def sd3():
    tokenizer = parts.clip_tokenizer()
    config = parts.clip(tokenizer).config
    config.hidden_size = config.projection_dim = models.TEXT // 2
    first, second = (models.randomise(transformers.CLIPTextModelWithProjection(config), seed) for seed in (1, 2))
    encoders = {"text_encoder": first, "text_encoder_2": second, "tokenizer": tokenizer, "tokenizer_2": tokenizer}
    t5 = models.randomise(parts.t5(parts.t5_tokenizer()))
    return models.make_pipeline("sd3.5", text_encoder_3=t5, tokenizer_3=parts.t5_tokenizer(), **encoders)


def wan(cls=None, transformer=None, **components):
    return models.make_pipeline(
        "wan", cls, transformer, text_encoder=umt5(), tokenizer=parts.t5_tokenizer(), **components
    )


def _quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stable_diffusion():
    tokenizer, config = parts.clip_tokenizer(), other_models.SD | {"cross_attention_dim": models.TEXT}
    unet, encoder = diffusers.UNet2DConditionModel(**config), parts.clip(tokenizer)
    scheduler = diffusers.PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1)
    modules = models.make_vae("kl"), models.randomise(encoder), tokenizer, models.randomise(unet)
    return _quiet(diffusers.StableDiffusionPipeline(*modules, scheduler, None, None, requires_safety_checker=False))


def unconditional():
    return _quiet(diffusers.DDPMPipeline(other_models.make("DDPM")[0], diffusers.DDPMScheduler()))


def pixart():
    config = other_models.DENOISERS["PixArt"][1] | {"caption_channels": models.TEXT, "sample_size": 32}
    tokenizer, transformer = parts.t5_tokenizer(), models.randomise(diffusers.PixArtTransformer2DModel(**config))
    modules = models.randomise(parts.t5(tokenizer)), models.make_vae("kl"), transformer
    return _quiet(diffusers.PixArtSigmaPipeline(tokenizer, *modules, diffusers.DPMSolverMultistepScheduler()))


PIPELINES = {
    "sd": stable_diffusion,
    "unconditional": unconditional,
    "pixart": pixart,
    "sd3": sd3,
    "wan": lambda: wan(transformer_2=models.randomise(models.make_model("wan"), seed=5), boundary_ratio=0.7),
    "wan image to video": lambda: wan(diffusers.WanImageToVideoPipeline, models.make_model("wan", in_channels=12)),
    "wan ti2v": lambda: wan(vae=models.make_vae("wan 2.2"), expand_timesteps=True),
    "qwen-image": lambda: models.make_pipeline("qwen-image", text_encoder=qwen_vl(), tokenizer=qwen_tokenizer()),
}


def save(name, folder):
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar would pass for a command's output
        PIPELINES[name]().save_pretrained(folder)
    return folder
