"""How the peak memory of a Wan step grows with the token count: `python -m benchmarks.wan_memory [wan-ti2v]`."""

import sys
from functools import partial

import torch

import sd_npu
from sd_npu.devices.choice import pick_device, pick_dtype
from sd_npu.devices.runtime import device_name
from sd_npu.diagnostics import workloads
from sd_npu.diagnostics.meters import peak_bytes_of
from sd_npu.diagnostics.step_inputs import step_inputs

ROWS, COLUMNS = 25, 40  # a thousand tokens a frame


@torch.no_grad()
def main(family: str = "wan") -> None:
    device = pick_device("auto")
    model = workloads.real_width_model(family, device, pick_dtype(device))
    del model.blocks[1:]  # blocks run one after another, so one shows the peak
    print(f"{family}, {model.dtype}, measured on {device_name(device)}")
    for name in ("eager diffusers", "sd_npu"):
        if name == "sd_npu":
            sd_npu.accelerate(model, verify=False)  # the check would run stock
            for frames in (2, 3):  # the second size compiles the graph that takes any
                model(**step_inputs(model, 8, 8, frames))
        for frames in (2, 20):
            peak = peak_bytes_of(partial(model, **step_inputs(model, ROWS, COLUMNS, frames)), device)
            shown = "not measurable here" if peak is None else f"{peak / 1e6:,.0f} MB above the weights"
            print(f"{name}, {frames * ROWS * COLUMNS:,} tokens: {shown}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
