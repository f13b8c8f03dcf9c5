"""Keeps each attention's order of tokens and choice of blocks for the next few steps of one request."""

from collections.abc import Hashable, Sequence
from typing import Any

from ...ops.sparse.attention import Selection

# Selecting costs little beside the attention of a model and size that need more, so their later layers select anew.
_MOST_BYTES = 1 << 29


def _nbytes(selections: Sequence[Selection]) -> int:
    return sum(x.nbytes for selection in selections for x in selection)


class SelectionCache:
    """The selections of one request. Whether one is used depends on the step alone, and never on values or times."""

    def __init__(self, timesteps: Any, reuse: float, on_host: bool) -> None:
        """With `on_host`, they take none of the device's memory between their uses."""
        self.timesteps, self._on_host = timesteps, on_host
        self._lifetime = max(1, round(reuse * len(timesteps)))
        self.step, self.calls = -1, 0  # of the denoiser in this step, so that each branch of guidance has its own
        self._entries: dict[Hashable, tuple[int, Sequence[Selection]]] = {}  # each with the last step that it serves
        self._nbytes = 0

    def enter(self, step: int) -> None:
        """Counts a call of the denoiser."""
        self.step, self.calls = step, self.calls + 1 if step == self.step else 1
        self._entries = {key: entry for key, entry in self._entries.items() if entry[0] >= step}
        self._nbytes = sum(_nbytes(selections) for _, selections in self._entries.values())

    def take(self, key: Hashable) -> Sequence[Selection]:
        last, selections = self._entries.get((self.calls, key), (None, ()))
        if last == self.step:
            del self._entries[self.calls, key]
        return selections

    def add(self, key: Hashable, selections: Sequence[Selection]) -> None:
        last = min(self.step + self._lifetime, len(self.timesteps)) - 1
        if last == self.step or self._nbytes + _nbytes(selections) > _MOST_BYTES:
            return
        if self._on_host:
            selections = [Selection._make(x.to("cpu", non_blocking=True) for x in each) for each in selections]
        self._entries[self.calls, key] = last, selections
        self._nbytes += _nbytes(selections)
