"""Loads one part of a pipeline, and refuses weights that do not fit its config.

diffusers and transformers only log that, and go on with random weights, or without some blocks.
"""

import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from ..errors import Error, FallbackWarning
from .folders import has_vocabulary, variant_of


def class_of(library: str, name: str) -> Any:
    """None for a class that neither library has. Code that comes with a model is never imported."""
    home = {"diffusers": diffusers, "transformers": transformers}.get(library) or getattr(
        diffusers.pipelines, library, None
    )
    return cls if isinstance(cls := getattr(home, name, None), type) else None


def is_model_class(cls: Any) -> bool:
    return cls is not None and issubclass(cls, (diffusers.ModelMixin, transformers.PreTrainedModel))


def without_video(processor: Any) -> Any:
    """The processor's class, for text and pictures alone. Its part for videos needs torchvision, and is never used."""
    attributes = [name for name in processor.get_attributes() if name != "video_processor"]
    members = {"get_attributes": classmethod(lambda _: attributes), "__module__": processor.__module__}
    return type(processor.__name__, (processor,), members)


def require_vocabulary(name: str, cls: Any, folder: Path) -> None:
    is_tokenizer = cls is not None and issubclass(cls, transformers.PreTrainedTokenizerBase)
    needs_one = cls.vocab_files_names if is_tokenizer else (folder / "tokenizer_config.json").is_file()
    if needs_one and not has_vocabulary(folder):
        raise Error(f"{name} has no vocabulary, such as tokenizer.json, in {folder}. Download it again")


def _some(keys: Collection[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")


def _unnumbered(key: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "", key)


def load_part(name: str, cls: Any, folder: Path, dtype: torch.dtype) -> Any:
    if not is_model_class(cls):
        return cls.from_pretrained(folder)
    is_diffusers = issubclass(cls, diffusers.ModelMixin)
    settings = {"torch_dtype" if is_diffusers else "dtype": dtype, "variant": variant_of(folder)}
    model, found = cls.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **settings)
    if missing := found["missing_keys"]:
        raise Error(f"{name}'s weights do not fit its config.json: they lack {_some(missing)}")
    own, unused = set(map(_unnumbered, model.state_dict())), found["unexpected_keys"]
    if surplus := [key for key in unused if _unnumbered(key) in own]:
        raise Error(f"{name}'s config.json names fewer layers than its weights have: {_some(surplus)} would be dropped")
    if unused and is_diffusers:  # a text encoder's file often has a head or a decoder too
        warnings.warn(f"{name}'s config.json has no place for {_some(unused)}", FallbackWarning, stacklevel=2)
    return model
