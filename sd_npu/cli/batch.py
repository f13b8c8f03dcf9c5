"""The folder of `generate --prompts`: the names of its files, and the record of what each was generated from."""

import hashlib
import json
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import Error, OptionError
from ..generation.files import check_room, save_file
from ..generation.media import STILLS, VIDEOS

FORMAT_VERSION = 1
_NAME_LETTERS = 40  # of a prompt. At four bytes each, they fit any file system


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Destination:
    """What -o names: a folder, or a file whose name is numbered."""

    folder: Path
    pattern: Path | None = None

    @classmethod
    def of(cls, output: Path | None) -> "Destination":
        if output is not None and output.suffix.lower() in (*STILLS, *VIDEOS) and not output.is_dir():
            return cls(output.parent, output)
        return cls(output or Path("out"))

    @property
    def suffix(self) -> str | None:
        return self.pattern.suffix if self.pattern else None

    @property
    def record(self) -> Path:
        return self.folder / (f"{self.pattern.name}.sd-npu.json" if self.pattern else "sd-npu.json")

    def stem(self, number: int, prompt: str) -> str:
        if self.pattern:
            return f"{self.pattern.stem}-{number:04}"
        encoding = sys.getfilesystemencoding()
        start = prompt[:_NAME_LETTERS].encode(encoding, "replace").decode(encoding)
        return "-".join([f"{number:04}", *re.findall(r"[^\W_]+", start)])

    def check(self) -> None:
        """Finds a folder that cannot be made or written to, or a record that cannot be read, before the slow work."""
        nearest = next(x for x in (self.folder, *self.folder.absolute().parents) if x.exists())
        if not nearest.is_dir():
            raise OptionError(f"cannot write to {self.folder}: {nearest} is not a folder")
        check_room(nearest / self.record.name)
        self.read_record()

    def read_record(self) -> dict[str, dict[str, Any]]:
        """The record's entry for each file, by its name: what it was generated from."""
        if not self.record.exists():
            return {}
        try:
            record = json.loads(self.record.read_bytes())
            if record["format_version"] > FORMAT_VERSION:
                raise Error(f"{self.record} is from a later sd-npu: upgrade, or give another -o")
            return {name: dict(entry) for name, entry in record["files"].items() if Path(name).name == name}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(
                f"cannot read {self.record}: remove it to generate everything again, or give another -o"
            ) from error


@dataclass(frozen=True)
class Item:
    number: int
    prompt: str
    seed: int
    file: str


class Batch:
    """A list of prompts and their output files.

    A file counts as finished only if the record has its very bytes for this request.
    """

    def __init__(self, destination: Destination, suffix: str, prompts: Sequence[str], seed: int, settings: str) -> None:
        self._destination, self._settings = destination, settings
        self.outdated = destination.folder / "outdated"
        self.items: list[Item] = []
        repeats = Counter[str]()
        for number, prompt in enumerate(prompts, 1):
            self.items.append(Item(number, prompt, seed + repeats[prompt], destination.stem(number, prompt) + suffix))
            repeats[prompt] += 1

    def _entry(self, item: Item, content: bytes) -> dict[str, Any]:
        return {"prompt": item.prompt, "seed": item.seed, "settings": self._settings, "sha256": _digest(content)}

    @cached_property
    def _finished(self) -> dict[str, dict[str, Any]]:
        recorded, folder = self._destination.read_record(), self._destination.folder
        present = (x for x in self.items if x.file in recorded and (folder / x.file).is_file())
        entries = {x.file: self._entry(x, (folder / x.file).read_bytes()) for x in present}
        return {name: entry for name, entry in entries.items() if entry == recorded[name]}

    def unfinished(self) -> list[bool]:
        return [item.file not in self._finished for item in self.items]

    def files(self) -> set[str]:
        """The names of the files that it may write, or move aside."""
        return {*self._destination.read_record(), *(item.file for item in self.items)}

    def set_aside_outdated(self) -> int:
        """Moves files that would pass for this list's, and are not, to `outdated`. Returns how many. None is lost."""
        names = self.files() - set(self._finished)
        files = [file for name in sorted(names) if (file := self._destination.folder / name).is_file()]
        for file in files:
            self.outdated.mkdir(exist_ok=True)
            file.replace(self.outdated / f"{file.stem}.{_digest(file.read_bytes())[:8]}{file.suffix}")
        if files:
            self._write_record()
        return len(files)

    def save(self, item: Item, content: bytes) -> None:
        """Writes the item's file and records it. The record goes first, so that it never lacks a finished file."""
        self._destination.folder.mkdir(parents=True, exist_ok=True)
        self._finished[item.file] = self._entry(item, content)
        self._write_record()
        save_file(content, self._destination.folder / item.file)

    def _write_record(self) -> None:
        record = {"format_version": FORMAT_VERSION, "files": dict(sorted(self._finished.items()))}
        save_file(json.dumps(record, ensure_ascii=False, indent=1).encode(), self._destination.record)
