"""Lays a block's tensors end to end in one buffer, which then travels in one copy."""

import tempfile
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...devices import pages
from ...devices.folders import cache_folder
from ...errors import Error

ALIGNMENT = 512  # that of a card's allocator, which its kernels may count on


def aligned(count: int, multiple: int = ALIGNMENT) -> int:
    return count + -count % multiple


def as_bytes(x: Tensor) -> Tensor:
    return x.data.reshape(-1).contiguous().view(torch.int8)


class Packing:
    def __init__(self, tensors: Sequence[Tensor], shards: int = 1) -> None:
        self._kinds = [(x.dtype, x.shape, x.nbytes) for x in tensors]
        *self.starts, end = accumulate((aligned(x.nbytes) for x in tensors), initial=0)
        self.nbytes = aligned(end, ALIGNMENT * shards)

    def views(self, buffer: Tensor) -> list[Tensor]:
        places = zip(self.starts, self._kinds, strict=True)
        return [buffer[start : start + size].view(dtype).view(shape) for start, (dtype, shape, size) in places]

    def separate_views(self, buffer: Tensor) -> list[Tensor]:
        """The tensors' views of a buffer on the host, each with a storage of its own.

        Saving takes tensors that share a storage for tied.
        """
        storage, places = buffer.untyped_storage(), zip(self.starts, self._kinds, strict=True)
        return [
            torch.empty(0, dtype=dtype).set_(storage[start : start + size], 0, shape)  # type: ignore[call-overload]
            for start, (dtype, shape, size) in places
        ]

    def copy_part(self, tensors: Sequence[Tensor], part: Tensor, first: int) -> None:
        """Fills `part` with the packed bytes from `first` on."""
        for start, x in zip(self.starts, tensors, strict=True):
            low, high = max(start, first), min(start + x.nbytes, first + len(part))
            if low < high:
                part[low - first : high - first] = as_bytes(x)[low - start : high - start]


def point(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Gives each tensor its value's memory. It stays the object that modules, graphs and optimisers know."""
    for x, value in zip(tensors, values, strict=True):
        x.data = value


def to_disk(tensors: Sequence[Tensor]) -> None:
    """Takes host tensors out of memory. Those that no file holds get one, which lasts as long as they do."""
    if not (unsaved := pages.page_out(tensors)):
        return
    packing, folder = Packing(unsaved), cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            for start, x in zip(packing.starts, unsaved, strict=True):
                file.seek(start)
                file.write(as_bytes(x).numpy().data)
            file.truncate(packing.nbytes)
            file.flush()
            mapped = torch.from_file(f"/proc/self/fd/{file.fileno()}", False, packing.nbytes, dtype=torch.int8)
    except OSError as error:
        raise Error(f"cannot write weights to {folder}: {error.strerror}. SD_NPU_CACHE names another folder") from error
    point(unsaved, packing.separate_views(mapped))
    pages.trim_heap()
