"""Decides which offload groups stay on the device. It works on sizes alone, so it needs no weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

SLOTS = 2  # one offload group runs while the next arrives
_GOLDEN = (math.sqrt(5) - 1) / 2


class Size(NamedTuple):
    held: int  # on the device while it is resident: all of it, or a rank's shard
    whole: int
    is_gathered: bool = False  # if so, it needs a slot even when it is resident


@dataclass(eq=False)
class Stage:
    """A model that runs while the others are idle. A denoiser's includes its ControlNets."""

    is_denoiser: bool
    sizes: dict[Any, Size] = field(default_factory=dict)  # by offload group, in order
    activations: int = 0  # the most that it has needed since it last took over

    @property
    def held(self) -> int:
        return sum(size.held for size in self.sizes.values())

    def by_priority(self) -> list[Any]:
        """The offload groups, in the order in which they get to stay on the device.

        However many stay, they are evenly spread, and include those that would stay in less room.
        """
        return [group for _, group in sorted(enumerate(self.sizes), key=lambda x: x[0] * _GOLDEN % 1)]

    def slot(self, resident: Sequence[Any]) -> int:
        staying = set(resident)
        return max((x.whole for group, x in self.sizes.items() if x.is_gathered or group not in staying), default=0)

    def needs(self, resident: Sequence[Any]) -> int:
        """The bytes that the stage's weights need, slots included, if those offload groups are resident."""
        return sum(self.sizes[group].held for group in resident) + SLOTS * self.slot(resident)

    def _choices(self) -> list[list[Any]]:
        order = self.by_priority()
        return [order[:count] for count in range(len(order), -1, -1)]

    @property
    def least(self) -> int:
        return min(map(self.needs, self._choices()))

    def most_within(self, room: float) -> list[Any]:
        """The offload groups that stay in that much room, or in the least room if that is not enough."""
        room = max(room, self.least)
        return next(choice for choice in self._choices() if self.needs(choice) <= room)


class Plan(NamedTuple):
    """The resident offload groups and the bytes in use while one stage runs."""

    resident: set[Any]  # of all stages
    slot: int
    resident_bytes: int  # with what never leaves
    peak: int  # with the slots and the activations


def plan_for(active: Stage, stages: Sequence[Stage], is_there: Mapping[Any, bool], fixed: int, budget: float) -> Plan:
    """Plans which offload groups are resident while `active` runs.

    `fixed` bytes never leave, and `is_there` tells the groups that are resident now. The peak may exceed the budget.

    A denoiser takes all the room that it can use. Any other model runs once, so streaming it costs no more than loading
    it: it stays only in room that nothing else will want. Idle groups stay while there is room, a denoiser's first.
    """
    idle = sorted((x for x in stages if x is not active), key=lambda x: not x.is_denoiser)
    waiting = [(group, x.sizes[group].held) for x in idle for group in x.by_priority() if is_there.get(group)]
    room = budget - fixed - active.activations
    if active.is_denoiser:
        own = active.most_within(room)
    else:
        claimed = sum(
            x.held if x.is_denoiser else sum(x.sizes[y].held for y in x.sizes if is_there.get(y)) for x in idle
        )
        own = active.most_within(budget - fixed - claimed - max(x.activations for x in stages))
    resident, held, room = set(own), sum(active.sizes[group].held for group in own), room - active.needs(own)
    for group, size in waiting:
        if (room := room - size) < 0:
            break
        resident.add(group)
        held += size
    slot = active.slot(own)
    return Plan(resident, slot, fixed + held, fixed + held + SLOTS * slot + active.activations)
