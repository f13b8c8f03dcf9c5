"""Picks the device and the dtype, and loads a pipeline onto it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch

from ..api import accelerate
from ..compiler.backends.base import GraphBackend
from ..devices import ascend
from ..devices.choice import pick_device, pick_dtype
from ..errors import OptionError, UnsupportedError
from ..options import DTYPE_NAMES, Options
from . import modular
from .hubs import fetch_lora
from .lora import Lora, check_lora, experts_for
from .lora_loading import load_loras
from .schedulers import SchedulerChoice, choose_scheduler
from .source import ModelSource


def placement(device_name: str, dtype_name: str, options: Options) -> tuple[torch.device, torch.dtype]:
    device = pick_device(device_name)
    if device.type != "cpu" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        cards, needed = torch.get_device_module(device).device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if cards < needed:
            raise UnsupportedError(f"{needed} ranks need {needed} cards on this host, which has {cards}")
        device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", "0")))
    dtype = pick_dtype(device) if dtype_name == "auto" else getattr(torch, DTYPE_NAMES.get(dtype_name, dtype_name))
    if device.type == "npu" or options.asks_for_ascend:
        ascend.require_dtype(ascend.current_chip(), dtype)
    if (
        device.type == "npu"
        and options.graph == "inductor"
        and (why := GraphBackend("inductor").unsupported_reason(device))
    ):
        raise UnsupportedError(why)
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    return device, dtype


def ready_pipeline(
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    loras: Sequence[Lora],
    offload: bool,
    before_moving: Options | None = None,
    scheduler: SchedulerChoice | None = None,
    tile_vae: bool = False,
) -> Any:
    """Loads the pipeline onto the device. With `before_moving` it is accelerated first: it may fit only so."""
    solver = scheduler and choose_scheduler(source, scheduler)
    if tile_vae and not source.vae_config:
        raise OptionError(f"this {source.pipeline.__name__} has no VAE, so it takes no --tile-vae")
    if loras and not hasattr(source.pipeline, "load_lora_weights"):
        raise OptionError(f"{source.pipeline.__name__} takes no --lora")
    loras = [replace(lora, name=fetch_lora(lora.name, source.hub)) for lora in loras]
    for lora in loras:
        check_lora(lora.name)
        experts_for(lora, list(source.parts))
    pipe = source.load(dtype)
    if solver:
        pipe.scheduler = getattr(diffusers, solver[0]).from_config(pipe.scheduler.config, **solver[1])
    if tile_vae:
        pipe.vae.enable_tiling()
    load_loras(pipe, loras)
    if before_moving is not None:
        accelerate(pipe, **vars(before_moving))
    if offload and source.workflow:
        modular.offload(pipe, device)
    elif offload:
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.to(device)
    return pipe


def accelerated_pipeline(
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    loras: Sequence[Lora],
    offload: bool,
    options: Options,
    scheduler: SchedulerChoice | None,
    tile_vae: bool,
) -> Any:
    shrinks = options.quantize or options.offload_modulation or options.quantize_text_encoder or options.moves_weights
    pipe = ready_pipeline(source, device, dtype, loras, offload, options if shrinks else None, scheduler, tile_vae)
    return pipe if shrinks else accelerate(pipe, **vars(options))
