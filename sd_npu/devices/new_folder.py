"""A folder that is being made. It is not made elsewhere and renamed: an .air file names full paths."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import Error, one_line

UNFINISHED = ".sd-npu-unfinished"


def is_unfinished(folder: Path) -> bool:
    return (folder / UNFINISHED).is_file()


def _empty(folder: Path) -> None:
    """Removes what is in the folder, but for its marker. It follows no link in there."""
    for left in (x for x in folder.iterdir() if x.name != UNFINISHED):
        shutil.rmtree(left) if left.is_dir() and not left.is_symlink() else left.unlink()


@contextmanager
def new_folder(folder: Path, failure: type[Error], work: str, may_be_empty: bool = False) -> Iterator[None]:
    """Makes the folder, and removes it on a failure. One that a killed process has left is emptied and used.

    One that was there already, perhaps as a link or a mount point, stays, and is left empty.
    """
    was_empty = may_be_empty and folder.is_dir() and not any(folder.iterdir())
    try:
        folder.mkdir(parents=may_be_empty, exist_ok=was_empty or is_unfinished(folder))
        lock = FileLock(folder / UNFINISHED, timeout=0)
        lock.acquire()
    except Timeout as error:
        raise failure(f"another process is {work} to {folder}") from error
    except OSError as error:
        raise failure(f"cannot make the folder {folder}: {error.strerror}") from error
    try:
        _empty(folder)
        yield
        (folder / UNFINISHED).unlink()
    except BaseException as error:
        with suppress(OSError):  # the marker goes last, so that a retry takes over whatever is left
            _empty(folder)
            (folder / UNFINISHED).unlink()
            if not was_empty:
                folder.rmdir()
        if isinstance(error, Error) or not isinstance(error, Exception):
            raise
        raise failure(f"{work} failed: {one_line(getattr(error, 'inner_exception', error))}") from error
    finally:
        lock.release()
