"""Gives a modular pipeline what the commands rely on in a classic one: a signature, a progress bar and offloading."""

from collections.abc import Collection, Iterator
from inspect import Parameter
from typing import Any

import diffusers
import torch

from ..errors import UnsupportedError

PIXELS = ("images", "videos")  # the names of its outputs


class Workflow:
    """The blocks of a modular pipeline that run on certain inputs. Only diffusers' own blocks are ever built."""

    def __init__(self, pipeline: Any, index: dict[str, Any], inputs: Collection[str]) -> None:
        name = str(index.get("_blocks_class_name") or pipeline.default_blocks_name)
        blocks = getattr(diffusers, name, None)
        is_known = isinstance(blocks, type) and issubclass(blocks, diffusers.ModularPipelineBlocks)
        if not is_known or not getattr(blocks, "block_classes", None):
            raise UnsupportedError(
                f"{name} is not one of diffusers' blocks, and code that comes with a model is never run: "
                "call it from Python, with sd_npu.accelerate"
            )
        self.empty = pipeline(blocks=blocks())  # type: ignore[misc]
        if not {output.name for output in self.empty.blocks.outputs} & set(PIXELS):
            raise UnsupportedError(f"{name} makes no image or video: call it from Python, with sd_npu.accelerate")
        running = self.empty.blocks.get_execution_blocks(**dict.fromkeys(("prompt", *inputs), True))
        self.parameters = {x.name: _as_parameter(x) for x in running.inputs if x.name}
        self.components = [spec.name for spec in running.expected_components]
        self.needed = [x for x in ("transformer", "text_encoder", "vae", "audio_vae") if x in self.components]
        self.settings = {spec.name: index.get(spec.name, spec.default) for spec in running.expected_configs}

    def assemble(self, parts: dict[str, Any]) -> Any:
        pipe = type(self.empty)(blocks=self.empty.blocks)
        pipe.update_components(**parts, **self.settings)
        return pipe


def _as_parameter(given: Any) -> Parameter:
    if given.required:
        return Parameter(given.name, Parameter.KEYWORD_ONLY)
    return Parameter(given.name, Parameter.KEYWORD_ONLY, default=given.default, annotation=object | None)


def is_modular(pipe: Any) -> bool:
    return isinstance(pipe, diffusers.ModularPipeline)


def _loops(blocks: Any) -> Iterator[Any]:
    yield from [blocks] * hasattr(blocks, "progress_bar")
    for inner in getattr(blocks, "sub_blocks", {}).values():
        yield from _loops(inner)


def progress_bar_owners(pipe: Any) -> list[Any]:
    """The objects that own the progress bars: a classic pipeline itself, or a modular one's loops.

    It reads `_blocks`, since `blocks` would be a copy.
    """
    return list(_loops(pipe._blocks)) if is_modular(pipe) else [pipe]


def offload(pipe: Any, device: torch.device) -> None:
    """Keeps each model on the host until it runs, and sends it back when another needs the room."""
    if device.type == "cpu":  # diffusers would ask it for its free memory
        return
    manager = diffusers.ComponentsManager()
    for name, part in pipe.components.items():
        if isinstance(part, torch.nn.Module):
            manager.add(name, part)
    manager.enable_auto_cpu_offload(device)
