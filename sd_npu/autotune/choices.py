"""Which kernels a session prefers: those that the user has pinned, or else those autotuned on this device."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..devices.choice import dtype_name
from ..devices.config import DeviceConfig
from ..devices.runtime import device_name
from ..errors import OptionError
from ..ops.reference import Kernels
from ..ops.registry import PLAIN, REGISTRY, parse_key
from ..options import Options
from ..verify.checked_call import AllReduceMax
from ..verify.log import Log
from .kernels import KernelAutotuner, describe, fastest_kernels
from .results import TimingsFile


def times_file(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> TimingsFile:
    return TimingsFile(device_name(device), kernels.label, dtype_name(dtype))


def check_pins(pins: dict[str, str]) -> None:
    for key, name in pins.items():
        operator, _ = parse_key(key)
        if not hasattr(Kernels, operator):
            raise OptionError(f"pin: {operator} is no operator of a transformer's blocks, so it has no choice")
        known = [*dict.fromkeys(x.name for x in REGISTRY if x.operator == operator and x.is_candidate), PLAIN]
        if name not in known:
            raise OptionError(f"pin: {operator} has no kernel {name!r}; it has {', '.join(map(repr, known))}")


class KernelChoices:
    def __init__(self, options: Options, log: Log, recalls: bool) -> None:
        """Without `recalls`, stored timings go unused: hosts may differ in them, and ranks must compile alike."""
        self._pins, self._log, self._recalls = options.pin, log, recalls
        # A vendor's graph that was named must be able to hold every kernel.
        self._barred = [x.name for x in REGISTRY if not x.has_converter and options.names_ascend_backend]

    @property
    def autotunes(self) -> bool:
        return self._pins is None

    def apply(self, kernels: Kernels, config: DeviceConfig) -> Kernels:
        if self._pins is None:
            is_timed = self._recalls and kernels.available and config.has_values
            times = times_file(kernels, config.device, config.dtype).read() if is_timed else {}
            with suppress(OptionError):  # a key that was edited
                return kernels.choosing(fastest_kernels(times, self._barred))
            return kernels
        return kernels.choosing(self._pins)

    def require_pins(self, kernels: Kernels) -> None:
        for key, name in (self._pins or {}).items():
            if name in self._barred or not (name == PLAIN or kernels.uses(name) or name in kernels.dropped):
                raise OptionError(f"pin: {name!r} cannot run {key} on the {kernels.label} kernels, with this graph")

    def autotune(
        self, run: Callable[[Kernels], Any], kernels: Kernels, config: DeviceConfig, all_reduce_max: AllReduceMax | None
    ) -> dict[str, str]:
        """Autotunes the kernels of whatever `run` calls, and returns all choices as they now stand."""
        file = times_file(kernels, config.device, config.dtype)
        tuner = KernelAutotuner(kernels, config.device, self._barred)
        run(tuner.timing_all(known := file.read()))
        times = tuner.times if all_reduce_max is None else tuner.slowest_rank(all_reduce_max)
        if times.keys() - known.keys() or (times and all_reduce_max is not None):
            file.add(times)
        for note in (*tuner.problems, *(describe(*entry) for entry in times.items())):
            self._log.note(note)
        kept = {key: x for key, x in kernels.choices.items() if key not in times}
        return kept | fastest_kernels(times, self._barred)
