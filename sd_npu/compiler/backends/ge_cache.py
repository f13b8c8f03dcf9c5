"""The folder in which GE keeps compiled graphs, and an index that tells without tracing whether it holds a call's."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import torch.distributed as dist

from ...devices.ascend import load_torch_npu
from ...devices.folders import cache_folder
from ...devices.stack import installed_stack

_new_keys: ContextVar[list[str] | None] = ContextVar("sd_npu_ge_keys", default=None)


def folder() -> Path:
    return cache_folder() / "ge-v1"


def _digest(key_parts: object) -> str:
    """A hash of `key_parts`, the chip, the rank and the installed software.

    Each rank has its own entries: a compiled collective names its rank, and a damaged entry is deleted.
    """
    npu = load_torch_npu().npu
    chip = npu.get_device_name(0) if npu.is_available() else ""
    rank = (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None
    return hashlib.sha256(repr((chip, rank, installed_stack(), key_parts)).encode()).hexdigest()[:40]


def key_for(key_parts: object) -> str:
    """The cache key of a graph.

    GE trusts the key and checks nothing else, so `key_parts` must hold all that shapes the compiled graph.
    """
    key = _digest(key_parts)
    if (keys := _new_keys.get()) is not None:
        keys.append(key)
    return key


def files_of(key: str) -> list[Path]:
    """The files of a cache entry, without its lock, which another process may be holding."""
    return [file for file in folder().glob(f"{key}*") if file.suffix != ".lock"]


def _index_file(call: object) -> Path:
    return cache_folder() / "ge-calls-v1" / _digest(call)


@contextmanager
def indexing(call: object) -> Iterator[None]:
    """Notes the graph that is compiled inside as that of `call`. A wrong note costs a compile, nothing more."""
    token = _new_keys.set(keys := list[str]())
    try:
        yield
    finally:
        _new_keys.reset(token)
    if keys and files_of(keys[-1]):
        with suppress(OSError):
            (file := _index_file(call)).parent.mkdir(exist_ok=True)
            file.write_text(keys[-1])


def holds(call: object) -> bool:
    try:
        key = _index_file(call).read_text()
    except (OSError, ValueError):
        return False
    return key.isalnum() and bool(files_of(key))
