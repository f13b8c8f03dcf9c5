"""Joins the process group, and arranges its ranks as batch x ring x ulysses."""

import atexit
import functools
import os
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from ...devices.choice import pick_device
from ...devices.stack import OLDEST_TORCH_FOR_GRAPHS, torch_before
from ...errors import Error, OptionError, UnsupportedError, one_line
from ...options.parallel import Parallel

_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
_HCCL_SECONDS = 120, 7200  # the range that it takes
_ours: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the process group, if it is not the user's
_meshes: "weakref.WeakKeyDictionary[Any, dict[Parallel, Mesh]]" = weakref.WeakKeyDictionary()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def join_process_group(
    timeout: float = Parallel.timeout, cards: Iterable[torch.device] = (), with_gloo: bool = True
) -> None:
    """Starts the process group, unless the user has, and selects this rank's card.

    `cards` are where the weights are. A model on the host may yet move to any device.
    """
    if dist.is_initialized():
        return
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UnsupportedError(f"several ranks need a launcher ({missing[0]} is not set): start this with torchrun")
    card = next((x for x in cards if x.type in ("npu", "cuda")), None)
    kind, local_rank = (card or pick_device("auto")).type, int(os.getenv("LOCAL_RANK", "0"))
    if kind != "cpu":
        runtime = getattr(torch, kind)
        if card is not None and card.index == 0 and local_rank % runtime.device_count():
            raise OptionError(f"local rank {local_rank} has its model on {card}: move it to '{kind}:{local_rank}'")
        runtime.set_device(local_rank % runtime.device_count() if card is None else card)
    if kind == "npu":  # HCCL reads these in place of the group's timeout. A first collective may wait for a compile
        for name in ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"):
            os.environ.setdefault(name, str(min(max(round(timeout), _HCCL_SECONDS[0]), _HCCL_SECONDS[1])))
    backend = f"cpu:gloo,{kind}:{_BACKENDS[kind]}" if with_gloo and kind != "cpu" else _BACKENDS[kind]
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    _ours.add(dist.group.WORLD)
    atexit.register(_leave)


def _control_device() -> torch.device:
    """The device for small messages. A user's own group may have no backend for the host."""
    return torch.device("cpu") if "gloo" in dist.get_backend_config() else pick_device("auto")


def all_reduce_max(values: Sequence[float], group: Any = None) -> list[float]:
    """The largest of each value over the ranks."""
    shared = torch.tensor(values, dtype=torch.float32, device=_control_device())
    dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    return shared.tolist()


def _extremes(values: list[float]) -> Iterator[tuple[float, float]]:
    both = all_reduce_max([*values, *(-x for x in values)])
    return zip((-x for x in both[len(values) :]), both, strict=False)


def _fingerprint(x: Any) -> list[float]:
    """A tensor's size, and sums that rounding hardly moves but other values do."""
    if not isinstance(x, Tensor) or x.numel() == 0:
        return [0.0] * 6
    flat = x.detach().flatten().float().nan_to_num(0, 0, 0)
    return [x.numel(), *torch.stack([flat.norm(), *(flat[start::4].sum() for start in range(4))]).tolist()]


def require_same(named: dict[str, Any]) -> None:
    """Raises on every rank if their tensors of these names differ."""
    bounds = list(_extremes([value for x in named.values() for value in _fingerprint(x)]))
    for index, name in enumerate(named):
        (fewest, most), *sums = bounds[6 * index : 6 * index + 6]
        if fewest != most or any(high - low > 0.02 * sums[0][1] for low, high in sums):
            raise Error(
                f"the ranks were given different {name}. Make the same call on every rank, with "
                "generator=torch.Generator().manual_seed(seed) and one seed"
            )


class Mesh:
    def __init__(self, settings: Parallel) -> None:
        self.settings, self._busy = settings, threading.Lock()
        degrees = self._degrees = {"batch": settings.batch, "ring": settings.ring, "ulysses": settings.ulysses}
        if any(low != high for low, high in _extremes([*degrees.values(), settings.shard_weights])):
            raise OptionError(f"the ranks were given different layouts; this one has {settings}")
        self._device = torch.device("cpu") if dist.get_backend() == "gloo" else pick_device("auto")
        mesh = init_device_mesh(kind := self._device.type, tuple(degrees.values()), mesh_dim_names=tuple(degrees))
        self.batch, self.ring, self.ulysses = map(mesh.get_group, degrees)
        self.sequence = mesh["ring", "ulysses"]._flatten().get_group()
        self.weights = None  # a group of its own, so that no exchange of tokens queues behind a block's weights
        if settings.shard_weights:
            self.weights = dist.new_subgroups(settings.weight_shares, timeout=timedelta(seconds=settings.timeout))[0]
        groups = {self.batch, self.ring, self.ulysses, self.sequence} - {dist.group.WORLD} | set(_ours)
        for group in groups if kind != "npu" else ():
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=settings.timeout), group)

    def start_communicators(self) -> None:
        """Runs a small collective on each group. HCCL takes 400 MB for a group at its first. Every rank calls it."""
        groups = dist.group.WORLD, self.batch, self.sequence, *self.for_attention(self._device), self.weights
        for group in dict.fromkeys(x for x in groups if x is not None and x.size() > 1):
            dist.all_reduce(torch.zeros(1, device=self._device), group=group)

    def for_attention(self, device: torch.device) -> tuple[Any, Any]:
        """The ring's group and Ulysses', on HCCL alone for an NPU.

        TorchAir takes a group that also has gloo for one on the CPU.
        """
        if device.type != "npu" or dist.get_backend(self.ring) == "hccl":
            return self.ring, self.ulysses
        return self._on_hccl_alone

    @functools.cached_property
    def _on_hccl_alone(self) -> tuple[Any, Any]:
        if torch_before(OLDEST_TORCH_FOR_GRAPHS):  # it has no `backend_override`, and no graphs that would need it
            return self.ring, self.ulysses
        override: Any = dict.fromkeys(self._degrees, "hccl")
        shape, names = tuple(self._degrees.values()), tuple(self._degrees)
        mesh = init_device_mesh("npu", shape, mesh_dim_names=names, backend_override=override)
        return mesh.get_group("ring"), mesh.get_group("ulysses")

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Guards work that the ranks do together against a second thread and a lost rank."""
        if not self._busy.acquire(blocking=False):
            raise UnsupportedError("two threads are using the ranks at once: queue the requests, in one order on all")
        try:
            with naming_lost_ranks():
                yield
        finally:
            self._busy.release()


@contextmanager
def naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not re.search(r"gloo|[NH]CCL", str(error)):
            raise
        raise Error(f"another rank has ended, or has not made the same call in time: {one_line(error)}") from error


def mesh_for(settings: Parallel, cards: Iterable[torch.device] = ()) -> Mesh:
    """The mesh of that layout. The first time, every rank must ask at the same point."""
    if settings.ranks != (size := world_size()):
        advice = f"torchrun --nproc-per-node {settings.ranks}"
        raise OptionError(f"{settings} needs {settings.ranks} ranks, and there are {size}: start it with {advice}")
    join_process_group(settings.timeout, cards)
    known = _meshes.setdefault(dist.group.WORLD, {})
    if settings not in known:
        known[settings] = Mesh(settings)
    return known[settings]
