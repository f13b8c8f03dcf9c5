"""The lines of Python that draw what the page draws."""

from dataclasses import dataclass
from typing import Any

import torch

from ..serving.pictures import FPS
from ..serving.schedulers import SchedulerChoice, choose_scheduler
from .form import Form, Order


@dataclass(frozen=True)
class Loaded:
    """How the server has made its pipeline."""

    device: torch.device
    dtype: torch.dtype
    lora: str | None = None
    lora_scale: float = 1.0
    offload: bool = False
    tile_vae: bool = False
    scheduler: SchedulerChoice | None = None


def _keywords(given: dict[str, Any]) -> str:
    return "".join(f", {name}={value!r}" for name, value in given.items())


def snippet(form: Form, loaded: Loaded, order: Order, with_picture: bool) -> str:
    """The code for one order. Whatever a visitor has typed goes through `repr`."""
    source, request = form.source, {name: repr(value) for name, value in order.request.items()}
    name = source.name if source.hub == "huggingface" else str(source.configs)
    model = "sd_npu.tiny_flux_path()" if form.is_toy else repr(name)
    solver = loaded.scheduler and choose_scheduler(source, loaded.scheduler)
    classes = [source.pipeline.__name__, *(solver[:1] if solver else ())]
    imports = ["import torch", f"from diffusers import {', '.join(classes)}"]
    if form.is_video:
        imports.append("from diffusers.utils import export_to_video")
    if with_picture or source.needs_picture:
        imports.append("from PIL import Image, ImageOps")
        picture = "ImageOps.exif_transpose(Image.open('input.png')).convert('RGB')"
        request[str(source.picture_argument)] = picture if source.edits else f"ImageOps.fit({picture}, {order.size})"
    lines = [*imports, "", "import sd_npu", ""]
    settings = _keywords({"torch_dtype": source.dtypes(loaded.dtype), **source.absent})
    lines.append(f"pipe = {source.pipeline.__name__}.from_pretrained({model}{settings})")
    if solver:
        lines.append(f"pipe.scheduler = {solver[0]}.from_config(pipe.scheduler.config{_keywords(solver[1])})")
    if loaded.lora:
        lines.append(f"pipe.load_lora_weights({loaded.lora!r}, adapter_name='lora')")
        lines.append(f"pipe.set_adapters('lora', {loaded.lora_scale!r})")
    lines.append(f"pipe.{'enable_model_cpu_offload(device=' if loaded.offload else 'to('}{str(loaded.device)!r})")
    lines += ["pipe.vae.enable_tiling()"] * loaded.tile_vae
    lines += [order.options.as_call().replace('"', "'"), "result = pipe("]
    lines += [f"    {name}={value}," for name, value in request.items()]
    lines += [f"    generator=torch.Generator().manual_seed({order.seed}),", ")"]
    save = (
        f"export_to_video(result.frames[0], 'out.mp4', fps={FPS})"
        if form.is_video
        else "result.images[0].save('out.png')"
    )
    return "\n".join([*lines, save])
