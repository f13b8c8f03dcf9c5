"""Quantises a stock folder a layer at a time, which needs neither a card nor the model in memory."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import folders
from ..checkpoint.folders import SMALL_SUFFIXES
from ..checkpoint.model import write_model
from ..checkpoint.saving import new_quantized_folder
from ..checkpoint.skeletons import is_model_class
from ..errors import Error, OptionError, UnsupportedError
from ..features.quantize.selection import TEXT_FORMAT, block_layers, text_layers
from ..ops.formats import FORMATS
from ..runtime.model_parts import ModelParts
from .hubs import HubChoice, fetch_configs, fetch_weights, folder_of_part
from .parts import class_of, dtype_of_part, load_part, stored_dtype


def _convert_model(
    name: str, cls: Any, source: Path, folder: Path, mode: str, with_text: bool, dtype: torch.dtype,
    announce: Callable[[str, int, int], None],
) -> int:  # fmt: skip
    """Writes one stock model's quantised form to `folder`, and returns how many layers it has quantised."""
    model = load_part(name, cls, source, stored_dtype(source))  # in that dtype it stays mapped
    parts = ModelParts.within(model)
    to_encode = block_layers(parts, FORMATS[mode])
    to_encode |= dict.fromkeys(text_layers(parts) if with_text else (), TEXT_FORMAT)
    total, done = sum(x.numel() for x in (*model.parameters(), *model.buffers())), 0

    def advance(values: int) -> None:
        nonlocal done
        announce(name, done := done + values, total)

    write_model(model, folder, to_encode, dtype_of_part(cls, dtype), advance)
    return len(to_encode)


def convert(
    model: str,
    hub: HubChoice,
    folder: Path,
    mode: str,
    with_text_encoders: bool = False,
    dtype: torch.dtype | None = None,
    announce: Callable[[str, int, int], None] = lambda part, done, total: None,
) -> int:
    """Writes the quantised form of a pipeline or a model, and returns how many layers it has quantised.

    `dtype` is that of what stays unquantised: by default, that of the denoiser's files.
    """
    configs = fetch_configs(model, hub)
    if folders.is_quantized(configs):
        raise OptionError(f"{model} is quantised already: convert the model that it was made from")
    is_lone = not (configs / folders.INDEX).is_file() and not folders.is_modular(configs)
    classes = {"": _lone_class(configs)} if is_lone else _classes(configs)
    models = {name: cls for name, cls in classes.items() if is_model_class(cls)}
    if with_text_encoders and not any(name.startswith("text_encoder") for name in models):
        raise OptionError(f"{model} has no text encoder to quantise")
    with new_quantized_folder(folder):
        root = configs if is_lone else fetch_weights(model, hub, configs)
        sources = {name: folder_of_part(root, hub, name, with_weights=True) for name in classes}
        if lacking := folders.lacking_weights([sources[name] for name in models]):
            raise Error(f"{model} cannot be used: {lacking}")
        dtype = dtype or stored_dtype(
            sources[next((x for x in ("transformer", "unet") if x in models), next(iter(models)))]
        )
        count = 0
        for name, cls in models.items():
            settings = mode, with_text_encoders and name.startswith("text_encoder"), dtype, announce
            count += _convert_model(name or cls.__name__, cls, sources[name], folder / name, *settings)
        if not count:
            raise UnsupportedError(f"{model} has no blocks with linear layers that no other tool has quantised")
        for name in classes.keys() - models.keys():
            (folder / name).mkdir()
            small = [x for x in sources[name].iterdir() if x.suffix[1:] in SMALL_SUFFIXES]
            for file in small if sources[name] != root else [root / "scheduler_config.json"]:
                shutil.copyfile(file, folder / name / file.name)
        for index in (x for x in (root / folders.INDEX, root / folders.MODULAR_INDEX) if x.is_file()):
            shutil.copyfile(index, folder / index.name)
    return count


def _classes(configs: Path) -> dict[str, Any]:
    names = folders.classes_in(folders.read_index(configs))
    classes = {name: class_of(*each) for name, each in names.items()}
    if unknown := [name for name, cls in classes.items() if cls is None]:
        raise UnsupportedError(f"this model's {unknown[0]} is a {'.'.join(names[unknown[0]])}, whose code is never run")
    return classes


def _lone_class(configs: Path) -> Any:
    name = folders.read_json(configs / "config.json").get("_class_name")
    if not is_model_class(cls := class_of("diffusers", str(name))):
        raise UnsupportedError(f"{configs} is no pipeline, and no model of diffusers")
    return cls
