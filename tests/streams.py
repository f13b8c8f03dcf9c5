"""A card's streams and events, on the CPU. Work runs at once, and two uses of a buffer that could race raise."""

import contextlib
from collections import Counter, defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sd_npu.features.memory import transfer


class RaceError(AssertionError):
    pass


class Stream:
    def __init__(self, device=None):
        self.clock = Counter()  # how far each stream's work is known to have got, once this one gets here

    def has_waited_for(self, use):
        stream, time = use
        return self.clock[stream] >= time


class Event:
    def __init__(self):
        self.clock = Counter()

    def record(self, stream):
        self.clock = stream.clock.copy()

    def wait(self, stream):
        stream.clock |= self.clock


class Runtime(TorchDispatchMode):
    """In place of `torch.npu`. As a context, it follows which stream reads and writes each storage."""

    Stream, Event = Stream, Event

    def __init__(self):
        super().__init__()
        self.main = self.current = Stream()
        self.side_copies = []  # the bytes of each
        self._reads, self._written, self._kept = defaultdict(dict), {}, []

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def _use(self, x, writes):
        address, stream = x.untyped_storage().data_ptr(), self.current
        self._kept.append(x.untyped_storage())  # so that no other has its address
        earlier = [
            *([self._written[address]] if address in self._written else []),
            *list(self._reads[address].items()) * writes,
        ]
        if not all(map(stream.has_waited_for, earlier)):
            raise RaceError("a buffer is written while in use" if writes else "a buffer is read before it is filled")
        if writes:
            self._written[address] = stream, stream.clock[stream]
        else:
            self._reads[address][stream] = stream.clock[stream]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.current.clock[self.current] += 1
        if self.current is not self.main and func is torch.ops.aten.copy_.default:
            self.side_copies.append(args[0].nbytes)
            self._use(args[0], writes=True)
        elif not func.is_view and func is not torch.ops.aten.set_.source_Storage_storage_offset:
            for x in (x for x in tree_leaves((args, kwargs)) if type(x) in (torch.Tensor, torch.nn.Parameter)):
                self._use(x, writes=False)
        return func(*args, **kwargs or {})


def as_on_a_card(monkeypatch):
    """Weights on the CPU then travel as a card's do: packed, and through slots."""
    runtime = Runtime()
    monkeypatch.setattr(transfer, "transfer_for", lambda device, shards: transfer.Slots(device, runtime))
    return runtime
