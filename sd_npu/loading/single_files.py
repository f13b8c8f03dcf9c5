"""Loads a denoiser from one .safetensors or .gguf file, and refuses weights that do not fit the model's config.

diffusers would drop what has no place, such as further blocks or the scales of fp8 weights, and generate without it.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.models.model_loading_utils import load_gguf_checkpoint
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import Error, OptionError, UnsupportedError, one_line
from .dropped_tensors import converted
from .lora import EXPERTS, expert_in_name
from .parts import refuse_scales, require_fit

_PREFIX = "model.diffusion_model."  # of the denoiser, in a file that may hold other models too
Weights = dict[str, Tensor]


def assign_files(files: Sequence[str], denoisers: Collection[str], first: str) -> dict[str, str]:
    """The file for each denoiser. Two experts take them in order, unless a file's name says which it is."""
    places = list(EXPERTS.values()) if set(EXPERTS.values()) <= set(denoisers) else [first]
    if len(files) > len(places):
        raise OptionError(f"--transformer is given {len(files)} times, and this model has {len(places)}")
    named = [EXPERTS.get(expert_in_name(file) or "") if len(places) > 1 else None for file in files]
    free = (place for place in places if place not in named)
    assigned = {place or next(free): file for place, file in zip(named, files, strict=True)}
    if len(assigned) < len(files):
        raise OptionError(f"both --transformer files are named as the {expert_in_name(files[0])}-noise expert")
    return assigned


def require_single_file_support(cls: Any) -> None:
    if cls.__name__ not in SINGLE_FILE_LOADABLE_CLASSES:
        raise UnsupportedError(f"diffusers {diffusers.__version__} cannot load a {cls.__name__} from a single file")


def _read(file: Path) -> Weights:
    """Reads a file's tensors with its format's own reader. diffusers would unpickle one with an unknown suffix."""
    try:
        return load_gguf_checkpoint(str(file)) if file.suffix.lower() == ".gguf" else load_file(file)
    except (OSError, ValueError, IndexError, KeyError, SafetensorError) as error:
        raise Error(f"{file} is cut short, damaged or of an unknown kind: {one_line(error)}") from error


def _renamed(file: Path, weights: Weights, empty: Any) -> Weights:
    """The file's denoiser weights, under the names that diffusers has for them."""
    own = {key.removeprefix(_PREFIX): x for key, x in weights.items() if key.startswith(_PREFIX)} or weights
    refuse_scales(str(file), own)
    if own.keys() >= empty.state_dict().keys():
        return own
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(empty).__name__]["checkpoint_mapping_fn"]
    try:
        renamed, dropped = converted(lambda x: convert(checkpoint=x, config=dict(empty.config)), weights)
    except (KeyError, IndexError, ValueError, RuntimeError) as error:
        if not own.keys() & empty.state_dict().keys():
            raise Error(f"{file} does not hold a {type(empty).__name__} like --model's: {one_line(error)}") from error
        return own
    if len(renamed.keys() & empty.state_dict().keys()) < len(own.keys() & empty.state_dict().keys()):
        return own
    # Under their old names, so that they are refused like any others that have no place.
    return {key: own[key] for key in (x.removeprefix(_PREFIX) for x in dropped) if key in own} | renamed


def _unpacked_outside_linears(weights: Weights, empty: nn.Module) -> Weights:
    """Dequantises the GGUF tensors outside linear layers, which diffusers would run on their raw bytes."""
    from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

    linear = {f"{name}.weight" for name, layer in empty.named_modules() if isinstance(layer, nn.Linear)}
    return {key: x if key in linear else dequantize_gguf_tensor(x) for key, x in weights.items()}


def _restore_float32(model: Any, weights: Weights, empty: Any) -> None:
    """Restores the layers and tables that `from_pretrained` keeps in float32, and `from_single_file` rounds."""
    kept = set(model._keep_in_fp32_modules or ())
    tables = {name: x for name, x in empty.named_buffers() if name not in weights and kept}
    for name, x in (tables | {key: x.float() for key, x in weights.items() if kept & set(key.split("."))}).items():
        set_module_tensor_to_device(model, name, "cpu", x, x.dtype)


def load_single_file(file: Path, cls: Any, config: Path, dtype: torch.dtype) -> Any:
    """Loads a denoiser of class `cls` from one file. `config` is the folder with its config.json."""
    with init_empty_weights():
        empty = cls.from_config(cls.load_config(config))
    weights, wanted = _renamed(file, _read(file), empty), empty.state_dict()
    ignored = cls._keys_to_ignore_on_load_unexpected or ()
    unused = [key for key, x in weights.items() if key not in wanted and x.numel()]  # an empty one is a marker
    unused = [key for key in unused if not any(re.search(x, key) for x in ignored)]
    require_fit(str(file), "--model's config", empty, wanted.keys() - weights.keys(), unused)
    weights = {key: weights[key] for key in wanted}
    for key, x in weights.items():
        if (shape := tuple(getattr(x, "quant_shape", x.shape))) != (expected := tuple(wanted[key].shape)):
            raise Error(f"{file}'s weights do not fit --model's config: {key} is {shape}, and not {expected}")
    settings = {"config": str(config), "torch_dtype": dtype, "local_files_only": True}
    if file.suffix.lower() == ".gguf":
        packing = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
        return cls.from_single_file(_unpacked_outside_linears(weights, empty), quantization_config=packing, **settings)
    _restore_float32(model := cls.from_single_file(dict(weights), **settings), weights, empty)
    return model
