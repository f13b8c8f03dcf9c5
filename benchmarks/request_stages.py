"""A four-step Wan request from its prompt to its MP4, by stage: `python -m benchmarks.request_stages`.

With no `--model` it has random weights: the whole VAE, and a few of the transformer's and text encoder's layers at
their real width.
"""

import time
from collections import defaultdict
from functools import partial
from typing import Any

import diffusers
import torch
import transformers
import typer

import sd_npu
from sd_npu.devices.choice import pick_device, pick_dtype
from sd_npu.devices.runtime import device_name, synchronize
from sd_npu.diagnostics import workloads
from sd_npu.generation.run import generate

_FPS = 16


def _random_pipeline(device: torch.device, dtype: torch.dtype) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(sd_npu.tiny_flux_path() / "tokenizer_2")
    config = transformers.UMT5Config(vocab_size=len(tokenizer), d_model=4096, d_ff=10240, num_layers=1, num_heads=64)
    encoder = transformers.UMT5EncoderModel(config).to(device, dtype).eval()
    vae, transformer = (build("wan", device, dtype) for build in (workloads.real_vae, workloads.real_width_model))
    return diffusers.WanPipeline(tokenizer, encoder, vae, diffusers.FlowMatchEulerDiscreteScheduler(), transformer)


def _stages(pipe: Any, request: dict[str, Any], encodes_early: bool) -> dict[str, float]:
    seconds, hooks = defaultdict[str, float](float), []

    def clock(stage: str, sign: int, *_: Any) -> None:
        synchronize(pipe.device)
        seconds[stage] += sign * time.perf_counter()

    for stage, module in {
        "text": pipe.text_encoder,
        "denoising": pipe.transformer,
        "decoding": pipe.vae.decoder,
    }.items():
        hooks += [module.register_forward_pre_hook(partial(clock, stage, -1))]
        hooks += [module.register_forward_hook(partial(clock, stage, 1))]
    start = time.perf_counter()
    result = generate(pipe, request, 0, "the model", mp4_fps=_FPS if encodes_early else None)
    clock("encoding", -1)
    result.encode(".mp4", _FPS)
    clock("encoding", 1)
    for hook in hooks:
        hook.remove()
    total = time.perf_counter() - start
    return seconds | {"the rest": total - sum(seconds.values()), "in all": total}


def main(model: str | None = None, width: int = 832, height: int = 480, frames: int = 81, steps: int = 4) -> None:
    dtype = pick_dtype(device := pick_device("auto"))
    pipe = (
        diffusers.WanPipeline.from_pretrained(model, torch_dtype=dtype).to(device)
        if model
        else _random_pipeline(device, dtype)
    )
    request = {"prompt": "a red circle", "width": width, "height": height, "num_frames": frames, "guidance_scale": 1}
    print(f"Measured on {device_name(device)}, {dtype}, {width}x{height}, {frames} frames, {steps} steps")
    for name in ("stock", "sd_npu"):
        if name == "sd_npu":  # a first request compiles and checks
            generate(sd_npu.accelerate(pipe), request | {"num_inference_steps": 1}, 0, "the model")
        stages = _stages(pipe, request | {"num_inference_steps": steps}, encodes_early=name == "sd_npu")
        print(f"{name:8}" + ", ".join(f"{stage} {x:.2f} s" for stage, x in stages.items()), flush=True)


if __name__ == "__main__":
    typer.run(main)
