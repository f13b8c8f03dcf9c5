"""What the report says besides its figures: notes, and every fallback."""

import warnings

from ..errors import FallbackWarning


class Log:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.fallbacks: list[str] = []
        self.checks = 0  # so far
        self._warned: set[str] = set()

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def fall_back(self, cause: str, message: str) -> None:
        """Reports every message, and warns once for each cause.

        Call it before taking the slower path: where the warning is an error, every call then fails alike.
        """
        if message not in self.fallbacks:
            self.fallbacks.append(message)
        if cause not in self._warned:
            warnings.warn(f"sd_npu: {message}", FallbackWarning, stacklevel=2)
            self._warned.add(cause)
