"""What sd_npu raises and warns."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that sd_npu raises."""


class OptionError(Error, ValueError):
    """An option or argument is unknown or has a value that cannot work."""


class UnsupportedError(Error):
    """The model, the device or the installed software cannot do what was asked."""


class VerificationError(Error):
    """A path that was chosen by name failed the first-call check."""


class ExportError(Error):
    """An export cannot be made, is damaged, or does not fit this model, input or machine."""


class LostError(Error):
    """A rank or the device is gone, so the process has to end."""


class GraphError(Exception):
    """A function could not be compiled, and nothing of it has run. It causes a fallback, and users never see it."""


class FallbackWarning(UserWarning):
    """A slower path ran in place of an automatic choice. `sd_npu.report` has the details."""


def one_line(error: BaseException) -> str:
    """The first line of an exception's message, fit for a report or a terminal."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:400] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a card ran out of memory, here or in a cause. torch's CPU allocator raises a RuntimeError."""
    says_so = isinstance(error, RuntimeError) and any(x in str(error) for x in ("out of memory", "allocate memory"))
    if says_so or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


@contextmanager
def about(field: str) -> Iterator[None]:
    """Blames `field` of a request for any `Error` raised inside, so that the server can name it."""
    try:
        yield
    except Error as error:
        vars(error).setdefault("_field", field)
        raise


def blamed_field(error: BaseException) -> str | None:
    return vars(error).get("_field")
