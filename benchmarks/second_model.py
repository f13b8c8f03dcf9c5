"""Trains a second toy, to see whether presets carry over: `python -m benchmarks.second_model FOLDER`.

It shares the bundled model's VAE and text encoders. Its shape, optimiser, noise levels and shift differ, and it is
trained for a seventh as long. Its prompts are 12 tokens long.
"""

import random
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from torch import Tensor

import sd_npu
from pipelines.tiny_flux import train


def main(folder: Path, steps: int = 2000, images: int = 6000) -> None:
    torch.manual_seed(1)
    pipe = FluxPipeline.from_pretrained(sd_npu.tiny_flux_path())
    shape = {"num_layers": 1, "num_single_layers": 3, "num_attention_heads": 2, "attention_head_dim": 64}
    model = FluxTransformer2DModel.from_config(pipe.transformer.config, **shape, axes_dims_rope=(8, 28, 28))
    with torch.no_grad():
        latents, captions = train.encode_images(pipe.vae, images, polish=False)
        text, pooled, text_ids = pipe.encode_prompt(captions, None, max_sequence_length=train.TEXT_TOKENS)
    side = int(latents.shape[1] ** 0.5)
    image_ids = pipe._prepare_latent_image_ids(1, side, side, "cpu", torch.float32)

    def loss_at(step: int) -> Tensor:
        chosen = random.Random(step).sample(range(len(latents)), 32)
        clean, noise, sigma = latents[chosen], torch.randn_like(latents[chosen]), torch.rand(len(chosen))
        noisy = torch.lerp(clean, noise, sigma[:, None, None])
        return F.mse_loss(model(noisy, text[chosen], pooled[chosen], sigma, image_ids, text_ids).sample, noise - clean)

    with tempfile.TemporaryDirectory() as scratch:
        optimizer = torch.optim.AdamW(model.parameters(), 1.5e-3, fused=True)
        train.fit(model, [optimizer], loss_at, steps, Path(scratch, "second.pt"))
    pipe.register_modules(transformer=model, scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0))
    pipe.save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
