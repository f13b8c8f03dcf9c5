"""What sd_npu raises and warns."""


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


class FallbackWarning(UserWarning):
    """A slower path ran in place of an automatic choice. `sd_npu.report` has the details."""


def one_line(error: BaseException) -> str:
    """The first line of an exception's message, fit for a report or a terminal."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:400] if lines else type(error).__name__
