"""Compiles a file of kernels at first use, and keeps the library for later processes."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from ...devices.cpu import cxx_compiler
from ...devices.folders import cache_folder
from ...errors import UnsupportedError, one_line

_FLAGS = ("-O3", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-mfma")
# Folders with libraries that were built elsewhere: those of loaded exports.
prebuilt: list[Path] = []


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _compile(source: Path, flags: Sequence[str], output: Path) -> None:
    compiler = cxx_compiler()
    if compiler is None:
        raise UnsupportedError("no C++ compiler was found (install g++, or set CXX)")
    command = [compiler, *flags, str(source), "-o", str(output)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        complaint = next((line for line in result.stderr.splitlines() if "error" in line), f"exit {result.returncode}")
        raise UnsupportedError(f"the C++ compiler {compiler} failed ({complaint})")


def _store(content: bytes, path: Path) -> None:
    """Writes a file atomically, since other processes may be looking for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def load_library(name: str, extra_flags: Sequence[str]) -> ctypes.CDLL:
    source, flags = Path(__file__).with_name(name), (*_FLAGS, *extra_flags)
    # A file's name holds the digests of its config and of its own bytes, so a stale or damaged one is never loaded.
    texts = (file.read_bytes() for file in (source, *sorted(source.parent.glob("*.h"))))
    stem = "kernels-v1-" + _digest(b"".join(texts) + repr(flags).encode())
    for known in (cache_folder(), *prebuilt):
        with suppress(OSError):
            for path in known.glob(f"{stem}-*.so"):
                if path.stem == f"{stem}-{_digest(path.read_bytes())}":
                    return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        _compile(source, flags, built)
        content = built.read_bytes()
        cached = cache_folder() / f"{stem}-{_digest(content)}.so"
        try:
            _store(content, cached)
            return ctypes.CDLL(str(cached))
        except OSError:  # a read-only home costs a build in each process, nothing more
            return ctypes.CDLL(str(built))


@functools.cache
def build_fallback(library: Callable[[torch.dtype], ctypes.CDLL], dtype: torch.dtype) -> str | None:
    """What to tell the user if `library` cannot be built. Cached, so that a failing compiler is tried once."""
    try:
        library(dtype)
    except (UnsupportedError, OSError) as error:
        return f"Our own CPU kernels are off: {one_line(error)}"
    return None
