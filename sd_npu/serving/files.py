"""Checks the paths that a command is given, and writes files whole or not at all."""

import os
import secrets
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from charset_normalizer import from_bytes

from ..errors import Error, OptionError

_PROBE_BYTES = 64 << 10
# Among all encodings, a short Chinese text passes for Korean.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030", "cp1252"]


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Reads a text file's non-blank lines, stripped. Without `encoding`, it is guessed."""
    try:
        content = path.expanduser().read_bytes()
        text = content.decode(encoding) if encoding else from_bytes(content, cp_isolation=_ENCODINGS).best()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from error
    except (LookupError, UnicodeError) as error:
        raise OptionError(f"cannot read {path} as {encoding}: {error}") from error
    if text is None:
        raise OptionError(f"{path} is not text. Save it as UTF-8, or give --encoding")
    composed = unicodedata.normalize("NFC", str(text).lstrip("\ufeff"))  # a tokenizer may split off a loose accent
    if not (lines := [line.strip() for line in composed.splitlines() if line.strip()]):
        raise OptionError(f"{path} is empty")
    return lines


@contextmanager
def _draft(path: Path, content: bytes) -> Iterator[Path]:
    """A file beside `path` that holds `content`, and is removed afterwards unless it was moved."""
    draft = path.resolve().with_name(f".sd-npu-{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # some file systems admit only here that they are full
        yield draft
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if draft.exists():
            draft.unlink()


def check_writable(path: Path, suffixes: Collection[str]) -> None:
    """Finds a wrong name, a missing folder or a full disk before the slow work."""
    if path.suffix.lower() not in suffixes:
        raise OptionError(f"cannot write {path}: the name must end in {', '.join(suffixes)}")
    if path.exists() and not path.is_file():
        raise OptionError(f"cannot write {path}: it is not an ordinary file")
    if not path.resolve().parent.is_dir():
        raise OptionError(f"cannot write {path}: there is no folder {path.parent}")
    check_room(path)


def check_room(path: Path) -> None:
    """Checks that a file can be written beside `path`, by writing a small one and removing it."""
    with _draft(path, bytes(_PROBE_BYTES)):
        pass


def save_file(content: bytes, path: Path) -> None:
    with _draft(path, content) as draft:
        draft.replace(path.resolve())
