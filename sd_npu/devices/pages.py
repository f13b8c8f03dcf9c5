"""Moves the pages of tensors that are mapped from a file into this process's memory, and out again. For Linux."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Iterable

import numpy as np
from torch import Tensor

_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))  # of an entry of /proc/self/pagemap
_POPULATE_READ = 22  # from Linux 5.14. Before it, pages come as they are read


def _whole_pages(x: Tensor) -> range:
    """The numbers of the pages that hold nothing but x's storage."""
    storage = x.untyped_storage()
    start = storage.data_ptr()
    return range(-(-start // mmap.PAGESIZE), (start + storage.nbytes()) // mmap.PAGESIZE)


def _has_private_pages(pages: range) -> bool:
    entries = np.fromfile("/proc/self/pagemap", np.uint64, len(pages), offset=8 * pages.start)
    return bool(((entries & (_PRESENT | _SWAPPED) != 0) & (entries & _OF_A_FILE == 0)).any())


@functools.cache
def can_page() -> bool:
    """Whether the system tells a written page from a file's. Some sandboxes do not, and dropping one would lose it."""
    if sys.platform != "linux":
        return False
    written = np.ones(3 * mmap.PAGESIZE, np.uint8)
    first = written.ctypes.data // mmap.PAGESIZE + 1
    try:
        return _has_private_pages(range(first, first + 1))
    except OSError:
        return False


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _advise(pages: range, advice: int) -> None:
    _libc().madvise(ctypes.c_void_p(pages.start * mmap.PAGESIZE), ctypes.c_size_t(len(pages) * mmap.PAGESIZE), advice)


def page_in(tensors: Iterable[Tensor]) -> None:
    for pages in filter(None, map(_whole_pages, tensors)):
        _advise(pages, _POPULATE_READ)


def page_out(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Lets go of the pages of each tensor that a file holds. Returns the others: made in memory, or edited since."""
    others = []
    for x in tensors:
        if not (pages := _whole_pages(x)):
            continue
        if not can_page() or _has_private_pages(pages):
            others.append(x)
        else:
            _advise(pages, mmap.MADV_DONTNEED)
    return others


def trim_heap() -> None:
    """Gives back what the C library keeps of freed tensors."""
    if trim := getattr(_libc(), "malloc_trim", None):
        trim(0)
