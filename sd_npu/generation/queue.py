"""The bounded queue in which requests wait for the model, with their progress and a way to stop them."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from ..errors import Error


class StoppedError(Error):
    """Whoever asked has stopped the request, or has left."""


class QueueFullError(Error):
    """As many requests run or wait as may."""


class UnavailableError(Error):
    """The model is not ready yet, or takes no more requests."""


@dataclass(eq=False)
class Ticket:
    """One request's place in the queue. It is kept until the model is really free, also after `stop`."""

    work: Callable[["Ticket"], Any] | None
    owner: str | None = None
    stage: str = ""
    done: float = 0.0  # from 0 to 1
    is_stopped: bool = False
    result: "Future[Any]" = field(default_factory=Future)  # cancelled, if its turn never came
    queued_at: float = field(default_factory=time.perf_counter)
    started_at: float | None = None

    def advance(self, done: float, stage: str = "") -> None:
        """Records the work's progress, or raises `StoppedError` if the request has been stopped."""
        if self.is_stopped:
            raise StoppedError("the request was stopped")
        self.done, self.stage = done, stage

    def stop(self) -> None:
        self.is_stopped = True
        self.result.cancel()


class Queue:
    """A bounded queue of requests, which run in their order on whichever threads call `run_next`."""

    def __init__(self, limit: int) -> None:
        self.limit, self.is_closed = limit, False
        self._tickets: list[Ticket] = []  # that run or wait
        self._waiting: SimpleQueue[Ticket] = SimpleQueue()
        self._lock = threading.Lock()

    @property
    def tickets(self) -> list[Ticket]:
        return self._tickets.copy()

    def require_room(self, replacing: str | None = None) -> None:
        """Raises if a request would be refused now. One that replaces an owner's takes that one's place."""
        if self.is_closed:
            raise UnavailableError("the server is shutting down")
        if sum(replacing is None or x.owner != replacing for x in self.tickets) >= self.limit:
            raise QueueFullError(f"the queue is full, at {self.limit} requests: try again in a moment")

    def admit(self, owner: str | None = None, replaces: bool = False) -> Ticket:
        """Takes a place for a request that has yet to be prepared. `start` or the ticket's `stop` must follow.

        With `replaces`, it takes the place of the owner's earlier request, which is stopped only if there is room.
        """
        with self._lock:
            earlier = [x for x in self._tickets if replaces and owner is not None and x.owner == owner]
            self.require_room(owner if replaces else None)
            self._tickets.append(ticket := Ticket(None, owner))
            ticket.result.add_done_callback(lambda _: self._forget(ticket))
        for each in earlier:
            each.stop()
        if self.is_closed:  # in the meantime
            ticket.result.cancel()
        return ticket

    def start(self, ticket: Ticket, work: Callable[[Ticket], Any]) -> Ticket:
        """Has an admitted request wait for its turn."""
        ticket.work, ticket.queued_at = work, time.perf_counter()
        self._waiting.put(ticket)
        return ticket

    def submit(self, work: Callable[[Ticket], Any], owner: str | None = None, replaces: bool = False) -> Ticket:
        return self.start(self.admit(owner, replaces), work)

    def _forget(self, ticket: Ticket) -> None:
        ticket.work = None  # it holds the request's pictures
        self._tickets.remove(ticket)

    def ahead_of(self, ticket: Ticket) -> int:
        tickets = self.tickets
        return tickets.index(ticket) if ticket in tickets else 0

    def run_next(self, timeout: float) -> bool:
        """Runs the next request. False if none has come within that many seconds."""
        try:
            ticket = self._waiting.get(timeout=timeout)
        except Empty:
            return False
        if ticket.result.set_running_or_notify_cancel() and ticket.work is not None:
            ticket.started_at = time.perf_counter()
            try:
                ticket.result.set_result(ticket.work(ticket))
            except Exception as error:
                ticket.result.set_exception(error)
        return True

    def start_thread(self, first: Callable[[], None] = lambda: None) -> None:
        """Runs `first`, and then the requests, on a thread that ends with the queue."""

        def take_turns() -> None:
            first()
            while not self.is_closed:
                self.run_next(1)

        threading.Thread(target=take_turns, daemon=True).start()

    def close(self) -> None:
        """Refuses new requests, and cancels those that wait. A signal handler may call it."""
        self.is_closed = True
        for ticket in self.tickets:
            ticket.result.cancel()
