"""The times of the kernels that have been autotuned, in one file of the cache folder for each device and stack."""

import hashlib
import json
import math
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ..devices.folders import cache_folder
from ..devices.stack import installed_stack, package_version

Times = dict[str, float]  # seconds, by kernel
FORMAT_VERSION = 1


class TimingsFile:
    """The file of kernel times for one device, set of kernels, dtype and stack.

    It can be deleted at any time. One that is damaged, or of a later format, counts as empty.
    """

    def __init__(self, device: str, kernels: str, dtype: str) -> None:
        stack = installed_stack() | {"mindiesd": package_version("mindiesd")}
        self._header = {"format_version": FORMAT_VERSION, "device": device, "kernels": kernels, "dtype": dtype}
        self._header |= {"stack": stack}
        self.path: Path = (
            cache_folder() / "races-v1" / f"{hashlib.sha256(repr(self._header).encode()).hexdigest()[:16]}.json"
        )

    def read(self) -> dict[str, Times]:
        with suppress(OSError, ValueError, TypeError, AttributeError, KeyError):
            content = json.loads(self.path.read_bytes())
            if content["format_version"] == FORMAT_VERSION:
                entries = ((key, own) for key, own in content["seconds"].items() if own["default"] > 0)
                return {
                    key: {name: math.inf if x is None else float(x) for name, x in own.items()} for key, own in entries
                }
        return {}

    def add(self, times: dict[str, Times]) -> None:
        with suppress(OSError):  # a read-only home costs autotuning in each process
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")):
                merged = (self.read() | times).items()
                seconds = {
                    key: {name: x if math.isfinite(x) else None for name, x in own.items()} for key, own in merged
                }
                (draft := self.path.with_suffix(".draft")).write_text(
                    json.dumps(self._header | {"seconds": seconds}, indent=1)
                )
                draft.replace(self.path)
