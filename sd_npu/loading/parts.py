"""Loads one part of a pipeline, and refuses weights that do not fit its config.

diffusers and transformers only log that, and go on with random weights, or without some blocks.
"""

import math
import re
from collections import Counter
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import safe_open

from ..checkpoint import manifest
from ..checkpoint.folders import has_vocabulary, is_quantized, variant_of, weight_files
from ..checkpoint.model import read_model
from ..checkpoint.skeletons import is_model_class, some
from ..errors import Error, UnsupportedError
from .dropped_tensors import is_spare

_SCALES = re.compile(r"[._](scale_weight|weight_scale|weight_s_rel|absmax|wscales)$")


def class_of(library: str, name: str) -> Any:
    """The named class of diffusers or transformers, or None. Code that comes with a model is never imported."""
    home = {"diffusers": diffusers, "transformers": transformers}.get(library) or getattr(
        diffusers.pipelines, library, None
    )
    return cls if isinstance(cls := getattr(home, name, None), type) else None


def without_video(processor: Any) -> Any:
    """A subclass of the processor for text and images alone. Its video part needs torchvision, and is never used."""
    attributes = [name for name in processor.get_attributes() if name != "video_processor"]
    members = {"get_attributes": classmethod(lambda _: attributes), "__module__": processor.__module__}
    return type(processor.__name__, (processor,), members)


def require_libraries(name: str, cls: Any) -> None:
    """Refuses a class whose libraries are missing. transformers' placeholder for it would fail only when used."""
    if missing := vars(cls).get("_backends"):
        advice = "install the release that matches your torch" if "torchvision" in missing else "install it"
        raise UnsupportedError(f"this model's {name}, a {cls.__name__}, needs {' and '.join(missing)}: {advice}")


def is_processor_class(cls: Any) -> bool:
    return cls is not None and issubclass(cls, transformers.ProcessorMixin)


def require_vocabulary(name: str, cls: Any, folder: Path) -> None:
    is_tokenizer = cls is not None and issubclass(cls, transformers.PreTrainedTokenizerBase)
    needs_one = cls.vocab_files_names if is_tokenizer else (folder / "tokenizer_config.json").is_file()
    if needs_one and not has_vocabulary(folder):
        raise Error(f"{name} has no vocabulary, such as tokenizer.json, in {folder}. Download it again")


def _unnumbered(key: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "", key)


def require_fit(name: str, config: str, model: Any, missing: Collection[str], unused: Collection[str]) -> None:
    """Refuses weights that leave a layer random, or of which some would go unused."""
    if missing:
        raise Error(f"{name}'s weights do not fit {config}: they lack {some(missing)}")
    own = set(map(_unnumbered, model.state_dict()))
    if surplus := [key for key in unused if _unnumbered(key) in own]:
        raise Error(f"{config} names fewer layers than {name}'s weights have: {some(surplus)} would be dropped")
    dropped = [key for key in unused if not is_spare(key)]
    if not isinstance(model, diffusers.ModelMixin):  # a text encoder's file often has a head or a decoder too
        layers = {key.removesuffix(".weight") for key in model.state_dict()}
        dropped = [key for key in dropped if _is_within(key, layers)]
    refuse_dropped(name, dropped)


def _is_within(key: str, layers: Collection[str]) -> bool:
    """Whether the tensor belongs to one of these layers, under any prefix."""
    words = key.split(".")
    return any(".".join(words[start:end]) in layers for end in range(len(words)) for start in range(end))


def refuse_scales(name: str, keys: Collection[str]) -> None:
    if scales := list(filter(_SCALES.search, keys)):
        raise UnsupportedError(
            f"{name} is quantised with scales that diffusers cannot apply ({some(scales)}): use bf16 or GGUF weights"
        )


def refuse_dropped(name: str, keys: Collection[str]) -> None:
    refuse_scales(name, keys)
    if keys:
        raise UnsupportedError(f"{name} has tensors that loading would drop, which changes the result: {some(keys)}")


def stored_dtype(folder: Path) -> torch.dtype:
    """The dtype that most of a model's values have in its files."""
    dtypes, counts = {"BF16": torch.bfloat16, "F16": torch.float16}, Counter[str]()
    for file in weight_files(folder):
        with safe_open(file, "np") as tensors:
            for x in map(tensors.get_slice, tensors.keys()):
                counts[x.get_dtype()] += math.prod(x.get_shape())
    return dtypes.get(max(counts, key=counts.__getitem__, default=""), torch.float32)


def dtype_of_part(cls: Any, dtype: Any) -> Any:
    """The dtype to load a part in: `dtype`, except that Wan's VAE runs in float32, as its authors advise."""
    return torch.float32 if dtype and getattr(cls, "__name__", None) == "AutoencoderKLWan" else dtype


def load_part(name: str, cls: Any, folder: Path, dtype: torch.dtype | None) -> Any:
    if is_quantized(folder):
        return read_model(cls, folder, manifest.read(folder), dtype)
    if is_processor_class(cls):
        cls = cls if find_spec("torchvision") else without_video(cls)
        return cls.from_pretrained(folder, trust_remote_code=False)
    if not is_model_class(cls):
        return cls.from_pretrained(folder)
    settings = {
        "torch_dtype" if issubclass(cls, diffusers.ModelMixin) else "dtype": dtype,
        "variant": variant_of(folder),
    }
    model, found = cls.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **settings)
    require_fit(name, "the config.json", model, found["missing_keys"], found["unexpected_keys"])
    return model
