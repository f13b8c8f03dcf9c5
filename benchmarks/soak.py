"""Mixed requests through one pipeline, as a server meets them: `python -m benchmarks.soak`.

It prints the memory in use as it goes, and fails unless a last image equals a fresh pipeline's.
"""

import ctypes
import gc
import random
from contextlib import suppress
from typing import Any

import diffusers
import psutil
import torch
import typer
from diffusers import FluxPipeline

import sd_npu
from pipelines.tiny_flux import shapes


class _AbandonedError(Exception):
    pass


def _abandon(pipe: Any, step: int, timestep: Any, tensors: Any) -> Any:
    if step == 3:
        raise _AbandonedError
    return {}


def _pipeline(options: dict[str, Any]) -> Any:
    pipe = FluxPipeline.from_pretrained(sd_npu.tiny_flux_path())
    pipe.set_progress_bar_config(disable=True)
    return sd_npu.accelerate(pipe, **options)


def _random_request(rng: random.Random) -> dict[str, Any]:
    request = {side: rng.randrange(32, 97, 8) for side in ("width", "height")}
    request |= {"num_inference_steps": rng.randint(4, 16), "max_sequence_length": rng.randint(8, 48)}
    guided = {"true_cfg_scale": 2.0, "negative_prompt": ""} if rng.random() < 0.3 else {}
    abandoned = {"callback_on_step_end": _abandon} if rng.random() < 0.1 else {}
    return {"prompt": [shapes.scene(rng)[1] for _ in range(rng.randint(1, 3))], **request, **guided, **abandoned}


def _random_lora(transformer: Any) -> dict[str, torch.Tensor]:
    width = transformer.inner_dim
    layers = [f"transformer.single_transformer_blocks.{index}.attn.to_q" for index in range(4)]
    halves = {"A": (4, width), "B": (width, 4)}
    return {f"{x}.lora_{half}.weight": 0.1 * torch.randn(shape) for x in layers for half, shape in halves.items()}


def _resident_megabytes() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss / 1e6


def main(requests: int = 200, lossy: bool = False) -> None:
    diffusers.logging.set_verbosity_error()
    options = {"cache": "balanced", "quantize": "int8", "offload_modulation": True} if lossy else {}
    pipe, rng = _pipeline(options), random.Random(0)
    for index in range(1, requests + 1):
        if has_lora := rng.random() < 0.2:
            pipe.load_lora_weights(_random_lora(pipe.transformer), adapter_name="style")
        with suppress(_AbandonedError):
            pipe(**_random_request(rng))
        if has_lora:
            pipe.unload_lora_weights()
        if index % 25 == 0:
            print(f"{index:4} requests: {_resident_megabytes():.0f} MB, {sd_npu.report(pipe).compiles} compiles")
    last = {"prompt": "a red circle", "width": 64, "height": 64, "output_type": "pt"}
    used, fresh = (x(**last, generator=torch.Generator().manual_seed(0)).images for x in (pipe, _pipeline(options)))
    difference = (used - fresh).abs().max().item()
    print(f"The last image's largest difference from a fresh pipeline's: {255 * difference:.2g} of 255")
    raise typer.Exit(difference > 0.5 / 255)


if __name__ == "__main__":
    typer.run(main)
