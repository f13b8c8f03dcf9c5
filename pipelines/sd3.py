"""SD3 and SD3.5: `python pipelines/sd3.py --help`."""

import torch
import typer
from diffusers import StableDiffusion3Pipeline

import sd_npu


def main(
    prompt: str = "a lighthouse at dusk",
    model: str = "stabilityai/stable-diffusion-3.5-large",
    size: int = 1024,
    steps: int = 28,
) -> None:
    card = torch.accelerator.current_accelerator(check_available=True)  # an NPU, a GPU or None
    pipe = StableDiffusion3Pipeline.from_pretrained(model, torch_dtype=torch.bfloat16 if card else torch.float32)
    sd_npu.accelerate(pipe.to(card or "cpu"))
    request = {"height": size, "width": size, "num_inference_steps": steps}
    pipe(prompt, **request, guidance_scale=3.5, generator=torch.Generator().manual_seed(0)).images[0].save("out.png")
    print(sd_npu.report(pipe))


if __name__ == "__main__":
    typer.run(main)
