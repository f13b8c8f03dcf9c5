"""Wan on several cards: `torchrun --nproc-per-node 8 pipelines/several_cards.py`."""

import os

import torch
import typer
from diffusers import WanPipeline
from diffusers.utils import export_to_video

import sd_npu


def main(
    prompt: str = "a cat jumps onto a table",
    model: str = "Wan-AI/Wan2.1-T2V-14B-Diffusers",
    width: int = 832,
    height: int = 480,
    frames: int = 81,
    steps: int = 50,
) -> None:
    card = torch.accelerator.current_accelerator(check_available=True)  # an NPU, a GPU or None
    dtypes = {"default": torch.bfloat16 if card else torch.float32, "vae": torch.float32}
    pipe = WanPipeline.from_pretrained(model, torch_dtype=dtypes)
    pipe.to(f"{card.type}:{os.environ['LOCAL_RANK']}" if card else "cpu")
    sd_npu.accelerate(pipe, parallel=sd_npu.Parallel(ulysses=int(os.environ["WORLD_SIZE"])))
    pipe.vae.enable_tiling()  # the ranks then share the decoding too
    request = {"width": width, "height": height, "num_frames": frames, "num_inference_steps": steps}
    # Every rank makes the same call, with the same seed.
    video = pipe(prompt, **request, generator=torch.Generator().manual_seed(0)).frames[0]
    if os.environ["RANK"] == "0":
        export_to_video(video, "out.mp4", fps=16)
        print(sd_npu.report(pipe))


if __name__ == "__main__":
    typer.run(main)
