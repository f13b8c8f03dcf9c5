"""A real-width step in each format, against sd_npu's own exact step: `python -m benchmarks.quantized_step`."""

import statistics
from functools import partial
from typing import Any

import torch
import typer

import sd_npu
from sd_npu.devices.choice import pick_device, pick_dtype
from sd_npu.devices.runtime import device_name, seconds_of
from sd_npu.diagnostics import workloads
from sd_npu.diagnostics.step_inputs import step_inputs
from sd_npu.interop.copies import hookless_copy

_MODES: tuple[Any, ...] = None, "int8", "int8-weights", "int4-weights"


@torch.no_grad()
def main(family: str = "flux", size: int = 512, rounds: int = 5) -> None:
    dtype = pick_dtype(device := pick_device("auto"))
    stock = workloads.real_width_model(family, device, dtype)
    inputs = step_inputs(stock, size // 16, size // 16, 2 if family.startswith("wan") else 1)
    models = {mode: sd_npu.accelerate(hookless_copy(stock), quantize=mode, verify=False, pin={}) for mode in _MODES}
    steps = {mode: partial(model, **inputs) for mode, model in models.items()}
    times = [{mode: seconds_of(step, device) for mode, step in steps.items()} for _ in range(rounds + 1)][1:]
    print(f"Measured on {device_name(device)}, {dtype}, {rounds} interleaved rounds")
    for mode in _MODES:
        step, ratio = statistics.median(x[mode] for x in times), statistics.median(x[None] / x[mode] for x in times)
        print(f"{mode or 'exact':14}{step:6.2f} s {ratio:5.2f}x")


if __name__ == "__main__":
    typer.run(main)
