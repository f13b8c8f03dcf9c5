"""Qwen-Image: `python pipelines/qwen_image.py --help`."""

import torch
import typer
from diffusers import QwenImagePipeline

import sd_npu


def main(
    prompt: str = "a shop sign that reads 欢迎光临",
    model: str = "Qwen/Qwen-Image",
    size: int = 1024,
    steps: int = 50,
) -> None:
    card = torch.accelerator.current_accelerator(check_available=True)  # an NPU, a GPU or None
    pipe = QwenImagePipeline.from_pretrained(model, torch_dtype=torch.bfloat16 if card else torch.float32)
    # The pipeline's weights are 58 GB. This keeps 13 GB of them off the card, and so comes before the move.
    sd_npu.accelerate(pipe, offload_modulation=True).to(card or "cpu")
    request = {"height": size, "width": size, "num_inference_steps": steps, "negative_prompt": " "}
    pipe(prompt, **request, generator=torch.Generator().manual_seed(0)).images[0].save("out.png")
    print(sd_npu.report(pipe))


if __name__ == "__main__":
    typer.run(main)
