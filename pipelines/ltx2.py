"""LTX-2, text to video with sound: `python pipelines/ltx2.py --help`."""

import torch
import typer
from diffusers import LTX2Pipeline
from diffusers.utils import encode_video

import sd_npu


def main(
    prompt: str = "rain drums on a tin roof while a cat watches from the window",
    model: str = "Lightricks/LTX-2",
    width: int = 768,
    height: int = 512,
    frames: int = 121,
    fps: int = 24,
    steps: int = 30,
) -> None:
    card = torch.accelerator.current_accelerator(check_available=True)  # an NPU, a GPU or None
    pipe = LTX2Pipeline.from_pretrained(model, torch_dtype=torch.bfloat16 if card else torch.float32)
    if card:  # its transformer and its text encoder do not fit one card together
        pipe.enable_model_cpu_offload(device=card)
    sd_npu.accelerate(pipe)
    request = {"width": width, "height": height, "num_frames": frames, "frame_rate": fps, "num_inference_steps": steps}
    result = pipe(prompt, **request, generator=torch.Generator().manual_seed(0))
    sound = {"audio": result.audio[0].float().cpu(), "audio_sample_rate": pipe.vocoder.config.output_sampling_rate}
    encode_video(result.frames[0], fps=fps, output_path="out.mp4", **sound)
    print(sd_npu.report(pipe))


if __name__ == "__main__":
    typer.run(main)
