"""Z-Image Turbo: `python pipelines/z_image.py --help`."""

import torch
import typer
from diffusers import ZImagePipeline

import sd_npu


def main(
    prompt: str = "a tea house by a lake, with a sign that reads 西湖",
    model: str = "Tongyi-MAI/Z-Image-Turbo",
    size: int = 1024,
    steps: int = 9,
    guidance: float = 0.0,  # Turbo is distilled to need none
) -> None:
    card = torch.accelerator.current_accelerator(check_available=True)  # an NPU, a GPU or None
    pipe = ZImagePipeline.from_pretrained(model, torch_dtype=torch.bfloat16 if card else torch.float32)
    sd_npu.accelerate(pipe.to(card or "cpu"))
    request = {"height": size, "width": size, "num_inference_steps": steps, "guidance_scale": guidance}
    pipe(prompt, **request, generator=torch.Generator().manual_seed(0)).images[0].save("out.png")
    print(sd_npu.report(pipe))


if __name__ == "__main__":
    typer.run(main)
