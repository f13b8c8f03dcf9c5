"""Loads the LoRA that a user has named."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import Error, OptionError, one_line


def check_lora(name: str) -> None:
    if len(files := sorted(file.name for file in Path(name).glob("*.safetensors"))) > 1:  # diffusers would pick any
        raise OptionError(f"{name} holds several LoRAs: give the path of one of {', '.join(files)}")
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
