"""A whole request of a real-width Flux, by the clock: `python -m benchmarks.request_speed`.

Random weights respond wildly to the timestep, and the cache's guard would rightly skip little. So the model is made
to ignore the timestep's fast frequencies. That changes no cost, and the steps computed are printed.
"""

from functools import partial
from typing import Any

import diffusers
import torch
import typer

import sd_npu
from sd_npu.devices.choice import pick_device
from sd_npu.devices.runtime import device_name, seconds_of
from sd_npu.diagnostics import workloads
from sd_npu.diagnostics.step_inputs import step_inputs
from sd_npu.interop.copies import hookless_copy

_FAST_FREQUENCIES = 80  # of 128: those that turn by more than about half a circle over the schedule


def main(size: int = 512, steps: int = 28, dtype: str = "float32", device: str = "auto", rounds: int = 1) -> None:
    where = pick_device(device)
    model = workloads.real_width_model("flux", where, getattr(torch, dtype))
    embedder = model.time_text_embed.timestep_embedder.linear_1
    embedder.weight.data.unflatten(1, (2, -1))[..., :_FAST_FREQUENCIES] = 0
    inputs = step_inputs(model, 1, 1)
    request = {"prompt_embeds": inputs["encoder_hidden_states"], "pooled_prompt_embeds": inputs["pooled_projections"]}

    def pipeline() -> Any:
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        pipe = diffusers.FluxPipeline(scheduler, None, None, None, None, None, hookless_copy(model))
        pipe.set_progress_bar_config(disable=True)
        return partial(pipe, **request, height=size, width=size, output_type="latent")

    eager, ours = pipeline(), pipeline()
    sd_npu.accelerate(ours.func, quantize="int8", cache="balanced")
    for generate in (eager, ours):
        generate(num_inference_steps=1)
    print(f"Measured on {device_name(where)}, {dtype}, {size} px, {steps} steps")
    for _ in range(rounds):
        before, after = (seconds_of(partial(generate, num_inference_steps=steps), where) for generate in (eager, ours))
        counts = sd_npu.report(ours.func).cache
        print(f"eager {before:.1f} s, int8 + balanced {after:.1f} s: {before / after:.2f}x, {counts}", flush=True)


if __name__ == "__main__":
    typer.run(main)
