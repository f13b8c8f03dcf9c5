"""The flags that the commands share."""

import os
import re
from typing import Annotated, Literal

import typer

from ..errors import OptionError
from ..options import GeluChoice, GraphChoice, KernelChoice, Options

DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_ACCELERATE = "Acceleration (the options of sd_npu.accelerate)"

Device = Annotated[str, typer.Option(help="auto (NPU, then CUDA, then CPU), npu, cuda, cpu, or a card such as npu:1.")]
Dtype = Annotated[
    Literal["auto", "bf16", "fp16", "fp32", "bfloat16", "float16", "float32"],
    typer.Option(metavar="[auto|bf16|fp16|fp32]", help="auto is bf16 where the device has it natively."),
]
Compile = Annotated[
    Literal["blocks", "model", "false"],
    typer.Option(help="Each kind of block once, the whole transformer, or nothing.", rich_help_panel=_ACCELERATE),
]
Graph = Annotated[GraphChoice, typer.Option(help="What runs the fused graph.", rich_help_panel=_ACCELERATE)]
KernelsFlag = Annotated[KernelChoice, typer.Option(help="Whose operators run.", rich_help_panel=_ACCELERATE)]
Gelu = Annotated[
    GeluChoice, typer.Option(help="fast approximates; auto is fast on Ascend alone.", rich_help_panel=_ACCELERATE)
]
Verify = Annotated[bool, typer.Option(help="Check the first call against stock.", rich_help_panel=_ACCELERATE)]


def to_options(compile: Compile, graph: Graph, kernels: KernelsFlag, gelu: Gelu, verify: Verify) -> Options:
    return Options(False if compile == "false" else compile, graph, kernels, gelu, verify)


def names_a_callable(model: str) -> bool:
    return re.fullmatch(r"\w[\w.]*:\w+", model) is not None and not os.path.exists(model)


def require_multiple(size: tuple[int, int], multiple: int) -> None:
    """Pipelines would quietly round the size, or fail after loading."""
    if any(side % multiple for side in size):
        width, height = (max(multiple, round(side / multiple) * multiple) for side in size)
        raise OptionError(
            f"bad size {size[0]}x{size[1]}: this model needs multiples of {multiple}; try {width}x{height}"
        )


def require_frames(frames: int, multiple: int | None) -> None:
    """`multiple` is how many frames a video VAE packs into one, after the first. Pipelines would quietly round."""
    if multiple is None:
        raise OptionError("--frames is for video models")
    if frames % multiple != 1 % multiple:
        nearest = round((frames - 1) / multiple) * multiple + 1
        raise OptionError(f"bad --frames {frames}: this model needs a multiple of {multiple}, plus 1; try {nearest}")
