"""One Wan 1.3B block, sparse, beside eager diffusers: `python -m benchmarks.sparse_block step`, `request`.

The weights are random, so attention has no structure, and the guard would rightly raise the density. It still runs and
is paid for, with a tolerance that nothing exceeds. The density that was reached is printed.
"""

import statistics
from functools import partial
from typing import Any

import diffusers
import torch
import typer

import sd_npu
from sd_npu.devices.choice import pick_device, pick_dtype
from sd_npu.devices.runtime import device_name, seconds_of
from sd_npu.diagnostics import workloads
from sd_npu.diagnostics.meters import peak_bytes_of
from sd_npu.diagnostics.step_inputs import step_inputs
from sd_npu.interop.copies import hookless_copy

app = typer.Typer()
ROWS, COLUMNS = 30, 52  # tokens, at 832 x 480 px
SPARSE = sd_npu.Sparse(tolerance=float("inf"))
_FAST_FREQUENCIES = 80  # as in request_speed.py


def _model(dtype: str) -> Any:
    device = pick_device("auto")
    model = workloads.real_width_model("wan", device, pick_dtype(device) if dtype == "auto" else getattr(torch, dtype))
    del model.blocks[1:]
    print(f"Measured on {device_name(device)}, {model.dtype}")
    return model


@app.command()
def step(frames: int = 21, dtype: str = "auto", rounds: int = 3) -> None:
    """A step's time at that many latent frames, and its peak memory at a quarter, a half and all of them."""
    model = _model(dtype)
    contenders = {
        "eager diffusers": model,
        "dense": sd_npu.accelerate(hookless_copy(model), verify=False),
        "sparse": sd_npu.accelerate(hookless_copy(model), verify=False, attention=SPARSE),
    }
    for count in (frames // 4, frames // 2, frames):
        run = partial(contenders["sparse"], **step_inputs(model, ROWS, COLUMNS, count))
        run()
        megabytes = (peak_bytes_of(run, model.device) or 0) / 1e6
        print(f"{count * ROWS * COLUMNS:,} tokens: {megabytes:,.0f} MB above the weights")
    contenders["dense"](**run.keywords)
    times = [[seconds_of(partial(x, **run.keywords), model.device) for x in contenders.values()] for _ in range(rounds)]
    medians = list(map(statistics.median, zip(*times, strict=True)))
    for name, seconds in zip(contenders, medians, strict=True):
        print(f"{name}: {seconds:.1f} s, {medians[0] / seconds:.2f}x")
    print(sd_npu.report(contenders["sparse"]).attention)


@app.command()
def request(frames: int = 11, steps: int = 20, dtype: str = "auto") -> None:
    """A whole request with sparse attention, the balanced cache and int8, by the clock."""
    model = _model(dtype)
    model.condition_embedder.time_embedder.linear_1.weight.data.unflatten(1, (2, -1))[..., :_FAST_FREQUENCIES] = 0
    settings = {"height": 16 * ROWS, "width": 16 * COLUMNS, "num_frames": 4 * frames - 3, "guidance_scale": 1}
    settings["prompt_embeds"] = step_inputs(model, 1, 1)["encoder_hidden_states"]

    def pipeline() -> Any:
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        pipe = diffusers.WanPipeline(None, None, None, scheduler, hookless_copy(model))
        pipe.set_progress_bar_config(disable=True)
        return partial(pipe, **settings, output_type="latent")

    eager, ours = pipeline(), pipeline()
    sd_npu.accelerate(ours.func, attention=SPARSE, cache="balanced", quantize="int8")
    ours(num_inference_steps=2)
    before, after = (
        seconds_of(partial(generate, num_inference_steps=steps), model.device) for generate in (eager, ours)
    )
    print(f"{frames * ROWS * COLUMNS:,} tokens: eager {before:.0f} s, sd_npu {after:.0f} s, {before / after:.2f}x")
    print(sd_npu.report(ours.func))


if __name__ == "__main__":
    with torch.no_grad():
        app()
