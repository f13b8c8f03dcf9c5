"""Which kernels a session prefers: those that the user has pinned, or else the winners of this device's races."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..devices.choice import dtype_name
from ..devices.runtime import device_name
from ..devices.setup import Setup
from ..errors import OptionError
from ..ops.reference import Kernels
from ..ops.registry import PLAIN, REGISTRY, parse_key
from ..options import Options
from ..verify.fallback import Agree
from ..verify.log import Log
from . import kernels as autotune
from .results import TimesFile


def times_file(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> TimesFile:
    return TimesFile(device_name(device), kernels.label, dtype_name(dtype))


def check_pins(pins: dict[str, str]) -> None:
    for key, name in pins.items():
        operator, _ = parse_key(key)
        if not hasattr(Kernels, operator):
            raise OptionError(f"pin: {operator} is no operator of a transformer's blocks, so it has no choice")
        known = [*dict.fromkeys(x.name for x in REGISTRY if x.operator == operator and x.is_rival), PLAIN]
        if name not in known:
            raise OptionError(f"pin: {operator} has no kernel {name!r}; it has {', '.join(map(repr, known))}")


class Choices:
    def __init__(self, options: Options, log: Log) -> None:
        self._pins, self._log = options.pin, log
        # Hosts may remember different winners, and ranks must not differ in what they compile.
        self._recalls = options.parallel is None or options.parallel.ranks == 1
        # A vendor's graph that was named must be able to hold every kernel.
        self._barred = [x.name for x in REGISTRY if not x.has_converter and options.names_ascend_runner]

    @property
    def races(self) -> bool:
        return self._pins is None

    def apply(self, kernels: Kernels, setup: Setup) -> Kernels:
        if self._pins is None:
            is_timed = self._recalls and kernels.available and setup.has_values
            times = times_file(kernels, setup.device, setup.dtype).read() if is_timed else {}
            with suppress(OptionError):  # a key that was edited
                return kernels.choosing(autotune.winners(times, self._barred))
            return kernels
        return kernels.choosing(self._pins)

    def require_pins(self, kernels: Kernels) -> None:
        for key, name in (self._pins or {}).items():
            if name in self._barred or not (name == PLAIN or kernels.uses(name) or name in kernels.dropped):
                raise OptionError(f"pin: {name!r} cannot run {key} on the {kernels.label} kernels, with this graph")

    def race(
        self, run: Callable[[Kernels], Any], kernels: Kernels, setup: Setup, agree: Agree | None
    ) -> dict[str, str]:
        """Races the kernels of whatever `run` calls, and returns all choices as they now stand."""
        file, entries = (
            times_file(kernels, setup.device, setup.dtype),
            autotune.Race(kernels, setup.device, self._barred),
        )
        run(entries.entering_all(known := file.read()))
        times = entries.times if agree is None else entries.agreed(agree)
        if times.keys() - known.keys() or (times and agree is not None):
            file.add(times)
        for note in (*entries.problems, *(autotune.describe(*entry) for entry in times.items())):
            self._log.note(note)
        return {key: x for key, x in kernels.choices.items() if key not in times} | autotune.winners(
            times, self._barred
        )
