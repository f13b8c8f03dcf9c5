"""Memory, measured on a CPU: `python -m benchmarks.memory --help`. Each figure comes from a process of its own."""

import hashlib
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import diffusers
import torch
import typer
from accelerate import init_empty_weights
from safetensors.torch import save_file

import sd_npu
from sd_npu.devices.runtime import device_name
from sd_npu.diagnostics import workloads
from sd_npu.diagnostics.meters import peak_bytes_of
from sd_npu.diagnostics.step_inputs import step_inputs

app, CPU = typer.Typer(), torch.device("cpu")
_SHARD_BYTES = 4e9


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _show(name: str, count: float) -> None:
    print(f"{name}: {count / 1e9:.2f} GB", flush=True)


def _write_random(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """A shard at a time, so that the model need not fit in memory."""
    model.save_config(folder)
    shard, places = dict[str, torch.Tensor](), dict[str, str]()
    weights = list(model.named_parameters())
    for name, weight in weights:
        is_scale = weight.ndim == 1 and name.endswith("weight")
        noise = torch.empty(weight.shape).uniform_(-1, 1)
        shard[name] = noise.mul_(weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1).add_(is_scale).to(dtype)
        if sum(x.nbytes for x in shard.values()) > _SHARD_BYTES or name == weights[-1][0]:
            file = f"diffusion_pytorch_model-{len(set(places.values())) + 1:05}.safetensors"
            save_file(shard, folder / file)
            places |= dict.fromkeys(shard, file)
            shard.clear()
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )


@app.command()
def make(folder: Path) -> None:
    """Writes FLUX.1-dev's transformer, of full size and depth, with random weights."""
    torch.manual_seed(0)
    with init_empty_weights():
        model = diffusers.FluxTransformer2DModel(guidance_embeds=True)
    _write_random(model, folder, torch.bfloat16)
    _show("on disk", sum(x.stat().st_size for x in folder.iterdir()))


@app.command()
@torch.no_grad()
def step(folder: Path, memory: str = "6GB", size: int = 256, steps: int = 2) -> None:
    """Steps with that transformer, or with what `sd-npu quantize` has made of it."""
    torch.compile(torch.sin)(torch.ones(8))  # the compiler belongs to the interpreter's own
    load, accelerate = sd_npu.load_quantized, sd_npu.accelerate
    _show("the interpreter's own", own := _status("VmRSS"))
    start = time.perf_counter()
    if (folder / "sd_npu_quantized.json").is_file():
        model = load(folder, memory=memory)
    else:
        model = diffusers.FluxTransformer2DModel.from_pretrained(folder, torch_dtype=torch.bfloat16)
        accelerate(model, memory=memory)
    _show(f"peak beyond that, after loading for {time.perf_counter() - start:.0f} s", _status("VmHWM") - own)
    inputs = step_inputs(model, size // 16, size // 16)
    for _ in range(steps):
        start, output = time.perf_counter(), model(**inputs).sample
        digest = hashlib.sha256(output.float().numpy()).hexdigest()[:16]
        facts = f"{time.perf_counter() - start:.0f} s, output {digest}, finite: {bool(output.isfinite().all())}"
        _show(f"peak beyond that, after a step of {facts}", _status("VmHWM") - own)
    print(sd_npu.report(model))


@app.command()
@torch.no_grad()
def streaming(folder: Path, rounds: int = 9, size: int = 512, blocks: int = 6) -> None:
    """Times a real-width Flux with half of its blocks streamed, and with all resident."""
    with init_empty_weights():
        model = diffusers.FluxTransformer2DModel(num_layers=0, num_single_layers=blocks)
    _write_random(model, folder, torch.float32)
    resident, streamed = (diffusers.FluxTransformer2DModel.from_pretrained(folder) for _ in range(2))
    inputs = step_inputs(resident, size // 16, size // 16)
    want = sd_npu.accelerate(resident, memory="1TB")(**inputs).sample
    block = sum(x.nbytes for x in resident.single_transformer_blocks[0].parameters())
    budget = sd_npu.report(resident).memory["peak_bytes"] - (blocks // 2 - 2.5) * block  # type: ignore[index]
    sd_npu.accelerate(resident)
    sd_npu.accelerate(streamed, memory=int(budget))
    times: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for own, each in zip(times, (resident, streamed), strict=True):
            start, output = time.perf_counter(), each(**inputs).sample
            own.append(time.perf_counter() - start)
    ratios = [b / a for a, b in zip(*times, strict=True)][1:]
    print(f"Measured on {device_name(CPU)}:", sd_npu.report(streamed).memory, "the same bits:", output.equal(want))
    print(f"resident {statistics.median(times[0][1:]):.2f} s, streamed {statistics.median(times[1][1:]):.2f} s")
    print(f"ratio {statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")


_PIPELINES = {
    "flux": "FluxPipeline",
    "wan": "WanPipeline",
    "z-image": "ZImagePipeline",
    "sd3.5": "StableDiffusion3Pipeline",
}


@app.command()
@torch.no_grad()
def request(folder: Path, size: int, frames: int, memory: str | None = None) -> None:
    """The peak of a first step and a decode, as `peaks` runs it."""
    index = json.loads((folder / "model_index.json").read_text())
    torch.compile(torch.sin)(torch.ones(8))
    accelerate, parts = sd_npu.accelerate, {}

    def run() -> None:
        parts.update({x: getattr(diffusers, index[x][1]).from_pretrained(folder / x) for x in ("transformer", "vae")})
        accelerate(type("Pipeline", (), {"components": parts})(), memory=memory)
        latent_frames = 1 + (frames - 1) // 4
        parts["transformer"](**step_inputs(parts["transformer"], size // 16, size // 16, latent_frames, text=512))
        parts["vae"].decode(**workloads.decode_inputs(parts["vae"], size, size, latent_frames))

    print(peak_bytes_of(run, CPU))


@app.command()
def peaks(folder: Path, family: str, size: int = 512, frames: int = 1, memory: str | None = None) -> None:
    """Holds the peak that `sd-npu plan` tells against the measured one, for a few blocks of real width and the VAE."""
    if not folder.exists():
        parts = {"transformer": workloads.real_width_model, "vae": workloads.real_vae}
        index: dict[str, Any] = {"_class_name": _PIPELINES[family]}
        for name, build in parts.items():
            (model := build(family, CPU, torch.float32)).save_pretrained(folder / name)
            index[name] = ["diffusers", type(model).__name__]
        (folder / "model_index.json").write_text(json.dumps(index))
        del model

    def output_of(*arguments: Any) -> str:
        line = [sys.executable, "-m", *map(str, arguments), *["--memory", str(memory)] * bool(memory)]
        return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=False).stdout

    flags = "--card", "cpu", "--dtype", "fp32", "--size", size, *["--frames", frames] * (frames > 1), "--json"
    planned = json.loads(output_of("sd_npu", "plan", folder, *flags))["choices"][bool(memory)]["device_bytes"]
    measured = int(output_of("benchmarks.memory", "request", folder, size, frames))
    print(f"{family}: planned {planned / 1e9:.2f} GB, measured {measured / 1e9:.2f} GB: {planned / measured - 1:+.0%}")


if __name__ == "__main__":
    app()
