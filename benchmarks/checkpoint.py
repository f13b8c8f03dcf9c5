"""A released checkpoint beside eager diffusers and torch.compile: `python -m benchmarks.checkpoint`.

It downloads google/ddpm-cifar10-32 (140 MB). The variants take turns, so that a busy host slows all alike.
"""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import typer
from torch import Tensor

import sd_npu
from sd_npu.devices.choice import pick_device
from sd_npu.devices.runtime import device_name, seconds_of
from sd_npu.diagnostics.metrics import psnr

MODEL = "google/ddpm-cifar10-32"
CHANGES: dict[str, Callable[[Any], Any]] = {
    "eager": lambda pipe: None,
    "torch.compile": lambda pipe: pipe.unet.compile(),
    "sd_npu": sd_npu.accelerate,
    **{f"sd_npu, {x}": partial(sd_npu.accelerate, cache=x) for x in ("quality", "balanced", "fast")},
}


def _pipeline(scheduler: str, device: torch.device) -> Any:
    unet = diffusers.UNet2DModel.from_pretrained(MODEL, use_safetensors=True)
    pipe = diffusers.DDPMPipeline(unet, getattr(diffusers, scheduler).from_pretrained(MODEL)).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _generate(pipe: Any, outputs: int, steps: int) -> Tensor:
    generators = [torch.Generator().manual_seed(seed) for seed in range(outputs)]
    return torch.from_numpy(pipe(outputs, generators, num_inference_steps=steps, output_type="np").images)


def main(
    steps: int = 30,
    batch: int = 1,
    rounds: int = 5,
    outputs: int = 16,
    scheduler: str = "DDIMScheduler",
    device: str = "auto",
    sheet: Path | None = None,
) -> None:
    """Times requests of `batch` outputs, and judges `outputs` others. `sheet` gets those, a row for each variant.

    With no rounds, nothing is timed.
    """
    where, variants = pick_device(device), {}
    for name, change in CHANGES.items():
        if name == "torch.compile" and not rounds:
            continue
        change(pipe := _pipeline(scheduler, where))
        variants[name] = pipe, steps
    variants |= {f"eager, {steps // x} steps": (variants["eager"][0], steps // x) for x in (2, 3)}

    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(1 + rounds if rounds else 0):
        for name, (pipe, count) in variants.items():
            seconds[name].append(seconds_of(partial(_generate, pipe, batch, count), where))
    drawn = {name: _generate(pipe, outputs, count) for name, (pipe, count) in variants.items()}

    print(f"Measured on {device_name(where)}, float32, {scheduler}, {steps} steps, batch {batch}\n")
    print("| | Steps computed | First request | Later | Speed | Mean PSNR | Worst |\n|---|---|---|---|---|---|---|")
    for name, (pipe, count) in variants.items():
        decibels, counts, times = list(map(psnr, drawn[name], drawn["eager"])), sd_npu.report(pipe).cache, " | | "
        if rounds:
            first, *later = seconds[name]
            speed = statistics.median(eager / own for eager, own in zip(seconds["eager"][1:], later, strict=True))
            times = f"{first:.1f} s | {statistics.median(later):.2f} s | {speed:.2f}x"
        quality = f"{statistics.mean(decibels):.1f} dB | {min(decibels):.1f} dB"
        print(f"| {name} | {counts['computed'] if counts else count} | {times} | {quality} |")
    if sheet is not None:
        images = diffusers.utils.numpy_to_pil(torch.cat(list(drawn.values())).numpy())
        diffusers.utils.make_image_grid(images, len(drawn), outputs).save(sheet)


if __name__ == "__main__":
    typer.run(main)
