"""Tiny stock models and pipelines with every weight randomised, and the measures that tests judge them by."""

import copy

import diffusers
import torch
from diffusers.models import activations
from torch import nn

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
MODELS = {
    "flux": (diffusers.FluxTransformer2DModel, FLUX),
    "sd3": (diffusers.SD3Transformer2DModel, SD3),
    "sd3.5": (diffusers.SD3Transformer2DModel, SD35),
}


@torch.no_grad()
def randomise(module, seed=0):
    """Zero or unit initial values would let a dropped bias, norm scale or ControlNet pass."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(noise * weight[0].numel() ** -0.5)
        else:
            weight.copy_(0.2 * noise + name.endswith("weight"))
    return module.eval().to(DEVICE)


def make_model(family, **overrides):
    cls, config = MODELS[family]
    return randomise(cls(**config | overrides))


def accelerate(target, **options):
    """Uncompiled unless a test asks, and with the model's own GELU on an NPU too."""
    return sd_npu.accelerate(target, **{"compile": False, "gelu": "exact"} | options)


def make_pair(family, **options):
    """An accelerated model and a stock one with the same weights."""
    return accelerate(make_model(family), **options), make_model(family)


def summary(target):
    return sd_npu.report(target).to_dict()


@torch.no_grad()
def make_harsh(model):
    """Like real checkpoints: attention logits of about +-30, and a few channels far larger than the rest."""
    for name, weight in model.named_parameters():
        if ".norm_" in name and ".attn" in name:
            weight.mul_(3)
        elif name in ("x_embedder.bias", "pos_embed.proj.bias", "context_embedder.bias"):
            weight[::29] = 40
    return model


def make_inputs(model, batch=1, rows=4, columns=6, text_tokens=7, seed=1):
    generator = torch.Generator().manual_seed(seed)
    config = model.config

    def noise(*shape):
        return torch.randn(batch, *shape, generator=generator).to(model.device, model.dtype)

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
        wide = {name: x.cpu().double() for name, x in inputs.items() if x is not None}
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


def make_pipeline(family, cls=None, transformer=None, **components):
    """Without text encoders: `denoise` passes embeddings."""
    vae = randomise(parts.vae())
    vae.register_to_config(shift_factor=0.1, scaling_factor=0.8)
    absent = ["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"]
    if family != "flux":
        absent += ["text_encoder_3", "tokenizer_3"]
    cls = cls or (diffusers.FluxPipeline if family == "flux" else diffusers.StableDiffusion3Pipeline)
    pipe = cls(
        transformer=transformer or make_model(family),
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **dict.fromkeys(absent) | components,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def denoise(pipe, batch=1, negative=False, **options):
    """The latents after each step, stacked."""
    generator = torch.Generator().manual_seed(2)
    prefixes = ["", "negative_"] if negative or "StableDiffusion3" in type(pipe).__name__ else [""]
    for prefix in prefixes:
        for name, shape in (("prompt_embeds", (7, TEXT)), ("pooled_prompt_embeds", (TEXT,))):
            embedding = torch.randn(batch, *shape, generator=generator)
            options[prefix + name] = embedding.to(pipe._execution_device, pipe.transformer.dtype)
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
