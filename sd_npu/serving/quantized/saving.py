"""`save_quantized`, and the conversion of a stock folder, which needs neither a card nor the model in memory."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...devices.new_folder import UNFINISHED, is_unfinished, new_folder
from ...errors import Error, OptionError, UnsupportedError
from ...executors.discovery import Found, components_of
from ...features.memory.unit import SHARDED, is_sharded
from ...features.quantize.feature import TEXT_FORMAT, block_layers, text_layers
from ...features.quantize.layer import QuantizedLinear
from ...ops.formats import FORMATS
from .. import folders
from ..hubs import SMALL_SUFFIXES, HubChoice, fetch_configs, fetch_weights, folder_of_part
from ..parts import class_of, dtype_of_part, is_model_class, load_part, stored_dtype
from . import manifest
from .model import write_model


def require_room_for(folder: Path) -> None:
    is_empty = folder.is_dir() and not any(folder.iterdir())
    if os.path.lexists(folder) and not is_empty and not is_unfinished(folder):
        raise OptionError(f"{folder} exists already: name a new folder, or delete that one")


@contextmanager
def _new_pipeline_folder(folder: Path) -> Iterator[None]:
    require_room_for(folder)
    with new_folder(folder, Error, "saving", may_be_empty=True):
        yield
        if not folders.is_quantized(folder):  # each model's files are in its own manifest
            others = (x for x in folder.rglob("*") if x.suffix[1:] in SMALL_SUFFIXES and x.name != UNFINISHED)
            manifest.write(
                folder, [x for x in others if x.name == folders.QUANTIZED or not folders.is_quantized(x.parent)]
            )


def save_quantized(target: Any, path: str | os.PathLike[str]) -> Path:
    """Writes a quantised pipeline or model to a new folder, for `load_quantized` on any device.

    Call it after a first request: the layers that have proved too sensitive are then saved with more bits.
    """
    found, folder = Found.within(target), Path(path).expanduser().absolute()
    if not any(isinstance(module, QuantizedLinear) for module in found.modules):
        raise UnsupportedError(f"this {found.name} has no quantised layers: call accelerate with quantize first")
    if any(map(is_sharded, found.components)):
        raise UnsupportedError(f"this {found.name} cannot be saved, as {SHARDED}")
    models = components_of(target)
    if unknown := [name for name, model in models.items() if not is_model_class(type(model))]:
        raise UnsupportedError(f"cannot save {unknown[0]}, which is no model of diffusers or transformers")
    with _new_pipeline_folder(folder):
        if isinstance(target, nn.Module):
            write_model(found.components[0], folder, {})
            return folder
        target.save_config(folder)
        for name, part in target.components.items():
            if name in models:
                write_model(models[name], folder / name, {})
            elif hasattr(part, "save_pretrained"):
                part.save_pretrained(folder / name)
    return folder


def _convert_model(
    name: str, cls: Any, source: Path, folder: Path, mode: str, with_text: bool, dtype: torch.dtype,
    announce: Callable[[str, int, int], None],
) -> int:  # fmt: skip
    """Writes one stock model's quantised form to `folder`, and returns how many layers it has quantised."""
    model = load_part(name, cls, source, stored_dtype(source))  # in that dtype it stays mapped
    found = Found.within(model)
    to_encode = dict.fromkeys(block_layers(found, FORMATS[mode]), FORMATS[mode])
    to_encode |= dict.fromkeys(text_layers(found) if with_text else (), TEXT_FORMAT)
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
    with _new_pipeline_folder(folder):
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
