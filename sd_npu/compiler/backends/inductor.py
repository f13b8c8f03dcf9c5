"""Lowers a graph with Inductor, and gets past a damaged compile cache."""

import functools
import struct
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch._dynamo.exc import RestartAnalysis
from torch._inductor import utils
from torch._inductor.compile_fx import compile_fx
from torch._inductor.runtime.cache_dir_utils import cache_dir

# Weights must stay inputs, since blocks share the graph; and replay would overwrite earlier outputs.
_SETTINGS = {"freezing": False, "triton.cudagraphs": False}
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")  # magic, and where the section table, which ends the file, lies


def _is_whole(library: Path) -> bool:
    with library.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\0")
    magic, table_offset, entry_size, entries = _ELF_HEADER.unpack(header)
    return magic == b"\x7fELF" and library.stat().st_size >= table_offset + entry_size * entries


@functools.cache
def _discard_broken_libraries(folder: str) -> None:
    """Deletes the truncated libraries in Inductor's cache.

    A crash or a full disk leaves half a library. Inductor would load it and die, or give up on vector code.
    """
    for library in Path(folder).glob("??/*.so"):
        with suppress(OSError):  # which includes finding the lock taken: another process is still writing it
            if not _is_whole(library):
                with FileLock(Path(folder, "locks", library.name.partition(".")[0] + ".lock"), timeout=0):
                    library.unlink()


def register_back_end(device: torch.device) -> None:
    """Registers torch_npu's Inductor back end, if the device is an NPU.

    torch_npu does so only from inside torch.compile's "inductor", which we go round.
    """
    if device.type == "npu":
        import_module("torch_npu.utils._dynamo").register_inductor_npu()


def lower(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    if sys.platform == "linux":
        _discard_broken_libraries(cache_dir())
    try:
        return compile_fx(graph, inputs, config_patches=_SETTINGS)
    except RestartAnalysis:
        raise
    except Exception:  # any other cached file may be the cause; if it is not, this fails the same way
        with utils.fresh_cache():
            return compile_fx(graph, inputs, config_patches=_SETTINGS)
