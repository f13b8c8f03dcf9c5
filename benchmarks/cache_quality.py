"""The image quality of step caches at equal savings, on trained weights: `python -m benchmarks.cache_quality`.

cache-dit is included if it is installed. Savings are counted as blocks that ran, which is transformer FLOPs here.
"""

import copy
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, get_args

import diffusers
import torch
import typer
from torch import Tensor

import sd_npu
from pipelines.tiny_flux import shapes
from sd_npu.diagnostics.metrics import psnr
from sd_npu.features.quantize.selection import block_layers
from sd_npu.ops.formats import FORMATS
from sd_npu.options import QuantizeChoice
from sd_npu.options.cache import PRESETS
from sd_npu.runtime.model_parts import ModelParts

Change = Callable[[Any], Any]


@contextmanager
def _counting_blocks(model: Any) -> Iterator[list[None]]:
    """Double and single blocks cost the same. Each that runs calls its query layer once."""
    calls: list[None] = []
    layers = [layer for name, layer in model.named_modules() if name.endswith("attn.to_q")]
    handles = [layer.register_forward_hook(lambda *_: calls.append(None)) for layer in layers]
    yield calls
    for handle in handles:
        handle.remove()


def _peers() -> Iterator[tuple[str, str, Change]]:
    for threshold in (0.1, 0.2, 0.4):
        config = diffusers.FirstBlockCacheConfig(threshold=threshold)
        yield "diffusers", f"first block {threshold}", lambda pipe, config=config: pipe.transformer.enable_cache(config)  # type: ignore[misc]
    if find_spec("cache_dit") is None:
        return
    import cache_dit

    for threshold, order in itertools.product((0.1, 0.2, 0.4, 0.8), (0, 1)):
        blocks = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=3, residual_diff_threshold=threshold)
        taylor = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None
        change = partial(cache_dit.enable_cache, cache_config=blocks, calibrator_config=taylor)
        yield "cache-dit", f"threshold {threshold}, order {order}", change


@torch.no_grad()
def _round_plainly(pipe: Any) -> None:
    """The layers that sd_npu quantises, to sixteen levels between the ends of each of its groups."""
    for layer in block_layers(ModelParts.within(pipe), FORMATS["int4-weights"]):
        groups = layer.weight.view(layer.out_features, -1, min(64, layer.in_features // 2))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        groups.copy_(((groups - low) / (step := (high - low) / 15)).round() * step + low)


def main(
    model: str = str(sd_npu.tiny_flux_path()),
    prompts: int = 32,
    steps: int = 28,
    text_tokens: int = 32,
    cfg: float = 1.0,
    shift: float | None = None,
    unipc: bool = False,
    peers: bool = True,
    quantize: bool = False,
) -> None:
    stock = diffusers.FluxPipeline.from_pretrained(model)
    stock.set_progress_bar_config(disable=True)
    if unipc:
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift or 3.0}
        stock.scheduler = diffusers.UniPCMultistepScheduler(**flow)
    elif shift is not None:
        stock.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    rng = random.Random(0)
    captions = [shapes.scene(rng)[1] for _ in range(prompts)]
    request = {"height": shapes.SIZE, "width": shapes.SIZE, "output_type": "pt", "max_sequence_length": text_tokens}
    request |= {"true_cfg_scale": cfg, "negative_prompt": ""} if cfg > 1 else {}

    def generate(change: Change, steps: int) -> tuple[list[Tensor], int]:
        pipe = copy.deepcopy(stock)
        pipe.__class__ = type("FluxPipeline", (diffusers.FluxPipeline,), {})  # cache-dit patches the class
        with _counting_blocks(pipe.transformer) as calls:
            change(pipe)
            seeded = ((caption, torch.Generator().manual_seed(seed)) for seed, caption in enumerate(captions))
            images = [pipe(x, **request, num_inference_steps=steps, generator=seed).images for x, seed in seeded]
        return images, len(calls)

    def show(name: str, change: Change, steps: int) -> float:
        images, blocks = generate(change, steps)
        scores = [psnr(*pair) for pair in zip(images, uncached, strict=True)]
        print(
            f"{name:42}{all_blocks / blocks:5.2f}x{statistics.fmean(scores):7.1f} dB, worst {min(scores):.1f}",
            flush=True,
        )
        return all_blocks / blocks

    uncached, all_blocks = generate(lambda pipe: None, steps)
    for preset, settings in () if quantize else PRESETS.items():
        saving = show(f"sd_npu: {preset}", partial(sd_npu.accelerate, cache=settings, compile=False), steps)
        show("fewer steps", lambda pipe: None, round(steps / saving))
    for mode in get_args(QuantizeChoice) if quantize else ():
        show(f"sd_npu: {mode}", partial(sd_npu.accelerate, quantize=mode, compile=False), steps)
    if quantize:
        show("plain rounding to 4 bits", _round_plainly, steps)
        show("sd_npu: text encoders", partial(sd_npu.accelerate, quantize_text_encoder=True, compile=False), steps)
    for peer, setting, change in _peers() if peers and not quantize else ():
        show(f"{peer}: {setting}", change, steps)


if __name__ == "__main__":
    typer.run(main)
