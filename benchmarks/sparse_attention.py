"""Sparse attention's error and speed: `python -m benchmarks.sparse_attention error PHOTO...`, `operator`, `images`.

`error` downloads facebook/dinov2-small (90 MB). It is no video model, but its attention was learnt from real images.
"""

import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
import transformers
import typer
from PIL import Image, ImageOps
from torch import Tensor

import sd_npu
from pipelines.tiny_flux import shapes
from sd_npu import ops
from sd_npu.devices.choice import pick_device, pick_dtype
from sd_npu.devices.runtime import device_name, seconds_of
from sd_npu.diagnostics.metrics import psnr, relative_error
from sd_npu.features.sparse import feature
from sd_npu.ops.sparse.attention import Attended
from sd_npu.ops.sparse.kernels import SparseKernels

app = typer.Typer()
CHECKPOINT = "google/ddpm-cifar10-32"
SIDE, PATCH, BLOCK = 64, 14, 128  # tokens a side, and DINOv2's pixels a token


def rainfusion(qkv: list[Tensor], density: float, side: int) -> Tensor:
    """Its published method: 8 x 8 patches, means of 128, a fixed share for each row, and nothing for the rest.

    The image's tokens come last, and what is before them stays dense.
    """
    text = qkv[0].shape[1] - side**2
    patches = torch.arange(side**2).view(side // 8, 8, side // 8, 8).transpose(1, 2).flatten() + text
    order = torch.cat([torch.arange(text), patches]).to(qkv[0].device)
    query, key, value = (x[:, order].transpose(1, 2) for x in qkv)
    means = [x[:, :, text:].unflatten(2, (-1, BLOCK)).mean(3) for x in (query, key)]
    scores = means[0] @ means[1].mT
    kept = scores >= scores.topk(round(density * scores.shape[-1])).values[..., -1:]
    mask = F.pad(kept.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3), (text, 0, text, 0), value=True)
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)[:, order.argsort()]


def _attention_inputs(model: Any, photo: Path) -> list[list[Tensor]]:
    """Each layer's q, k and v, of the patches alone."""
    image = ImageOps.fit(Image.open(photo).convert("RGB"), (SIDE * PATCH,) * 2)
    pixels = (torch.from_numpy(np.array(image)) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    found: list[list[Tensor]] = []

    def attend(module: Any, *qkv_and_mask: Tensor, **_: Any) -> tuple[Tensor, None]:
        query, key, value = (x.transpose(1, 2) for x in qkv_and_mask[:3])
        found.append([x[:, 1:].contiguous() for x in (query, key, value)])
        return ops.attention(query, key, value), None

    transformers.AttentionInterface.register("recorded", attend)
    model.set_attn_implementation("recorded")
    model(pixel_values=pixels.permute(2, 0, 1)[None])
    return found


@app.command()
def error(photos: list[Path], density: float = 0.25, together: int = 1) -> None:
    """The mean relative error of the output, over all twelve layers, at 4,096 tokens.

    `together` blocks of queries keep the same blocks of keys, as they do for longer sequences with AMX.
    """
    SparseKernels.blocks_together = lambda *_: together  # type: ignore[method-assign]
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", use_safetensors=True)
    errors: dict[str, list[list[float]]] = {}
    for photo in photos:
        for query, key, value in _attention_inputs(model, photo):
            ours = ops.sparse_attention(query, key, value, density, (1, SIDE, SIDE))
            both, dense = (ours, rainfusion([query, key, value], density, SIDE)), ops.attention(query, key, value)
            errors.setdefault(photo.name, []).append([relative_error(x, dense) for x in both])
    for name, layers in (errors | {"all": [x for own in errors.values() for x in own]}).items():
        own, theirs = map(statistics.fmean, zip(*layers, strict=True))
        print(f"{name:24} sd_npu {own:.3f}, RainFusion's method {theirs:.3f}: {own / theirs:.2f}x")


@app.command()
def operator(
    tokens: int = 16384,
    heads: int = 12,
    density: float = 0.25,
    dtype: str = "auto",
    rounds: int = 7,
    kernels: str = "auto",
) -> None:
    """The operator's time, selection included, against dense attention's. With "torch" a CPU takes the path of AMX."""
    device = pick_device("auto")
    precision = pick_dtype(device) if dtype == "auto" else getattr(torch, dtype)
    qkv = torch.randn(3, 1, tokens, heads, 128, generator=torch.Generator().manual_seed(0)).to(device, precision)
    choice: Any = kernels
    runs = partial(ops.attention, *qkv, kernels=choice), partial(ops.sparse_attention, *qkv, density, kernels=choice)
    times = [[seconds_of(run, device) for run in runs] for _ in range(1 + rounds)][1:]
    dense, sparse = map(statistics.median, zip(*times, strict=True))
    ratios = sorted(first / second for first, second in times)
    print(f"Measured on {device_name(device)}, {precision}, {tokens:,} tokens, {heads} heads of 128")
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"dense {dense:.2f} s, sparse {sparse:.2f} s: {statistics.median(ratios):.2f}x ({spread})")


def _toy(count: int) -> tuple[Any, Callable[[], Tensor], int]:
    """It redraws a mosaic of its own images, at 1,024 tokens. From noise alone, a large image comes out blank."""
    small, rng = diffusers.FluxPipeline.from_pretrained(sd_npu.tiny_flux_path()), random.Random(0)
    pipe, captions = (
        diffusers.FluxImg2ImgPipeline(**small.components),
        [shapes.scene(rng)[1] for _ in range(16 * count)],
    )
    request: dict[str, Any] = {"num_inference_steps": 20, "max_sequence_length": 32}
    tiles = small(captions, **request, height=64, width=64, generator=torch.Generator().manual_seed(0)).images
    request |= {"image": [diffusers.utils.make_image_grid(tiles[index::count], 4, 4) for index in range(count)]}
    request |= {"height": 256, "width": 256, "strength": 0.5, "output_type": "pt"}
    return pipe, lambda: pipe(captions[:count], **request, generator=torch.Generator().manual_seed(0)).images, 32


def _checkpoint(count: int) -> tuple[Any, Callable[[], Tensor], int]:
    """The released UNet at four times its size, where it generates textures, and its attention has 4,096 tokens."""
    unet = diffusers.UNet2DModel.from_pretrained(CHECKPOINT, use_safetensors=True, sample_size=128)
    pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler.from_pretrained(CHECKPOINT))

    def generate() -> Tensor:
        drawn = pipe(count, torch.Generator().manual_seed(0), num_inference_steps=20, output_type="np").images
        return torch.from_numpy(drawn).permute(0, 3, 1, 2)

    return pipe, generate, SIDE


@app.command()
def images(checkpoint: bool = False, count: int = 8, density: float = 0.25, sheet: Path | None = None) -> None:
    """The PSNR of a trained model's images against its dense ones. `sheet` gets a row for each method."""
    pipe, generate, side = (_checkpoint if checkpoint else _toy)(count)
    pipe.set_progress_bar_config(disable=True)
    rows = [generate()]

    def show(name: str, **changes: Any) -> None:
        settings = sd_npu.Sparse(density=density, dense_tokens=side**2 - 1, **changes)
        sd_npu.accelerate(pipe, attention=settings, compile=False)
        rows.append(generate())
        scores, reached = list(map(psnr, rows[-1], rows[0])), (sd_npu.report(pipe).attention or {})["density"]
        print(f"{name:24} density {reached:.2f}, {statistics.fmean(scores):.1f} dB, worst {min(scores):.1f}")

    def as_rainfusion(_: Any, __: Any, qkv: list[Tensor], *rest: Any) -> Attended:
        share = 1 - (1 - density) * (side**2 / qkv[0].shape[1]) ** 2
        return Attended(rainfusion(qkv, density, side), torch.tensor([share]), None)

    show("sd_npu")
    show("sd_npu, no reuse", reuse=0)
    show("sd_npu, no guard", tolerance=None)
    vars(feature)["sparse_attention"] = as_rainfusion
    show("RainFusion's method", tolerance=None)
    if sheet is not None:
        diffusers.utils.make_image_grid(diffusers.utils.pt_to_pil(2 * torch.cat(rows) - 1), len(rows), count).save(
            sheet
        )


if __name__ == "__main__":
    with torch.no_grad():
        app()
