"""Wan 2.1 and 2.2, text to video: `python pipelines/wan.py --help`."""

import torch
import typer
from diffusers import WanPipeline
from diffusers.utils import export_to_video

import sd_npu


def main(
    prompt: str = "a cat jumps onto a table",
    model: str = "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
    width: int = 832,
    height: int = 480,
    frames: int = 81,
    steps: int = 40,
) -> None:
    card = torch.accelerator.current_accelerator(check_available=True)  # an NPU, a GPU or None
    dtypes = {"default": torch.bfloat16 if card else torch.float32, "vae": torch.float32}
    pipe = WanPipeline.from_pretrained(model, torch_dtype=dtypes)
    if card:  # Wan 2.2's two transformers and its text encoder do not fit one card together
        pipe.enable_model_cpu_offload(device=card)
    sd_npu.accelerate(pipe)
    request = {"width": width, "height": height, "num_frames": frames, "num_inference_steps": steps}
    export_to_video(pipe(prompt, **request, generator=torch.Generator().manual_seed(0)).frames[0], "out.mp4", fps=16)
    print(sd_npu.report(pipe))


if __name__ == "__main__":
    typer.run(main)
