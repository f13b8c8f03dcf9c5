"""Train the bundled toy Flux on generated images. Seeded; an interrupted run resumes from its checkpoint."""

import argparse
import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from . import parts, shapes

# Eight words, the end mark, the padding that can still see them, and one token that stands for all other padding.
TEXT_TOKENS = 8 + 1 + parts.T5_REACH + 1
PADDED_LENGTHS = (16, 32, 128, 256, 512, 512)
HAS_BF16 = torch.cpu._is_avx512_bf16_supported()


class Bfloat16OnlyIfNative(TorchFunctionMode):
    """Muon always works in bfloat16. Emulated, that takes several times as long as the rest of a step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.bfloat16 and not HAS_BF16 else func(*args, **(kwargs or {}))


def autocast() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16)


def fit(
    model: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    loss_at: Callable[[int], Tensor],
    steps: int,
    checkpoint: Path,
) -> None:
    done = 0
    if checkpoint.exists():
        done, weights, states = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(weights)
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)
    started, losses = time.monotonic(), []
    for step in range(done, steps):
        torch.manual_seed(step)
        loss = loss_at(step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        rate = min((step + 1) / 60, 1.0, (steps - step) / (0.6 * steps))
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * rate
            with Bfloat16OnlyIfNative():
                optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if (step + 1) % 100 == 0 or step + 1 == steps:
            seconds = time.monotonic() - started
            print(f"{checkpoint.stem} {step + 1}/{steps}: loss {sum(losses) / len(losses):.5f}, {seconds:.0f} s")
            losses.clear()
            partial = checkpoint.with_suffix(".partial")
            torch.save((step + 1, model.state_dict(), [optimizer.state_dict() for optimizer in optimizers]), partial)
            partial.replace(checkpoint)


def train_vae(vae: AutoencoderKL, steps: int, checkpoint: Path) -> None:
    def loss_at(step: int) -> Tensor:
        images, _ = shapes.batch(random.Random(step), 8)
        with autocast():
            posterior = vae.encode(images).latent_dist
            mean = posterior.mean.float()
            # Decoding from noisy latents teaches the decoder to clean up the transformer's small errors.
            noise = 0.25 * torch.rand(len(mean), 1, 1, 1) * mean.std() * torch.randn_like(mean)
            decoded = vae.decode(mean + noise).sample.float()
        tidy_latents = 1e-3 * mean.square().mean() + 1e-4 * (posterior.logvar.float() + 10).square().mean()
        return F.l1_loss(decoded, images) + 4 * F.mse_loss(decoded, images) + tidy_latents

    vae.to(memory_format=torch.channels_last)
    fit(vae, [torch.optim.AdamW(vae.parameters(), 3e-3, betas=(0.9, 0.95))], loss_at, steps, checkpoint)
    vae.requires_grad_(False)


def encode_images(vae: AutoencoderKL, count: int, polish: bool) -> tuple[Tensor, list[str]]:
    """Packed unit-variance latents and their captions. The first call records the normalisation in the VAE."""
    rng = random.Random(-1)
    chunks, captions = [], []
    for _ in range(math.ceil(count / 50)):
        images, names = shapes.batch(rng, 50, polish)
        with autocast():
            chunks.append(vae.encode(images).latent_dist.mean.float())
        captions += names
    latents = torch.cat(chunks).contiguous()
    if vae.config.shift_factor is None:
        shift, scale = round(latents.mean().item(), 4), round(1 / latents.std().item(), 4)
        vae.register_to_config(shift_factor=shift, scaling_factor=scale)
    latents = (latents - vae.config.shift_factor) * vae.config.scaling_factor
    return FluxPipeline._pack_latents(latents, *latents.shape), captions


def reword(caption: str, rng: random.Random) -> str:
    """One caption in ten is dropped, so that true CFG works; some lose their articles or gain a capital."""
    draw = rng.random()
    if draw < 0.1:
        return ""
    if draw < 0.2:
        return " ".join(word for word in caption.split() if word != "a")
    return caption.capitalize() if draw < 0.3 else caption


def train_transformer(pipe: FluxPipeline, images: int, steps: int, checkpoint: Path, polish: bool) -> None:
    latents, captions = encode_images(pipe.vae, images, polish)
    side = math.isqrt(latents.shape[1])
    image_ids = FluxPipeline._prepare_latent_image_ids(1, side, side, "cpu", torch.float32)

    def loss_at(step: int) -> Tensor:
        rng = random.Random(step)
        chosen = rng.sample(range(len(latents)), 32)
        prompts = [reword(captions[index], rng) for index in chosen]
        clip_ids, t5_ids = (
            tokenizer(prompts, padding="max_length", max_length=TEXT_TOKENS, return_tensors="pt").input_ids
            for tokenizer in (pipe.tokenizer, pipe.tokenizer_2)
        )
        # n equal keys weigh as much as one key with log(n) added, so 12 tokens train for prompts padded to 512.
        bias = torch.zeros(len(chosen), 1, 1, TEXT_TOKENS + side**2)
        lengths = torch.tensor(rng.choices(PADDED_LENGTHS, k=len(chosen)))
        bias[:, 0, 0, TEXT_TOKENS - 1] = (lengths - TEXT_TOKENS + 1).log()
        clean, noise = latents[chosen], torch.randn(len(chosen), *latents.shape[1:])
        sigma = torch.sigmoid(1.4 * torch.randn(len(chosen)) + 0.7)
        with autocast(), sdpa_kernel(SDPBackend.MATH):  # at this size, quicker on a CPU than the fused kernel
            velocity = pipe.transformer(
                hidden_states=torch.lerp(clean, noise, sigma[:, None, None]),
                encoder_hidden_states=pipe.text_encoder_2(t5_ids)[0],
                pooled_projections=pipe.text_encoder(clip_ids).pooler_output,
                timestep=sigma,
                img_ids=image_ids,
                txt_ids=torch.zeros(TEXT_TOKENS, 3),
                joint_attention_kwargs={"attention_mask": bias},
            ).sample
        return F.mse_loss(velocity.float(), noise - clean)

    model = nn.ModuleList([pipe.transformer, pipe.text_encoder, pipe.text_encoder_2]).train()
    matrices: list[nn.Parameter] = []
    rest: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        in_block = "transformer_blocks" in name and ".linear." not in name
        (matrices if in_block and parameter.ndim == 2 else rest).append(parameter)
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.Muon(matrices, 3e-3, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 1.5e-3, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]
    fit(model, optimizers, loss_at, steps, checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("sd_npu/assets/tiny-flux"))
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--vae-steps", type=int, default=3000)
    parser.add_argument("--steps", type=int, default=9000)
    parser.add_argument("--polish-steps", type=int, default=5000)
    parser.add_argument("--images", type=int, default=40_000)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    args.checkpoints.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    tokenizer, tokenizer_2 = parts.clip_tokenizer(), parts.t5_tokenizer()
    pipe = FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=parts.vae(),
        text_encoder=parts.clip(tokenizer),
        tokenizer=tokenizer,
        text_encoder_2=parts.t5(tokenizer_2),
        tokenizer_2=tokenizer_2,
        transformer=parts.transformer(),
    )
    train_vae(pipe.vae, args.vae_steps, args.checkpoints / "vae.pt")
    if args.compile:  # the pattern matcher would put the fused attention back
        pipe.transformer.compile_repeated_blocks(dynamic=False, options={"pattern_matcher": False})
    train_transformer(pipe, args.images, args.steps, args.checkpoints / "transformer.pt", polish=False)
    train_transformer(pipe, args.images, args.polish_steps, args.checkpoints / "polish.pt", polish=True)
    pipe.vae.to(memory_format=torch.contiguous_format)
    pipe.to(torch.float16).save_pretrained(args.out)
    # With no dtype given, diffusers loads in float32 and transformers in the config's. They must agree.
    for name in ("text_encoder", "text_encoder_2"):
        config = pipe.components[name].config
        config.dtype = torch.float32
        config.save_pretrained(args.out / name)


if __name__ == "__main__":
    main()
