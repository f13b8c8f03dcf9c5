"""Lets an approximation step aside while a module is held against stock, which it could not match."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Rehearsal:
    differs: bool = False  # from the real call, so that its result must not be used


_current: ContextVar[Rehearsal | None] = ContextVar("sd_npu_rehearsal", default=None)


@contextmanager
def rehearsing() -> Iterator[Rehearsal]:
    token = _current.set(rehearsal := Rehearsal())
    try:
        yield rehearsal
    finally:
        _current.reset(token)


def must_be_exact() -> bool:
    """Whether a check is running, so that the caller must not approximate. If so, the call is made again after it."""
    if (rehearsal := _current.get()) is not None:
        rehearsal.differs = True
    return rehearsal is not None
