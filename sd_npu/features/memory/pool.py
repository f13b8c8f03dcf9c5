"""The weights on one device: follows the plan as stages take over, and fetches each unit ahead of its call."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import nn

from ...errors import UnsupportedError
from ...interop.copies import descendants
from ...interop.hooks import weight_hooks
from ...options.memory import AUTO, spelt, to_bytes
from . import transfer
from .inventory import Inventory
from .offload_group import Unit, unit_of
from .plan import Plan, Stage, plan_for
from .weight_shard import Share

USABLE = 0.95  # of what is free: the allocator's blocks have gaps, and the runtime wants some too


def refuse_offloading(modules: list[nn.Module]) -> None:
    if any(map(weight_hooks, modules)):
        raise UnsupportedError(
            "memory and shard_weights move the weights themselves, so they cannot be combined with diffusers' "
            "offloading, its layerwise casting or a device map"
        )


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    runtime = torch.get_device_module(device)
    return runtime.mem_get_info(device)[0] + runtime.memory_reserved(device) - runtime.memory_allocated(device)


def _refuse_backward(_: Any) -> Any:
    raise UnsupportedError("streamed weights have no backward pass: call sd_npu.restore before training")


class Pool:
    def __init__(
        self, inventory: Inventory, device: torch.device, memory: Any, group: Any, on_sharding: Callable[[], None]
    ) -> None:
        """Sets up the pool of one device. `group` has the ranks that share the weights, if any do."""
        self._inventory, self._device, self._group, self._on_sharding = inventory, device, group, on_sharding
        self._mover, self._lock = transfer.mover_for(device, group is not None), threading.RLock()
        self.budget = math.inf if memory is None else self._free() if memory == AUTO else to_bytes(memory)
        self.step: tuple[Stage, Plan] | None = None  # while a denoiser last ran
        self._stage: Stage | None = None
        # A pass is one run through a model. The order of the last one tells what to fetch ahead in the next.
        self._passed: dict[nn.Module, None] = {}
        self._follows: dict[nn.Module, nn.Module | None] = {}
        self._coming: Unit | None = None

    def _units(self) -> dict[nn.Module, Unit]:
        units = {module: unit_of(module) for module in self._inventory.members}
        return {module: unit for module, unit in units.items() if unit and unit.device == self._device}

    def _free(self) -> int:
        """The usable bytes on the device: those that are free, and those that the target holds there already.

        On a host the target's are not added, since mapped files already count as free.
        """
        ours = {x for part in self._inventory.components for x in (*part.parameters(), *part.buffers())}
        held = 0 if self._device.type == "cpu" else sum(x.nbytes for x in ours if x.device == self._device)
        return int(USABLE * (_free_bytes(self._device) + held))

    def _measure(self) -> int:
        return self._inventory.measure_on(self._device, 1 if self._group is None else self._group.size())

    def room_for(self, stage: Stage) -> float:
        """The most bytes that the budget can leave for the stage's activations."""
        with self._lock:
            self._refresh(self._units())
            return self.budget - self._measure() - stage.least

    def _refresh(self, units: dict[nn.Module, Unit]) -> bool:
        """Refreshes the units, and says whether any has to be placed."""
        changed = [unit.refresh() for unit in units.values()]
        return any(changed) or not all(unit.is_placed for unit in units.values())

    def _cancel(self) -> None:
        if (unit := self._coming) is not None:
            self._coming = None
            self._mover.cancel(unit)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _replan(self, stage: Stage) -> None:
        self._cancel()
        self._stage, units = None, self._units()
        self._refresh(units)
        there = {module: unit.is_resident for module, unit in units.items()}
        plan = plan_for(stage, self._inventory.distinct_stages(), there, self._measure(), self.budget)
        if plan.peak > self.budget and stage.is_denoiser:
            needed, stage.activations = spelt(plan.peak), 0
            raise UnsupportedError(
                f"this request needs about {needed} on {self._device}, and memory allows {spelt(self.budget)}: "
                f"give memory='{needed}', or ask for less"
            )
        moving = [x for module, x in units.items() if not x.is_placed or x.is_resident != (module in plan.resident)]
        if moving:
            self._mover.reserve(0)
        for unit in sorted(moving, key=lambda x: x.module in plan.resident):  # those that leave go first
            if self._group is not None and unit.share is None:
                self._on_sharding()
                unit.share = Share(unit, self._group)
            self._mover.place(unit, unit.module in plan.resident, self._inventory.members[unit.module].is_denoiser)
            unit.placed(unit.module in plan.resident)
        self._measure()
        self._mover.reserve(stage.slot([module for module in stage.sizes if module in plan.resident]))
        self._stage, self.step = stage, (stage, plan) if stage.is_denoiser else self.step

    def make_room(self, stage: Stage, activations: int, is_stale: bool = False) -> None:
        """Lets the stage take over, if it has not, with that much room for activations or what it has had so far."""
        with self._lock:
            if stage is not self._stage or activations > stage.activations or is_stale:
                stage.activations = max(activations, stage.activations * (stage is self._stage))
                self._replan(stage)

    def end_pass(self) -> None:
        """Ends a pass through a model, and cancels the pending fetch.

        Nothing is fetched across passes, since the weights may be edited between them.
        """
        with self._lock:
            if self._passed:
                self._follows[next(reversed(self._passed))] = None
            self._passed.clear()
            self._cancel()

    def _after(self, module: nn.Module, stage: Stage) -> nn.Module | None:
        if module not in self._follows:
            order = list(stage.sizes)
            self._follows = dict(zip(order, [*order[1:], None], strict=True)) | self._follows
        return self._follows[module]

    def _begin(self, module: nn.Module, stage: Stage, activations: int) -> None:
        last = next(reversed(self._passed), None)
        has_ended = last is not None and not stage.is_denoiser and self._follows.get(last) is None
        if module in self._passed or stage is not self._stage or has_ended:
            self.end_pass()
        elif last is not None:
            self._follows[last] = module
        is_stale = False
        if not self._passed:
            own = {x: unit for x, unit in self._units().items() if self._inventory.members[x] is stage}
            refuse_offloading(descendants(module))
            is_stale = self._refresh(own)
        self.make_room(stage, activations, is_stale)
        self._passed[module] = None

    def _fetch_next(self, module: nn.Module, stage: Stage) -> None:
        ahead, looked_at = self._after(module, stage), set(self._passed)
        while self._coming is None and ahead is not None and ahead not in looked_at:
            if (unit := unit_of(ahead)) is not None and ahead in stage.sizes and _is_streamed(unit):
                self._mover.fetch(unit)
                self._coming = unit
            looked_at.add(ahead)
            ahead = self._follows.get(ahead)

    @contextmanager
    def running(self, unit: Unit, activations: int) -> Iterator[None]:
        """Keeps the unit's weights on the device while it runs, and fetches the next streamed unit's."""
        module, mover = unit.module, self._mover
        stage = self._inventory.members[module]
        with self._lock:
            self._begin(module, stage, activations)
            if not _is_streamed(unit):
                yield
            else:
                try:
                    with torch.inference_mode(False), torch.no_grad():
                        if self._coming is not unit:
                            self._cancel()
                            mover.fetch(unit)
                        self._coming = None
                        mover.enter(unit)
                        if mover.fetches_early:
                            self._fetch_next(module, stage)
                    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_backward):
                        yield
                finally:
                    with torch.inference_mode(False), torch.no_grad():
                        mover.leave(unit)
            with torch.inference_mode(False), torch.no_grad():
                self._fetch_next(module, stage)


def _is_streamed(unit: Unit) -> bool:
    return not unit.is_resident or unit.share is not None
