"""Loads what the commands run on. Everything that can be refused from small files is refused before the weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError, safe_open

from ..devices import ascend
from ..devices.choice import pick_device, pick_dtype
from ..errors import Error, OptionError, UnsupportedError, one_line
from ..families import FAMILIES
from ..options import Options
from .flags import DTYPE_NAMES


def placement(device_name: str, dtype_name: str, options: Options) -> tuple[torch.device, torch.dtype]:
    device = pick_device(device_name)
    dtype = pick_dtype(device) if dtype_name == "auto" else getattr(torch, DTYPE_NAMES.get(dtype_name, dtype_name))
    if device.type == "npu" or options.asks_for_ascend:
        ascend.require_dtype(ascend.current_chip(), dtype)
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    return device, dtype


@dataclass(frozen=True)
class ModelSource:
    """A pipeline of a supported family, in a folder or on the hub."""

    name: str
    pixels_per_token: int

    @classmethod
    def inspect(cls, name: str) -> "ModelSource":
        if Path(name).exists() and not Path(name, "model_index.json").is_file():
            raise OptionError(f"model {name!r} is not a diffusers folder: it has no model_index.json")
        try:
            index = diffusers.DiffusionPipeline.load_config(name)
            supported = {model.__name__ for family in FAMILIES for model in family.models}
            if index.get("transformer", [None])[-1] not in supported:
                families = ", ".join(family.name for family in FAMILIES)
                raise UnsupportedError(f"model {name!r} is a {index.get('_class_name')}; the families are {families}")
            vae = diffusers.AutoencoderKL.load_config(name, subfolder="vae")
        except (OSError, ValueError) as error:
            advice = "" if Path(name).exists() else " Check the name, the network and, if it is gated, `hf auth login`."
            raise Error(f"cannot read model {name!r}: {one_line(error)}{advice}") from error
        # The VAE halves the picture at each level but the last, and a token is 2 x 2 latent pixels.
        return cls(name, 2 ** len(vae["block_out_channels"]))

    def load(self, dtype: torch.dtype) -> Any:
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
        try:
            pipe = diffusers.DiffusionPipeline.from_pretrained(self.name, torch_dtype=dtype, use_safetensors=True)
        except (OSError, ValueError, SafetensorError) as error:
            raise Error(f"cannot load model {self.name!r}: {one_line(error)}") from error
        pipe.set_progress_bar_config(disable=True)
        return pipe


def check_lora(name: str) -> None:
    if not Path(name).is_file():
        return
    if not name.endswith(".safetensors"):
        raise OptionError(f"LoRA {name!r} must be a .safetensors file: other formats can run code when loaded")
    try:
        with safe_open(name, "pt"):
            pass
    except (OSError, SafetensorError) as error:
        raise OptionError(f"LoRA {name!r} is damaged or not in safetensors format: {one_line(error)}") from error


def load_lora(pipe: Any, name: str, scale: float) -> None:
    path = Path(name)
    source, file = (str(path.parent), {"weight_name": path.name}) if path.is_file() else (name, {})
    try:
        pipe.load_lora_weights(source, adapter_name="lora", use_safetensors=True, **file)
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        raise Error(f"cannot load LoRA {name!r}: {one_line(error)}") from error
    if not pipe.get_list_adapters():  # diffusers only logs this
        raise OptionError(f"LoRA {name!r} has no weights for any layer of this model")
    pipe.set_adapters("lora", scale)
