"""An export's manifest.json: what the folder holds, and where it can run. It is written last, and read first."""

import hashlib
import json
import platform
from pathlib import Path
from typing import Any

from ..devices.new_folder import UNFINISHED
from ..devices.stack import installed_stack
from ..errors import ExportError, one_line

NAME = "manifest.json"
FORMAT_VERSION = 1
# What a compiled program is tied to. Any other part of the stack is recorded, and left to the first-call check.
_BINDING = {"cpu": ("torch",), "cuda": ("torch",), "npu": ("torch", "torch_npu", "cann")}


def _digest(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _seal(manifest: dict[str, Any]) -> str:
    """The manifest's SHA-256. It is of the content and not the bytes, so that an editor's line ends do no harm."""
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _platform() -> str:
    return f"{platform.system()} {platform.machine()}"


def write(folder: Path, content: dict[str, Any]) -> None:
    files = {x.relative_to(folder).as_posix(): _digest(x) for x in sorted(folder.rglob("*")) if x.is_file()}
    files.pop(UNFINISHED, None)
    manifest = {"format_version": FORMAT_VERSION, "stack": installed_stack(), "platform": _platform()}
    manifest |= content | {"files": files}
    (folder / NAME).write_text(json.dumps(manifest | {"sha256": _seal(manifest)}, indent=1), encoding="utf-8")


def read(folder: Path) -> dict[str, Any]:
    """Reads an export's manifest. Raises unless the export is whole, and was made for this software."""
    try:
        manifest = json.loads((folder / NAME).read_bytes())
        version = manifest["format_version"]
    except OSError as error:
        raise ExportError(f"{folder} is not an export: its {NAME} cannot be read ({error.strerror})") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ExportError(f"{folder / NAME} is damaged: {one_line(error)}") from error
    if version != FORMAT_VERSION:
        raise ExportError(f"{folder} has format version {version}, and this sd_npu reads {FORMAT_VERSION}: upgrade it")
    if manifest.get("sha256") != _seal(manifest):
        raise ExportError(f"{folder / NAME} is damaged: it has changed since it was written")
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file():
            raise ExportError(f"{folder} is damaged: {name} is missing")
        if _digest(folder / name) != digest:
            raise ExportError(f"{folder} is damaged: {name} has changed since it was written")
    _require_stack(folder, manifest)
    return manifest


def _require_stack(folder: Path, manifest: dict[str, Any]) -> None:
    then, now = manifest["stack"] | {"platform": manifest["platform"]}, installed_stack() | {"platform": _platform()}
    # An .air file is no machine code: only CANN reads it.
    names = ("cann",) if manifest["format"] == "air" else ("platform", *_BINDING[manifest["device"]["type"]])
    for name in names:
        if then[name] not in (None, now[name]):
            raise ExportError(f"{folder} was made with {name} {then[name]}, and this is {now[name]}: export it again")
