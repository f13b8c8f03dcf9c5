"""Takes out of a report whatever would name its author or their machine."""

import getpass
import os
import re
import socket
from contextlib import suppress
from typing import Any

# Any folder but the system's own may be named after a person or a project. A file's own name is kept.
_FOLDERS = re.compile(r"(?<![\w.>])(?!/usr/local/Ascend/|/dev/)(?:/[^/\s'\"]+)+/")
_ADDRESSES = re.compile(r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?![\w.])|[\w.+-]+@[\w-]+\.[\w.]+")


def _names() -> list[str]:
    names = [socket.gethostname()]
    with suppress(OSError, KeyError):
        names.append(getpass.getuser())
    return [name for name in names if name not in ("", "root", "localhost")]


def scrub(text: str) -> str:
    for folder in sorted({os.path.expanduser("~"), os.getcwd()} - {"/"}, key=len, reverse=True):
        text = text.replace(folder + "/", "/private/")  # these may have spaces in them
    text = _ADDRESSES.sub("<address>", _FOLDERS.sub("<folder>/", text))
    for name in _names():
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", text)
    return text


def scrubbed(record: dict[str, Any], *keys: str) -> dict[str, Any]:
    """A copy of `record` with folders, addresses and names taken out of the free text under `keys`.

    The other values are ours, and must survive a user who is called "npu".
    """
    return record | {key: scrub(record[key]) for key in keys if record.get(key)}
