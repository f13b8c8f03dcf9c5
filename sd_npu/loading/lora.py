"""A LoRA that a user has named, and the experts that it is for. Free of torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from ..errors import OptionError, one_line

ExpertChoice = Literal["both", "high", "low"]
# Wan 2.2's transformers, by the noise that each removes.
EXPERTS = {"high": "transformer", "low": "transformer_2"}


@dataclass(frozen=True)
class Lora:
    name: str  # a file, a folder or a hub id
    scale: float = 1.0
    expert: ExpertChoice = "both"


def adapter_name(index: int) -> str:
    return f"lora_{index + 1}" if index else "lora"


def expert_in_name(file: str) -> str | None:
    """`high` or `low`, if the file's name says which expert it was made for."""
    found = re.search(r"(high|low)[\W_]?noise", Path(file).name, re.IGNORECASE)
    return found[1].lower() if found else None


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


def experts_for(lora: Lora, components: Sequence[str]) -> list[str]:
    """The names of the transformers that the LoRA goes into. Empty for a model that has no second one."""
    present = [name for name in EXPERTS.values() if name in components] if EXPERTS["low"] in components else []
    if lora.expert == "both":
        return present
    if EXPERTS[lora.expert] not in present:
        message = f"this model has no {lora.expert}-noise expert of two, so it takes no such $lora"
        raise OptionError.naming(message, "lora")
    return [EXPERTS[lora.expert]]
