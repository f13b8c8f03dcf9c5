"""Lets an approximation step aside while a module is held against stock, which it could not match."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class DryRun:
    differs: bool = False  # from the real call, so that its result must not be used


_current: ContextVar[DryRun | None] = ContextVar("sd_npu_dry_run", default=None)


@contextmanager
def dry_running() -> Iterator[DryRun]:
    token = _current.set(dry_run := DryRun())
    try:
        yield dry_run
    finally:
        _current.reset(token)


def must_be_exact() -> bool:
    """Whether a check is running, so that the caller must not approximate. If so, the call is made again after it."""
    if (dry_run := _current.get()) is not None:
        dry_run.differs = True
    return dry_run is not None
