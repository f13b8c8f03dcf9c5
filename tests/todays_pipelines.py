"""Tiny pipelines of the newest models, from prompt to pixels: real tokenizers, text encoders and VAEs, random weights.

`call(PIPELINES[name](), name)` runs one. Each VAE shrinks space and time as far as the real one does, and each
text encoder has the layers that its pipeline reads, so that the pipelines' defaults hold.
"""

import contextlib
import io
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines import ltx2 as ltx2_parts
from PIL import Image

from pipelines.tiny_flux import parts
from sd_npu.loading.parts import without_video
from tests import models, saved_pipelines
from tests.models import HEAD_SIZE, HEADS, TEXT, WIDTH, randomise
from tests.saved_pipelines import qwen_tokenizer

_HEADS = {"num_attention_heads": HEADS, "attention_head_dim": HEAD_SIZE}
_TWO_BLOCKS = _HEADS | {"num_layers": 2}
_STATISTICS = {"latents_mean": [0.1] * 8, "latents_std": [1.2] * 8}
_EYE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
_EYE |= {"image_size": 32, "patch_size": 16}
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _language(layers, width=32):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    return heads | {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 32, "vocab_size": 272}


def _chat_tokenizer(template=_CHAT):
    tokenizer = qwen_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def _qwen3_vl(layers):
    """The text encoder and its processor."""
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e6}
    vision = {"depth": 1, "num_heads": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    text = _language(layers) | {"rope_parameters": rope}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **saved_pipelines.vision_tokens())
    eye = transformers.Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 32**2, "longest_edge": 4096**2})
    processor = without_video(transformers.Qwen3VLProcessor)(eye, _chat_tokenizer(), chat_template=_CHAT)
    return {"text_encoder": randomise(transformers.Qwen3VLForConditionalGeneration(config)), "processor": processor}


def _image_vae(cls=diffusers.AutoencoderKL, **config):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    sizes = {"block_out_channels": (32,) * 4, "layers_per_block": 1, "latent_channels": 8, "norm_num_groups": 4}
    return randomise(cls(**blocks, **sizes, **config))


def _assemble(cls, transformer, **components):
    components = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)} | components
    pipe = cls(transformer=randomise(transformer), **components)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def qwen_image_21():
    if not hasattr(diffusers, "QwenImage21Pipeline"):
        pytest.skip("this diffusers has no Qwen-Image 2.1")
    sizes = {"in_channels": 8, "out_channels": 8, "context_in_dim": 32, "axes_dims_rope": (8, 12, 12)}
    vae = diffusers.AutoencoderKLQwenImage21(32, 32, 8, [1] * 5, 1, **_STATISTICS)
    transformer = diffusers.QwenImage21Transformer2DModel(**_TWO_BLOCKS, **sizes)
    return _assemble(diffusers.QwenImage21Pipeline, transformer, vae=randomise(vae), **_qwen3_vl(2))


def z_image(cls="ZImagePipeline"):
    sizes = {"in_channels": 8, "dim": 3 * HEAD_SIZE, "n_heads": 3, "n_kv_heads": 3}  # its MLP is 8/3 as wide
    sizes |= {"cap_feat_dim": 32, "axes_dims": [8, 12, 12], "axes_lens": [1024, 64, 64]}
    sizes |= {"t_scale": 4.0}  # at 1,000, random weights would make each step's embedding unrelated to the last
    transformer = diffusers.ZImageTransformer2DModel(n_layers=2, n_refiner_layers=1, **sizes)
    encoder = randomise(transformers.Qwen3Model(transformers.Qwen3Config(**_language(2))))
    text = {"text_encoder": encoder, "tokenizer": _chat_tokenizer()}
    return _assemble(getattr(diffusers, cls), transformer, vae=_image_vae(shift_factor=0.1), **text)


def _flux2(cls, encoder, tokenizer, is_guided):
    sizes = {"in_channels": 32, "joint_attention_dim": 3 * 32, "timestep_guidance_channels": 32}
    sizes |= {"num_single_layers": 2, "axes_dims_rope": (8, 8, 8, 8), "guidance_embeds": is_guided}
    transformer = diffusers.Flux2Transformer2DModel(**_TWO_BLOCKS, **sizes)
    vae = _image_vae(diffusers.AutoencoderKLFlux2)
    return _assemble(cls, transformer, vae=vae, text_encoder=randomise(encoder), tokenizer=tokenizer)


def flux2_dev():
    text, vision = _language(31) | {"model_type": "mistral"}, _EYE | {"model_type": "pixtral"}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    # In place of PixtralProcessor, which needs torchvision. The system message would fill the prompt with its bytes.
    tokenizer = _chat_tokenizer("{{ messages[-1].content[0].text }}")
    return _flux2(diffusers.Flux2Pipeline, transformers.Mistral3ForConditionalGeneration(config), tokenizer, True)


def flux2_klein(cls="Flux2KleinPipeline"):
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_language(28)))
    return _flux2(getattr(diffusers, cls), encoder, _chat_tokenizer(), False)


def chroma():
    config = {name: x for name, x in models.FLUX.items() if name not in ("pooled_projection_dim", "guidance_embeds")}
    config |= {"in_channels": 32, "approximator_hidden_dim": 32, "approximator_layers": 1}
    tokenizer, transformer = parts.t5_tokenizer(), diffusers.ChromaTransformer2DModel(**config)
    text = {"text_encoder": randomise(parts.t5(tokenizer)), "tokenizer": tokenizer}
    return _assemble(diffusers.ChromaPipeline, transformer, vae=_image_vae(shift_factor=0.1), **text)


def _wan(cls, transformer, **components):
    text = {"text_encoder": saved_pipelines.umt5(), "tokenizer": parts.t5_tokenizer()}
    solver = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return _assemble(cls, transformer, vae=models.make_vae("wan"), scheduler=solver, **text, **components)


def wan_vace():
    transformer = diffusers.WanVACETransformer3DModel(**models.WAN, vace_layers=[0, 1], vace_in_channels=2 * 4 + 64)
    return _wan(diffusers.WanVACEPipeline, transformer)


def wan_animate():
    face = {"motion_encoder_channel_sizes": {"4": 32, "8": 32, "16": 32}, "motion_encoder_size": 16, "motion_dim": 4}
    face |= {"motion_style_dim": 32, "motion_encoder_dim": 32, "face_encoder_hidden_dim": 32}
    face |= {"face_encoder_num_heads": 2, "inject_face_latents_blocks": 2}
    transformer = diffusers.WanAnimateTransformer3DModel(**models.WAN | models.WAN_I2V, latent_channels=4, **face)
    eye = randomise(transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**_EYE)))
    processor = transformers.CLIPImageProcessor(size=32, crop_size=32)
    return _wan(diffusers.WanAnimatePipeline, transformer, image_encoder=eye, image_processor=processor)


def hunyuan_video_15(from_image=False):
    sizes = {"in_channels": 17, "out_channels": 8, "text_embed_dim": 32, "text_embed_2_dim": 32, "image_embed_dim": 32}
    sizes |= {"num_refiner_layers": 1, "rope_axes_dim": (8, 12, 12), "target_size": 48}
    task = "i2v" if from_image else "t2v"
    transformer = diffusers.HunyuanVideo15Transformer3DModel(**_TWO_BLOCKS, **sizes, task_type=task)
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e6}
    language = transformers.Qwen2_5_VLTextConfig(**_language(3), rope_parameters=rope)
    glyphs = transformers.T5Config(vocab_size=384, d_model=32, d_kv=32, d_ff=32, num_layers=1, num_heads=1)
    vae = diffusers.AutoencoderKLHunyuanVideo15(latent_channels=8, block_out_channels=(32,) * 5, layers_per_block=1)
    components = {
        "text_encoder": randomise(transformers.Qwen2_5_VLTextModel(language)),
        "text_encoder_2": randomise(transformers.T5EncoderModel(glyphs)),
        "tokenizer": _chat_tokenizer(),
        "tokenizer_2": transformers.ByT5Tokenizer(),
        "vae": randomise(vae),
        "guider": diffusers.ClassifierFreeGuidance(guidance_scale=6.0),
    }
    if not from_image:
        return _assemble(diffusers.HunyuanVideo15Pipeline, transformer, **components)
    components["image_encoder"] = randomise(transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**_EYE)))
    components["feature_extractor"] = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    return _assemble(diffusers.HunyuanVideo15ImageToVideoPipeline, transformer, **components)


def ltx2(cls="LTX2Pipeline"):
    stream = _HEADS | {"in_channels": 32, "out_channels": 32, "cross_attention_dim": WIDTH}
    streams = stream | {f"audio_{name}": x for name, x in stream.items()}
    transformer = diffusers.LTX2VideoTransformer3DModel(**streams, num_layers=2, caption_channels=TEXT)
    connector = _HEADS | {"num_layers": 1, "num_learnable_registers": 16}
    connectors = {f"{kind}_connector_{name}": x for kind in ("video", "audio") for name, x in connector.items()}
    eye, language = transformers.SiglipVisionConfig(**_EYE), transformers.Gemma3TextConfig(**_language(2, TEXT))
    gemma = transformers.Gemma3Config(text_config=language, vision_config=eye, mm_tokens_per_image=4)
    levels = {"block_out_channels": (32, 32, 32, 32), "decoder_block_out_channels": (16, 32, 64)}
    levels |= {
        "layers_per_block": (1,) * 5,
        "decoder_layers_per_block": (1,) * 4,
        "decoder_spatial_padding_mode": "zeros",
    }
    levels |= {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
    audio_vae = diffusers.AutoencoderKLLTX2Audio(32, ch_mult=(1, 1, 1), num_res_blocks=1, mel_bins=16)
    audio_vae.latents_std.fill_(1.2)
    modules = {
        "vae": diffusers.AutoencoderKLLTX2Video(latent_channels=32, **levels),
        "audio_vae": audio_vae,
        "vocoder": ltx2_parts.LTX2Vocoder(32, 64, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
        "connectors": ltx2_parts.LTX2TextConnectors(TEXT, 3, **connectors),
        "text_encoder": transformers.Gemma3ForConditionalGeneration(gemma),
    }
    modules = {name: randomise(module) for name, module in modules.items()}
    return _assemble(getattr(diffusers, cls), transformer, tokenizer=qwen_tokenizer(), **modules)


def minimax_h3():
    sizes = {"hidden_size": WIDTH, "ffn_dim": 3 * WIDTH, "in_channels": 8, "audio_in_channels": 8, "text_dim": 32}
    sizes |= {"freq_dim": 32, "time_embed_hidden_dim": WIDTH, "time_embed_dim": 32, "rope_freq_dim": 4}
    video = {"latent_channels": 8, "block_out_channels": (32,) * 6, "layers_per_block": 1, "norm_num_groups": 4}
    video |= {"decoder_num_layers": 1, "decoder_num_attention_heads": 1, "decoder_attention_head_dim": 32}
    audio = {"encoder_dim": 2, "latent_dim": 32, "latent_channels": 8, "num_attention_heads": 1, "decoder_dim": 128}
    audio |= {"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1,),)}
    pipe = diffusers.MiniMaxH3ModularPipeline()
    pipe.update_components(
        transformer=randomise(diffusers.MiniMaxH3Transformer3DModel(**_TWO_BLOCKS, num_refiner_layers=1, **sizes)),
        vae=randomise(diffusers.AutoencoderKLMiniMaxH3(**video, **_STATISTICS)),
        audio_vae=randomise(diffusers.AutoencoderKLMiniMaxH3Audio(**audio, **_STATISTICS)),
        scheduler=diffusers.MiniMaxH3Scheduler(),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
        tokenizer=qwen_tokenizer(),
        **_qwen3_vl(51),
    )
    for workflow in pipe._blocks.sub_blocks["denoise"].sub_blocks.values():  # the pipeline's own method stops short
        workflow.sub_blocks["denoise"].set_progress_bar_config(disable=True)
    return pipe


def image(seed, size=(64, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def video(seed, size=(64, 32), frames=5):
    return [image(seed + index, size) for index in range(frames)]


_UNSIZED = {"prompt": "a red circle", "num_inference_steps": 2}
_SIZED = _UNSIZED | {"width": 64, "height": 32}
_SHORT = _SIZED | {"max_sequence_length": 32}
_REFERENCES = {"image": [image(1), image(2)]}
_VACE = _SHORT | {"num_frames": 5, "video": video(1), "mask": video(6), "reference_images": [image(0)]}
_ANIMATE = _SIZED | {"image": image(0), "pose_video": video(1), "face_video": video(6, (16, 16))}
_LTX2 = _SHORT | {"num_frames": 9, "spatio_temporal_guidance_blocks": [1]}
_H3 = _SIZED | {"num_frames": 124, "num_inference_steps": 3}  # five seconds at least; it counts noise levels

_CASES = {
    "qwen-image 2.1": (qwen_image_21, _SIZED),
    "qwen-image 2.1 with images": (qwen_image_21, _SIZED | _REFERENCES | {"output_resolution": 64}),
    "minimax-h3": (minimax_h3, _H3),
    "minimax-h3 with keyframes": (minimax_h3, _H3 | {"image": image(1), "last_image": image(2)}),
    "z-image": (z_image, _SIZED),
    "z-image img2img": (
        partial(z_image, "ZImageImg2ImgPipeline"),
        _SIZED | {"image": image(1, (64, 32)), "strength": 0.8},
    ),
    "flux2 dev": (flux2_dev, _SHORT),
    "flux2 dev with images": (flux2_dev, _SHORT | _REFERENCES),
    "flux2 klein": (flux2_klein, _SHORT),
    "flux2 klein with images": (flux2_klein, _SHORT | _REFERENCES),
    "flux2 klein kv": (partial(flux2_klein, "Flux2KleinKVPipeline"), _SHORT | _REFERENCES),
    "wan vace": (wan_vace, _VACE),
    "wan animate": (wan_animate, _ANIMATE | {"segment_frame_length": 5}),
    "hunyuanvideo 1.5": (hunyuan_video_15, _SIZED | {"num_frames": 5}),
    "hunyuanvideo 1.5 image to video": (
        partial(hunyuan_video_15, from_image=True),
        _UNSIZED | {"num_frames": 5, "image": image(1)},
    ),
    "ltx-2": (ltx2, _LTX2),
    "ltx-2 image to video": (partial(ltx2, "LTX2ImageToVideoPipeline"), _LTX2 | {"image": image(1), "image_crf": 0}),
    "chroma": (chroma, _SHORT),
}
PIPELINES = {name: build for name, (build, _) in _CASES.items()}
ARGUMENTS = {name: arguments for name, (_, arguments) in _CASES.items()}


def outputs(pipe, name, seed=0, **overrides):
    """The pixels in [0, 1], as ([frames,] height, width, channels), and the audio as (channels, samples) or None."""
    arguments = ARGUMENTS[name] | {"generator": torch.Generator().manual_seed(seed), "output_type": "np"} | overrides
    if isinstance(pipe, diffusers.ModularPipeline):
        pixels, audio = pipe(**arguments, output=["videos", "audio"]).values()
    else:
        result = pipe(**arguments)
        pixels, audio = result[0], result.get("audio")
    return torch.as_tensor(pixels[0]), None if audio is None else torch.as_tensor(audio[0]).float().cpu()


def call(pipe, name, seed=0, **overrides):
    """The pixels and any audio, end to end."""
    return torch.cat([x.flatten() for x in outputs(pipe, name, seed, **overrides) if x is not None])


def save(name, folder):
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar would pass for a command's output
        PIPELINES[name]().save_pretrained(str(folder))
    return folder
