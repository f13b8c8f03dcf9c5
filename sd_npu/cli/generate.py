"""`sd-npu generate`: a prompt in, a picture or a video out."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..assets import TINY_FLUX_NOTICE
from ..errors import OptionError
from ..options import Options
from ..serving.hubs import model_or_toy
from ..serving.pictures import FPS, STILLS, VIDEOS, encode, read_picture
from ..sizes import to_size
from . import flags
from .files import check_writable, save_file
from .ranks import as_ranks, is_first
from .terminal import progress_bars, quieten_libraries, remarks, step_bars, warn


def generate(
    prompt: Annotated[
        str | None, typer.Argument(help='What to draw, such as "a red circle", if the model takes it.')
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .png, .jpg or .webp; a .mp4 or .gif. Default: out.png or out.mp4."),
    ] = None,
    model: flags.Model = None,
    size: flags.Size = None,
    steps: flags.Steps = None,
    scheduler: flags.Scheduler = None,
    guidance: flags.Guidance = None,
    negative_prompt: flags.NegativePrompt = None,
    image: flags.Picture = None,
    mask: flags.Mask = None,
    last_image: flags.LastImage = None,
    named_inputs: flags.Input = None,
    strength: flags.Strength = None,
    frames: flags.Frames = None,
    fps: Annotated[int, typer.Option(min=1, max=50, help="Of a video.")] = FPS,
    offload: flags.Offload = False,
    seed: flags.Seed = 0,
    lora: flags.Loras = None,
    lora_scale: flags.LoraScale = None,
    lora_expert: flags.LoraExpert = None,
    compare: Annotated[bool, typer.Option("--compare", help="Run stock too: times, PSNR, and both pictures.")] = False,
    exported: Annotated[Path | None, typer.Option(help="Run this folder from `sd-npu export`.")] = None,
    hub: flags.Hub = "huggingface",
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    compile: flags.Compile = "blocks",
    graph: flags.Graph = "auto",
    kernels: flags.KernelsFlag = "auto",
    gelu: flags.Gelu = "auto",
    verify: flags.Verify = True,
    cache: flags.CacheFlag = None,
    quantize: flags.Quantize = None,
    attention: flags.Attention = "dense",
    pin: flags.Pin = None,
    offload_modulation: flags.OffloadModulation = False,
    cards: flags.Cards = None,
    tile_vae: flags.TileVae = False,
) -> None:
    """Draw a picture or a video with an accelerated pipeline, and report what was fused."""
    features = {"cache": cache, "quantize": quantize, "offload_modulation": offload_modulation}
    options = flags.to_options(
        compile, graph, kernels, gelu, verify, attention=attention, pin=flags.to_pins(pin), **features
    )
    if prompt is None and model is None:
        raise typer.BadParameter('say what to draw, such as "a red circle"', param_hint="PROMPT")
    pixels = None if size is None else to_size(size)
    if not (math.isfinite(guidance or 0) and math.isfinite(strength or 0)):
        raise OptionError("--guidance and --strength must be finite numbers")
    if exported is not None and (lora or options != Options(verify=verify)):
        raise OptionError(
            "an export is compiled already: it takes no --lora, and no option of acceleration but --verify"
        )
    name = model_or_toy(model)
    loras = flags.to_loras(lora, lora_scale, lora_expert)
    output = output and output.expanduser()
    if is_first():
        check_writable(output or Path("out.png"), (*STILLS, *VIDEOS))
    picture = None if image is None else read_picture(image)
    inputs = flags.to_inputs(mask, last_image, named_inputs)
    ranks = as_ranks(cards, device)
    if exported is not None and ranks > 1:
        raise OptionError("an export runs on one card")

    quieten_libraries()
    with progress_bars() as bars:
        loading_task = bars.add_task("Loading", total=2)
        from ..api import accelerate, report
        from ..devices.choice import device_name
        from ..diagnostics.metrics import psnr
        from ..exporting import manifest
        from ..exporting.loading import load_export
        from ..serving import loading
        from ..serving.drawing import draw, side_by_side
        from ..serving.request import build_request
        from ..serving.source import ModelSource

        bars.advance(loading_task)
        where, precision = loading.placement(device, dtype, options)
        source = ModelSource.inspect(name, hub, with_picture=bool(picture or mask), with_mask=bool(mask))
        precision = source.runnable_dtype(precision, dtype)
        is_video = source.frames_per_token is not None
        output = output or Path("out.mp4" if is_video else "out.png")
        sheet = output.with_stem(f"{output.stem}.compare")
        for path in ((output, sheet) if compare else (output,)) if is_first() else ():
            check_writable(path, (*VIDEOS, *(STILLS if frames == 1 else ())) if is_video else STILLS)
        settings = {"num_inference_steps": steps, "guidance_scale": guidance, "negative_prompt": negative_prompt}
        request = build_request(
            source, pixels, picture, inputs, prompt=prompt, strength=strength, num_frames=frames, **settings
        )
        if exported is not None:
            manifest.read(exported.expanduser())
        if ranks > 1:
            options = replace(options, parallel=source.layout(request, ranks, attention == "dense"))
        shrinks = bool(quantize or offload_modulation) and not compare
        pipe = loading.ready_pipeline(
            source, where, precision, loras, offload, options if shrinks else None, scheduler, tile_vae
        )
        bars.advance(loading_task)
        if (
            "guidance_scale" in request
            and "true_cfg_scale" in source.arguments
            and source.config.get("guidance_embeds") is False
        ):
            warn("this model takes no guidance, so --guidance has no effect")

        stock = draw(pipe, request, seed, "stock", step_bars(bars, "stock", "first step")) if compare else None
        if exported is not None:
            load_export(pipe, exported, verify=verify)
        elif not shrinks:
            accelerate(pipe, **vars(options))
        first_step = "compiling and checking" if options.compile and exported is None else "checking"
        ours = draw(pipe, request, seed, "sd_npu", step_bars(bars, "sd_npu", first_step))

    if not is_first():
        return
    if pixels not in (None, drawn := (ours.pixels.shape[-1], ours.pixels.shape[-2])):
        warn("the pipeline has drawn {}x{}, the nearest size that it can".format(*drawn))
    save_file(encode(ours.frames(), output.suffix, fps), output)
    if model is None:
        remarks.print(TINY_FLUX_NOTICE, style="dim")
    typer.echo(f"{report(pipe)}\n\nMeasured on {device_name(where)}:")
    if stock is not None:
        typer.echo(f"  stock   {stock.timing()}")
    typer.echo(f"  sd_npu  {ours.timing()}")
    if stock is not None:
        ratio = (
            f"{stock.later_step_s / ours.later_step_s:.2f}x stock's speed a step; "
            if stock.later_step_s and ours.later_step_s
            else ""
        )
        typer.echo(f"  {ratio}PSNR against stock {psnr(ours.pixels, stock.pixels):.1f} dB")
        save_file(encode(side_by_side(stock, ours), sheet.suffix, fps), sheet)
    typer.echo(f"Wrote {output}" + (f" and {sheet} (stock on the left)" if compare else ""))
