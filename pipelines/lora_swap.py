"""One image for each LoRA, with no compile between them: `python pipelines/lora_swap.py A.safetensors B.safetensors`.

A LoRA may touch only layers that the first one does, and none in the text encoders.
"""

import torch
import typer
from diffusers import FluxPipeline

import sd_npu


def main(
    loras: list[str],
    prompt: str = "a lighthouse at dusk",
    model: str = "black-forest-labs/FLUX.1-dev",
    size: int = 1024,
    steps: int = 28,
    max_rank: int = 64,
) -> None:
    card = torch.accelerator.current_accelerator(check_available=True)  # an NPU, a GPU or None
    pipe = FluxPipeline.from_pretrained(model, torch_dtype=torch.bfloat16 if card else torch.float32)
    sd_npu.accelerate(pipe.to(card or "cpu"))
    pipe.enable_lora_hotswap(target_rank=max_rank)
    request = {"height": size, "width": size, "num_inference_steps": steps}
    for index, lora in enumerate(loras):
        pipe.load_lora_weights(lora, adapter_name="style", hotswap=index > 0, use_safetensors=True)
        pipe(prompt, **request, generator=torch.Generator().manual_seed(0)).images[0].save(f"out-{index}.png")
        print(f"{lora}: {sd_npu.report(pipe).to_dict()['compiles']} compiles so far")


if __name__ == "__main__":
    typer.run(main)
