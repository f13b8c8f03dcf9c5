"""The weights on one device: follows the plan as stages take over, and fetches each offload group ahead of its call."""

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
from .offload_group import OffloadGroup, offload_group_of
from .plan import Plan, Stage, plan_for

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
        self,
        inventory: Inventory,
        device: torch.device,
        memory: Any,
        process_group: Any,
        on_sharding: Callable[[], None],
    ) -> None:
        """Sets up the pool of one device. `process_group` has the ranks that share the weights, if any do."""
        self._inventory, self._device, self._process_group, self._on_sharding = (
            inventory,
            device,
            process_group,
            on_sharding,
        )
        self._transfer, self._lock = transfer.transfer_for(device, process_group is not None), threading.RLock()
        self.budget = math.inf if memory is None else self._free() if memory == AUTO else to_bytes(memory)
        self.step: tuple[Stage, Plan] | None = None  # while a denoiser last ran
        self._stage: Stage | None = None
        # A pass is one run through a model. The order of the last one tells what to fetch ahead in the next.
        self._passed: dict[nn.Module, None] = {}
        self._follows: dict[nn.Module, nn.Module | None] = {}
        self._coming: OffloadGroup | None = None

    def _groups(self) -> dict[nn.Module, OffloadGroup]:
        groups = {module: offload_group_of(module) for module in self._inventory.members}
        return {module: group for module, group in groups.items() if group and group.device == self._device}

    def _free(self) -> int:
        """The usable bytes on the device: those that are free, and those that the target holds there already.

        On a host the target's are not added, since mapped files already count as free.
        """
        ours = {x for part in self._inventory.components for x in (*part.parameters(), *part.buffers())}
        held = 0 if self._device.type == "cpu" else sum(x.nbytes for x in ours if x.device == self._device)
        return int(USABLE * (_free_bytes(self._device) + held))

    def _measure(self) -> int:
        return self._inventory.measure_on(
            self._device, 1 if self._process_group is None else self._process_group.size()
        )

    def room_for(self, stage: Stage) -> float:
        """The most bytes that the budget can leave for the stage's activations."""
        with self._lock:
            self._refresh(self._groups())
            return self.budget - self._measure() - stage.least

    def _refresh(self, groups: dict[nn.Module, OffloadGroup]) -> bool:
        """Refreshes the offload groups, and says whether any has to be placed."""
        changed = [group.refresh() for group in groups.values()]
        return any(changed) or not all(group.is_placed for group in groups.values())

    def _cancel(self) -> None:
        if (group := self._coming) is not None:
            self._coming = None
            self._transfer.cancel(group)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _replan(self, stage: Stage) -> None:
        self._cancel()
        self._stage, groups = None, self._groups()
        self._refresh(groups)
        there = {module: group.is_resident for module, group in groups.items()}
        plan = plan_for(stage, self._inventory.distinct_stages(), there, self._measure(), self.budget)
        if plan.peak > self.budget and stage.is_denoiser:
            needed, stage.activations = spelt(plan.peak), 0
            raise UnsupportedError(
                f"this request needs about {needed} on {self._device}, and memory allows {spelt(self.budget)}: "
                f"give memory='{needed}', or ask for less"
            )
        moving = [x for module, x in groups.items() if not x.is_placed or x.is_resident != (module in plan.resident)]
        if moving:
            self._transfer.reserve(0)
        for group in sorted(moving, key=lambda x: x.module in plan.resident):  # those that leave go first
            if self._process_group is not None and group.shard is None:
                self._on_sharding()
                group.shard_over(self._process_group)
            is_resident, runs_often = group.module in plan.resident, self._inventory.members[group.module].is_denoiser
            group.placed(is_resident, self._transfer.place(group, is_resident, runs_often))
        self._measure()
        self._transfer.reserve(stage.slot([module for module in stage.sizes if module in plan.resident]))
        self._stage, self.step = stage, (stage, plan) if stage.is_denoiser else self.step

    def agree_on_budget(self, all_reduce_max: Callable[[list[float]], list[float]]) -> None:
        """Takes the smallest budget of all ranks."""
        self.budget = int(-all_reduce_max([-self.budget])[0])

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
            own = {x: group for x, group in self._groups().items() if self._inventory.members[x] is stage}
            refuse_offloading(descendants(module))
            is_stale = self._refresh(own)
        self.make_room(stage, activations, is_stale)
        self._passed[module] = None

    def _fetch_next(self, module: nn.Module, stage: Stage) -> None:
        ahead, looked_at = self._after(module, stage), set(self._passed)
        while self._coming is None and ahead is not None and ahead not in looked_at:
            if (group := offload_group_of(ahead)) is not None and ahead in stage.sizes and _is_streamed(group):
                self._transfer.fetch(group)
                self._coming = group
            looked_at.add(ahead)
            ahead = self._follows.get(ahead)

    @contextmanager
    def running(self, group: OffloadGroup, activations: int) -> Iterator[None]:
        """Keeps the group's weights on the device while it runs, and fetches those of the next streamed group."""
        module, transfer = group.module, self._transfer
        stage = self._inventory.members[module]
        with self._lock:
            self._begin(module, stage, activations)
            if not _is_streamed(group):
                yield
            else:
                try:
                    with torch.inference_mode(False), torch.no_grad():
                        if self._coming is not group:
                            self._cancel()
                            transfer.fetch(group)
                        self._coming = None
                        transfer.enter(group)
                        if transfer.fetches_early:
                            self._fetch_next(module, stage)
                    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_backward):
                        yield
                finally:
                    with torch.inference_mode(False), torch.no_grad():
                        transfer.leave(group)
            with torch.inference_mode(False), torch.no_grad():
                self._fetch_next(module, stage)


def _is_streamed(group: OffloadGroup) -> bool:
    return not group.is_resident or group.shard is not None
