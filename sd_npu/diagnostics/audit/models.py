"""Builds a pipeline or a model on meta tensors from its config files alone, with a call to trace."""

import inspect
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...errors import Error, UnsupportedError, one_line
from ..examples import load_example
from ..step_inputs import knows_inputs, step_inputs
from ..workloads import pixels_per_token
from .tracer import META, npu_device

Run = Callable[[], Any]


def _class(library: str, name: str) -> Any:
    """Imports the class that a config names, from diffusers or transformers only: any other could run foreign code."""
    is_pipeline_folder = library.isidentifier() and (Path(diffusers.pipelines.__path__[0]) / library).is_dir()
    if library in ("diffusers", "transformers") or is_pipeline_folder:
        module = import_module(f"diffusers.pipelines.{library}" if is_pipeline_folder else library)
        if hasattr(module, name):
            return getattr(module, name)
    raise UnsupportedError(f"{library}.{name} is not in diffusers or transformers: audit it as module:callable")


def _component(cls: Any, source: str, folder: str | None) -> Any:
    if not issubclass(cls, nn.Module):
        return cls.from_pretrained(source, subfolder=folder)
    with init_empty_weights(include_buffers=False):
        if issubclass(cls, transformers.PreTrainedModel):
            return cls._from_config(cls.config_class.from_pretrained(source, subfolder=folder)).eval()
        return cls.from_config(cls.load_config(source, subfolder=folder)).eval()


def _to_meta(module: nn.Module) -> None:
    """Moves a module to the meta device, in place of `.to("npu")`. Under the trace, buffers keep their values."""
    for inner in module.modules():
        inner._buffers.update({name: x.to(META) for name, x in inner._buffers.items() if x is not None})
        weights = {name: x for name, x in inner._parameters.items() if x is not None and not x.is_meta}
        inner._parameters.update({name: nn.Parameter(x.to(META), False) for name, x in weights.items()})


def _pipeline(source: str, size: tuple[int, int]) -> tuple[list[nn.Module], Run]:
    index = diffusers.DiffusionPipeline.load_config(source)
    cls = _class("diffusers", str(index.get("_class_name")))
    parts = {name: x for name, x in index.items() if name in inspect.signature(cls).parameters}
    for name, entry in parts.items():
        if isinstance(entry, list) and len(entry) == 2 and all(x is None or isinstance(x, str) for x in entry):
            parts[name] = entry[0] and _component(_class(*entry), source, name)
    pipe = cls(**parts)
    pipe.set_progress_bar_config(disable=True)
    image = Image.new("RGB", size)
    request = {"prompt": "a red circle", "width": size[0], "height": size[1], "num_inference_steps": 2}
    request |= {"output_type": "pt", "generator": torch.Generator(), "num_frames": 5, "strength": 1.0}
    request |= {"image": image, "mask_image": image, "control_image": image}
    request = {name: x for name, x in request.items() if name in inspect.signature(pipe.__call__).parameters}
    return [x for x in parts.values() if isinstance(x, nn.Module)], lambda: pipe(**request)


def _lone_model(source: str, size: tuple[int, int]) -> tuple[list[nn.Module], Run]:
    name = diffusers.AutoencoderKL.load_config(source).get("_class_name")
    if not isinstance(cls := getattr(diffusers, str(name), None), type) or not knows_inputs(cls):
        raise UnsupportedError(f"only its pipeline knows the inputs of a {name}: audit that, or use module:callable")
    model = _component(_class("diffusers", name), source, None)
    side = pixels_per_token(model)
    return [model], lambda: model(**step_inputs(model, size[1] // side, size[0] // side))


def from_configs(source: str, size: tuple[int, int]) -> Callable[[], Run]:
    """Builds a pipeline or a model from its configs, and returns a function to call under the trace.

    That function moves the model to the device, and returns the call to audit.
    """
    npu_device()
    try:
        modules, run = (_lone_model if Path(source, "config.json").is_file() else _pipeline)(source, size)
    except (OSError, ValueError, TypeError) as error:
        raise Error(f"cannot read model {source!r}: {one_line(error)}") from error

    def place() -> Run:
        for module in modules:
            _to_meta(module)
        return run

    return place


def from_callable(name: str) -> Run:
    """Builds the model of a `module:callable` on meta tensors, and returns the call to audit.

    Call this under the trace, since building a model is where CUDA is most often named.
    """
    with init_empty_weights(include_buffers=False):
        model, args, kwargs = load_example(name)
    for part in getattr(model, "components", {"": model}).values():
        if isinstance(part, nn.Module):
            _to_meta(part)
    args, kwargs = tree_map_only(Tensor, lambda x: x.to(META), (args, kwargs))
    return lambda: model(*args, **kwargs)
