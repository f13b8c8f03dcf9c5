"""Builds a model from its config alone, with its parameters on the meta device."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from .folders import read_json


def skeleton(cls: Any, folder: Path) -> Any:
    config = read_json(folder / "config.json")
    with init_empty_weights(include_buffers=False):
        if not issubclass(cls, transformers.PreTrainedModel):
            return cls.from_config(config).eval()
        model = cls._from_config(cls.config_class.from_dict(config)).eval()
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(folder / "generation_config.json"))
    model.tie_weights()  # registering them under `init_empty_weights` has untied them
    return model


def dtype_as_loaded(model: Any, key: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype that `from_pretrained` gives the weight of that name: a model keeps some in float32."""
    wide = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16 or not isinstance(model, transformers.PreTrainedModel):
        wide += getattr(model, "_keep_in_fp32_modules", None) or ()
    return torch.float32 if any(f".{part}." in f".{key}." for part in wide) else dtype


def cast_as_loaded(model: Any, dtype: torch.dtype) -> None:
    for key, weight in model.named_parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype_as_loaded(model, key, dtype))


def is_model_class(cls: Any) -> bool:
    return cls is not None and issubclass(cls, (diffusers.ModelMixin, transformers.PreTrainedModel))


def some(keys: Collection[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
