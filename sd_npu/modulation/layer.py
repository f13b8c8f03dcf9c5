"""A projection of the timestep whose weight stays on the host."""

from collections.abc import Callable

from torch import Tensor

from ..families import parts
from ..families.stand_in import StandInLinear


class HostModulation(StandInLinear):
    def part(self, table: Callable[[StandInLinear], Tensor] | None) -> parts.Known | None:
        return None if table is None else parts.Known(table(self))
