"""`load_quantized`: loads a quantised folder as an accelerated pipeline or model."""

import os
from pathlib import Path
from typing import Any

import torch

from ..api import accelerate
from ..checkpoint import manifest
from ..checkpoint.model import read_model
from ..errors import OptionError, UnsupportedError
from ..options import Options
from .parts import class_of
from .source import ModelSource


def load_quantized(path: str | os.PathLike[str], *, torch_dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Loads a folder of `save_quantized` or `sd-npu quantize`, accelerated and on the host. Move it to a card then.

    The weights stay mapped from their files, and no full-precision model is built.

    Args:
        torch_dtype: Of the activations, and of the layers that are not quantised. Default: as it was saved.
        options: Those of `accelerate`.
    """
    Options.of(**options | {"compile": "blocks"} if options.get("compile") is True else options)
    if not (folder := Path(path).expanduser()).is_dir():
        raise OptionError(f"there is no folder {folder}")
    if "class" not in (content := manifest.read(folder)):
        return accelerate(ModelSource.inspect(str(folder), "huggingface").assemble(torch_dtype), **options)
    if (cls := class_of("diffusers", content["class"]) or class_of("transformers", content["class"])) is None:
        raise UnsupportedError(f"{folder} holds a {content['class']}, which the installed diffusers lacks")
    return accelerate(read_model(cls, folder, content, torch_dtype), **options)
