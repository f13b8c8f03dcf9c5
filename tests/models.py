"""Tiny stock models and pipelines with every weight randomised, and the measures that tests judge them by."""

import copy
import inspect

import diffusers
import pytest
import torch
from accelerate import cpu_offload
from diffusers.models import activations
from torch import nn
from torch.utils._pytree import tree_map_only

import sd_npu
from pipelines.tiny_flux import parts

DEVICE = torch.device("cpu")  # set by pytest's --device
# Wide enough for the CPU's own kernels, which take multiples of 32.
HEADS, HEAD_SIZE = 2, 32
WIDTH = HEADS * HEAD_SIZE
TEXT = parts.TEXT_WIDTH
FLUX = {
    "in_channels": 16,
    "num_layers": 2,
    "num_single_layers": 2,
    "attention_head_dim": HEAD_SIZE,
    "num_attention_heads": HEADS,
    "joint_attention_dim": TEXT,
    "pooled_projection_dim": TEXT,
    "axes_dims_rope": (8, 12, 12),
    "guidance_embeds": True,
}
SD3 = {
    "sample_size": 8,
    "in_channels": 4,
    "out_channels": 4,
    "num_layers": 3,
    "attention_head_dim": HEAD_SIZE,
    "num_attention_heads": HEADS,
    "joint_attention_dim": TEXT,
    "caption_projection_dim": WIDTH,
    "pooled_projection_dim": TEXT,
    "pos_embed_max_size": 32,
}
SD35 = SD3 | {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}
QWEN = {
    "in_channels": 16,
    "out_channels": 4,
    "num_layers": 2,
    "attention_head_dim": HEAD_SIZE,
    "num_attention_heads": HEADS,
    "joint_attention_dim": TEXT,
    "axes_dims_rope": (8, 12, 12),
}
WAN = {
    "in_channels": 4,
    "out_channels": 4,
    "num_layers": 2,
    "attention_head_dim": HEAD_SIZE,
    "num_attention_heads": HEADS,
    "text_dim": TEXT,
    "freq_dim": 32,
    "ffn_dim": 3 * WIDTH,
    "rope_max_seq_len": 64,
}
WAN_I2V = {"in_channels": 12, "image_dim": 32, "added_kv_proj_dim": WIDTH}
MODELS = {
    "flux": (diffusers.FluxTransformer2DModel, FLUX),
    "sd3": (diffusers.SD3Transformer2DModel, SD3),
    "sd3.5": (diffusers.SD3Transformer2DModel, SD35),
    "qwen-image": (diffusers.QwenImageTransformer2DModel, QWEN),
    "wan": (diffusers.WanTransformer3DModel, WAN),
}
# Eight pixels to a latent, which is what the pipelines' defaults assume.
_CAUSAL_VAE = {"base_dim": 16, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
_CAUSAL_VAE |= {"latents_mean": [0.1] * 4, "latents_std": [1.2] * 4}
_WAN_22_VAE = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
VAES = {
    "kl": lambda: diffusers.AutoencoderKL.from_config(parts.vae().config, mid_block_add_attention=True),
    "wan": lambda: diffusers.AutoencoderKLWan(**_CAUSAL_VAE),
    "wan 2.2": lambda: diffusers.AutoencoderKLWan(**_CAUSAL_VAE, **_WAN_22_VAE),
    "qwen-image": lambda: diffusers.AutoencoderKLQwenImage(**_CAUSAL_VAE),
}
# Random weights are too wild to forecast, so the guard would skip nothing.
STEADY = sd_npu.Cache(tolerance=float("inf"))
fp16_warning_expected = pytest.mark.filterwarnings("ignore:.*Qwen-Image overflows in float16")


@torch.no_grad()
def randomise(module, seed=0):
    """Zero or unit initial values would let a dropped bias, norm scale or ControlNet pass."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_scale = name.endswith("gamma") or (weight.ndim == 1 and name.endswith("weight"))
        if weight.ndim > 1 and not is_scale:
            weight.copy_(noise * weight[0].numel() ** -0.5)
        else:
            weight.copy_(0.2 * noise + is_scale)
    return module.eval().to(DEVICE)


def make_model(family, **overrides):
    cls, config = MODELS[family]
    return randomise(cls(**config | overrides))


def make_vae(kind):
    return randomise(VAES[kind]())


def accelerate(target, **options):
    """Uncompiled unless a test asks, and with the model's own GELU on an NPU too."""
    return sd_npu.accelerate(target, **{"compile": False, "gelu": "exact"} | options)


def make_pair(family, **options):
    """An accelerated model and a stock one with the same weights."""
    return accelerate(make_model(family), **options), make_model(family)


def summary(target):
    return sd_npu.report(target).to_dict()


_EMBEDDERS = ("x_embedder", "pos_embed.proj", "context_embedder", "img_in", "txt_in", "patch_embedding")


@torch.no_grad()
def make_harsh(model):
    """Like real checkpoints: attention logits of about +-30, and a few channels far larger than the rest."""
    for name, weight in model.named_parameters():
        if ".norm_" in name and ".attn" in name:
            weight.mul_(3)
        elif name.removesuffix(".bias") in _EMBEDDERS:
            weight[::29] = 40
    return model


def make_inputs(model, batch=1, rows=4, columns=6, text_tokens=7, seed=1, per_token=False):
    generator = torch.Generator().manual_seed(seed)
    config = model.config

    def noise(*shape):
        return torch.randn(batch, *shape, generator=generator).to(model.device, model.dtype)

    if isinstance(model, diffusers.WanTransformer3DModel):
        timestep = torch.full((batch,), 500.0, device=model.device)
        if per_token:  # as in TI2V, whose first frame is given
            timestep = timestep[:, None] * (torch.arange(2 * rows * columns, device=model.device) >= rows * columns)
        inputs = {"hidden_states": noise(config.in_channels, 2, 2 * rows, 2 * columns), "timestep": timestep}
        if config.image_dim:
            inputs["encoder_hidden_states_image"], text_tokens = noise(5, config.image_dim), 512
        return inputs | {"encoder_hidden_states": noise(text_tokens, config.text_dim)}
    if isinstance(model, diffusers.QwenImageTransformer2DModel):
        shapes = [(1, rows, columns), *[(1, 2, 3)] * config.zero_cond_t]
        lengths = torch.arange(text_tokens, text_tokens - batch, -1, device=model.device)[:, None]
        return {
            "hidden_states": noise(sum(height * width for _, height, width in shapes), config.in_channels),
            "encoder_hidden_states": noise(text_tokens, config.joint_attention_dim),
            "encoder_hidden_states_mask": torch.arange(text_tokens).to(lengths) < lengths if batch > 1 else None,
            "timestep": torch.full((batch,), 0.5, device=model.device),
            "img_shapes": [shapes] * batch,
        }
    inputs = {
        "encoder_hidden_states": noise(text_tokens, config.joint_attention_dim),
        "pooled_projections": noise(config.pooled_projection_dim),
        # Exact in every dtype, also times 1000, so that a float64 run is asked the same question.
        "timestep": torch.full((batch,), 0.5, device=model.device),
    }
    if "axes_dims_rope" not in config:
        return inputs | {"hidden_states": noise(config.in_channels, 2 * rows, 2 * columns)}
    ids = diffusers.FluxPipeline._prepare_latent_image_ids(1, rows, columns, model.device, torch.float32)
    return inputs | {
        "hidden_states": noise(rows * columns, config.in_channels),
        "guidance": torch.full((batch,), 4.0, device=model.device) if config.guidance_embeds else None,
        "img_ids": ids,
        "txt_ids": ids.new_zeros(text_tokens, 3),
    }


@torch.no_grad()
def run(model, inputs=None, **extra):
    return model(**(inputs or make_inputs(model)), **extra, return_dict=False)[0]


@torch.no_grad()
def round_trip(vae, batch=1, frames=5, size=(32, 48), seed=1):
    """The latent of a random image or video, and the decoding of a random latent."""
    generator = torch.Generator().manual_seed(seed)

    def noise(shape):  # exact in every dtype
        return (torch.randint(-64, 64, shape, generator=generator) / 64).to(vae.device, vae.dtype)

    length = {"AutoencoderKL": (), "AutoencoderKLWan": (frames,)}.get(type(vae).__name__, (1,))
    latent = vae.encode(noise((batch, 3, *length, *size))).latent_dist.mean
    return latent, vae.decode(noise(latent.shape)).sample


def to_channels_last(model):
    for weight in model.parameters():
        if weight.ndim in (4, 5):
            weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
    return model


def error(got, want):
    got, want = got.cpu().double(), want.cpu().double()
    assert got.shape == want.shape
    return ((got - want).norm() / want.norm()).item()


def assert_as_accurate_as_stock(accelerated, stock, **input_options):
    """fp32: within 1e-5 of stock. Half types: at most 1.5 times as far from a float64 run as stock is."""
    inputs = make_inputs(stock, **input_options)
    ours, theirs = run(accelerated, inputs), run(stock, inputs)
    assert ours.dtype == theirs.dtype
    if stock.dtype == torch.float32:
        assert error(ours, theirs) <= 1e-5
    else:
        wide = tree_map_only(torch.Tensor, lambda x: x.cpu().double() if x.is_floating_point() else x.cpu(), inputs)
        exact = run(copy.deepcopy(stock).cpu().double(), wide)
        assert error(ours, exact) <= 1.5 * error(theirs, exact)


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


def with_fast_gelu(model):
    """Stock with the same formula as gelu="fast"."""
    for module in list(model.modules()):
        if isinstance(module, activations.GELU):
            module.gelu = QuickGelu().forward
        if hasattr(module, "act_mlp"):
            module.act_mlp = QuickGelu()
    return model


PIPELINES = {"flux": "FluxPipeline", "qwen-image": "QwenImagePipeline", "wan": "WanPipeline"}


def make_pipeline(family, cls=None, transformer=None, **components):
    """Without text encoders: `denoise` passes embeddings."""
    cls = cls or getattr(diffusers, PIPELINES.get(family, "StableDiffusion3Pipeline"))
    vae = make_vae(family) if family in VAES else randomise(parts.vae())
    if family not in VAES:
        vae.register_to_config(shift_factor=0.1, scaling_factor=0.8)
    absent = [x for x in inspect.signature(cls).parameters if x.startswith(("text_encoder", "tokenizer", "processor"))]
    pipe = cls(
        transformer=transformer or make_model(family),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **dict.fromkeys(absent) | {"vae": vae} | components,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sequential_offload(pipe):
    """What enable_sequential_cpu_offload does; that method itself cannot take the CPU as its device."""
    for model in (pipe.vae, pipe.transformer):
        cpu_offload(model, DEVICE)


def denoise(pipe, batch=1, negative=False, text_tokens=7, **options):
    """The latents after each step, stacked."""
    generator, accepted = torch.Generator().manual_seed(2), inspect.signature(pipe.__call__).parameters
    always_guides = type(pipe).__name__.startswith(("StableDiffusion3", "Wan"))
    for prefix in ["", "negative_"] if negative or always_guides else [""]:
        for name, shape in (("prompt_embeds", (text_tokens, TEXT)), ("pooled_prompt_embeds", (TEXT,))):
            embedding = torch.randn(batch, *shape, generator=generator)
            if name in accepted:
                options[prefix + name] = embedding.to(pipe._execution_device, pipe.transformer.dtype)
        if "prompt_embeds_mask" in accepted:  # each prompt is a token shorter than the one before
            mask = torch.arange(text_tokens) < text_tokens - torch.arange(batch)[:, None]
            options[prefix + "prompt_embeds_mask"] = mask.long().to(pipe._execution_device)
    if "num_frames" in accepted:
        options.setdefault("num_frames", 5)
    steps = []

    def record(pipe, index, timestep, tensors):
        steps.append(tensors["latents"].cpu())
        return {}

    torch.manual_seed(3)  # some pipelines sample the VAE without the generator
    options = {"height": 32, "width": 48, "num_inference_steps": 3} | options
    pipe(generator=generator, output_type="latent", callback_on_step_end=record, **options)
    return torch.stack(steps)


def assert_same_at_every_step(got, want):
    assert max(error(ours, stock) for ours, stock in zip(got, want, strict=True)) <= 1e-4


def assert_same(got, want):
    assert error(got, want) <= 1e-5


def assert_differs(got, want):
    """Far beyond any tolerance: without this, a feature that was dropped on both sides would pass."""
    assert error(got, want) > 1e-3
