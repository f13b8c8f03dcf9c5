"""Writes one model's folder a layer at a time, and reads it back with its tensors mapped from the files."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..blocks.host_linear import HostLinear
from ..devices import pages
from ..devices.choice import dtype_name
from ..errors import Error, UnsupportedError
from ..features.quantize import originals
from ..features.quantize.layer import QuantizedLinear
from ..interop.copies import PLAIN_TENSORS
from ..ops.formats import FORMATS, WeightFormat
from . import manifest
from .skeletons import dtype_as_loaded, skeleton, some

_FILE_BYTES = 2**29  # a file's tensors are in memory together while it is written
_ALIGNMENT = 64  # that of torch's own tensors. A CPU's products round differently on one that is mapped at another


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters and buffers, as the stock module has them."""
    own = module._parameters | ({} if isinstance(module, HostLinear) else module._buffers)
    own = own | ({"weight": module.weight} if isinstance(module, HostLinear) else {})
    return {name: x for name, x in own.items() if x is not None}


def _key(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")


def _shapes(model: nn.Module) -> dict[str, Any]:
    """The shape of each tensor that a stock checkpoint of the model holds, by key."""
    return {
        _key(path, name): x.shape
        for path, module in model.named_modules(remove_duplicate=False)
        for name, x in _tensors_of(module).items()
        if name not in module._non_persistent_buffers_set
    }


def _cast(model: Any, path: str, module: nn.Module, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    is_cast = x.is_floating_point() and name not in module._non_persistent_buffers_set
    return x.to(dtype_as_loaded(model, _key(path, name), dtype)) if is_cast else x


def _in_files(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Groups the tensors into batches, one for each file.

    Those whose size would put the next one out of alignment come last, in a file of their own.
    """
    batch, odd = dict[str, Tensor](), dict[str, Tensor]()
    for key, x in tensors:
        own = x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        (odd if x.nbytes % _ALIGNMENT else batch)[key] = own
        pages.page_out([x] if x.is_cpu else [])
        if sum(y.nbytes for y in batch.values()) >= _FILE_BYTES:
            yield batch
            batch.clear()
    yield from filter(None, (batch, odd))


def _save_aligned(tensors: dict[str, Tensor], file: Path) -> None:
    """Saves the tensors with the header padded so that their values are aligned.

    The header's length is known only once it has been written, so the file may be written twice.
    """
    file.touch()
    mode = file.stat().st_mode  # as the umask has it. safetensors would let no other user read the file
    save_file(tensors, file, {"padding": ""})
    header = file.stat().st_size - sum(x.nbytes for x in tensors.values())
    if missing := -header % _ALIGNMENT:
        save_file(tensors, file, {"padding": " " * missing})
    file.chmod(mode)


def _write_config(model: Any, folder: Path) -> None:
    if isinstance(model, transformers.PreTrainedModel):
        model.config.save_pretrained(folder)
        if getattr(model, "generation_config", None) is not None:
            model.generation_config.to_json_file(folder / "generation_config.json")
    else:
        model.save_config(folder)
    ours, stock = _shapes(model), _shapes(skeleton(type(model), folder))
    if differing := [key for key in ours.keys() | stock.keys() if ours.get(key) != stock.get(key)]:
        raise UnsupportedError(
            f"this {type(model).__name__} is not as its config builds it, at {some(differing)}. Fuse and unload any "
            "LoRA first, or load it on top afterwards"
        )


def write_model(
    model: Any,
    folder: Path,
    to_encode: Mapping[nn.Module, WeightFormat],
    dtype: torch.dtype | None = None,
    advance: Callable[[int], None] = lambda values: None,
) -> None:
    """Writes quantised layers as they are, and those of `to_encode` in that format. The model is not changed."""
    folder.mkdir(exist_ok=True)
    _write_config(model, folder)
    layers, tied, first_keys = dict[str, Any](), dict[str, str](), dict[Tensor, str]()

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for path, module in model.named_modules(remove_duplicate=False):
            for name, x in _tensors_of(module).items():
                key, encoded = _key(path, name), None
                if name == "weight" and isinstance(module, QuantizedLinear):
                    format, encoded = module.format, module.encoded()
                elif name == "weight" and isinstance(module, HostLinear):
                    x = module.original()
                if encoded is None and (type(x) not in PLAIN_TENSORS or x.is_meta):
                    raise UnsupportedError(f"cannot save {key}: another tool has quantised it, or offloaded it to disk")
                stored, count = x, x.numel()
                if encoded is None and first_keys.setdefault(x, key) != key:
                    tied[key] = first_keys[x]
                    continue
                if encoded is None and dtype is not None:
                    x = _cast(model, path, module, name, x.detach(), dtype)
                if name == "weight" and module in to_encode:
                    format, encoded = to_encode[module], to_encode[module].encode(x, x.new_empty(0))
                if encoded is None:
                    yield key, x
                else:
                    layers[path] = {"format": format.name, "version": format.version, "dtype": dtype_name(x.dtype)}
                    yield from ((f"{key}.{part}", y) for part, y in format.saved(encoded).items())
                pages.page_out([stored] if type(stored) in PLAIN_TENSORS and stored.is_cpu else [])
                advance(count)

    for number, batch in enumerate(_in_files(tensors()), 1):
        _save_aligned(batch, folder / f"quantized-{number:05}.safetensors")
    files = [*folder.glob("*config.json"), *folder.glob("*.safetensors")]
    content = {"class": type(model).__name__, "dtype": dtype_name(dtype or model.dtype), "layers": layers, "tied": tied}
    manifest.write(folder, files, **content)


def _format_of(entry: dict[str, Any], folder: Path) -> WeightFormat:
    if (format := FORMATS.get(entry["format"])) is None or entry["version"] > format.version:
        raise UnsupportedError(f"{folder} has weights in {entry['format']}, version {entry['version']}: upgrade sd_npu")
    return format


def read_model(cls: Any, folder: Path, content: dict[str, Any], dtype: torch.dtype | None) -> Any:
    """Loads one quantised model, with its tensors mapped from the folder's files.

    `content` is the folder's manifest. With no `dtype` the model is as it was saved.
    """
    model, dtype = skeleton(cls, folder), None if dtype is None or dtype_name(dtype) == content["dtype"] else dtype
    files = (folder / name for name in content["files"] if name.endswith(".safetensors"))
    saved, made = {key: x for file in files for key, x in load_file(file).items()}, dict[str, Tensor]()
    for path, module in model.named_modules(remove_duplicate=False):
        for name, empty in _tensors_of(module).items():
            key, is_derived = _key(path, name), name in module._non_persistent_buffers_set
            if name == "weight" and (entry := content["layers"].get(path)):
                format, prefix = _format_of(entry, folder), f"{key}."
                encoded = {part: saved[prefix + part] for part in format.tensors if prefix + part in saved}
                if not isinstance(module, QuantizedLinear):  # it may have two paths
                    QuantizedLinear.load(module, format, encoded, dtype or getattr(torch, entry["dtype"]))
                continue
            if (x := saved.get(key := content["tied"].get(key, key))) is None or x.shape != empty.shape:
                if is_derived:  # another release of its library has built it
                    continue
                raise Error(f"{folder} has no {key} of the shape that the installed {cls.__name__} takes")
            if key not in made:
                x = x.clone() if x.data_ptr() % _ALIGNMENT else x
                x = x if dtype is None else _cast(model, path, module, name, x, dtype)
                made[key] = nn.Parameter(x, empty.requires_grad) if name in module._parameters else x
            (module._parameters if name in module._parameters else module._buffers)[name] = made[key]
    if layers := [x for x in model.modules() if isinstance(x, QuantizedLinear)]:
        originals.free(layers, [model])
    return model
