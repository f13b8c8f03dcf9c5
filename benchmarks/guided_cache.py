"""The step cache under true CFG, against as many plain steps: `python -m benchmarks.guided_cache`.

Each batch has twelve prompts of two shapes, the toy's hardest kind.
"""

import random
import statistics
from itertools import count, islice
from typing import Any

import diffusers
import torch
import typer
from torch import Tensor

import sd_npu
from pipelines.tiny_flux import shapes
from sd_npu.diagnostics.metrics import psnr
from sd_npu.switching import switch_cache

_PROMPTS = 12


def _generate(pipe: Any, seed: int, cfg: float, steps: int, cache: Any = None) -> Tensor:
    rng = random.Random(seed)
    prompts = list(islice((x for _ in count() if len((x := shapes.scene(rng)[1]).split()) > 3), _PROMPTS))
    request = {"height": shapes.SIZE, "width": shapes.SIZE, "max_sequence_length": 12, "output_type": "pt"}
    request |= {"true_cfg_scale": cfg, "negative_prompt": [""] * _PROMPTS, "num_inference_steps": steps}
    switch_cache(pipe, cache)
    return pipe(prompts, **request, generator=torch.Generator().manual_seed(seed)).images


def main(
    model: str = str(sd_npu.tiny_flux_path()), cache: str = "fast", cfg: float = 4, steps: int = 28, batches: int = 4
) -> None:
    pipe = sd_npu.accelerate(diffusers.FluxPipeline.from_pretrained(model), compile=False)
    pipe.set_progress_bar_config(disable=True)
    for seed in range(100, 100 + batches):
        uncached, cached = _generate(pipe, seed, cfg, steps), _generate(pipe, seed, cfg, steps, cache)
        computed = (sd_npu.report(pipe).cache or {})["computed"]
        plain = _generate(pipe, seed, cfg, computed)
        ours, theirs = (statistics.fmean(map(psnr, images, uncached)) for images in (cached, plain))
        print(f"{computed} steps: {cache} {ours:.1f} dB, plain {theirs:.1f} dB, {ours - theirs:+.1f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
