"""Tells whether a function that a fused part stands in for is the one that the part was written against.

digests.json lists the syntax trees that have been read, each with a diffusers release that has it.
`make upstream` shows what has changed since, and records it.
"""

import ast
import enum
import functools
import hashlib
import inspect
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DIGESTS_FILE = Path(__file__).with_name("digests.json")


class Trust(enum.Enum):
    KNOWN = enum.auto()
    CHANGED = enum.auto()  # diffusers' own, of a release that has not been read: stand in for it if the check agrees
    REPLACED = enum.auto()  # by other code, which may do anything on a later call: it must run


def _tokens(node: Any) -> Iterator[str]:
    """The syntax tree without comments, docstrings, annotations or layout, the same on every Python version."""
    if isinstance(node, list):
        for item in node:
            yield from _tokens(item)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for field, value in ast.iter_fields(node):
            if field not in ("annotation", "returns", "kind") and value is not None:
                yield from _tokens(value)
        yield ")"
    else:
        yield repr(node)


def digest_of_source(source: str) -> str:
    return hashlib.sha256(" ".join(_tokens(ast.parse(textwrap.dedent(source)))).encode()).hexdigest()[:12]


def digest(function: Any) -> str | None:
    try:
        # Through the code object: getsource would see through a functools.wraps to the original.
        return digest_of_source(inspect.getsource(function.__code__))
    except (AttributeError, OSError, TypeError, SyntaxError):
        return None


@functools.cache
def recorded() -> dict[str, dict[str, str]]:
    """For each "module:function", its digests."""
    return json.loads(DIGESTS_FILE.read_bytes())["functions"]


@functools.lru_cache(maxsize=1024)
def trust_in(function: Any, needs_record: bool) -> Trust:
    """Whether a library's function is as it was when it was read. Only diffusers' are recorded.

    A helper with no record, such as one that logs, counts as known, unless `needs_record`.
    """
    home = function.__globals__["__name__"]
    digests = recorded().get(f"{home}:{function.__qualname__}")
    if not home.startswith("diffusers.") or (digests is None and not needs_record):
        return Trust.KNOWN
    return Trust.KNOWN if digest(function) in (digests or ()) else Trust.CHANGED


def diffusers_name(cls: type) -> str | None:
    """The name of one of diffusers' own classes, by which it is looked up without importing its module."""
    return cls.__name__ if cls.__module__.startswith("diffusers.") else None
