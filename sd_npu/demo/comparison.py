"""Draws each wish with stock and accelerated, on one pipeline and one thread."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..api import accelerate, report
from ..diagnostics.meters import peak_bytes_of
from ..errors import Error
from ..features.quantize.layer import QuantizedLinear
from ..generation.engine import Engine, Order
from ..generation.queue import Queue, StoppedError, Ticket
from ..generation.run import Drawing
from ..loading.source import ModelSource
from ..options import Options
from ..reporting import Report
from ..runtime.discovery import named_modules
from ..switching import back_to_stock, temporarily_stock
from ..warming import WARM_UP_STEPS
from .form import Wish


@dataclass(frozen=True)
class Run:
    drawing: Drawing
    warm_up_s: float | None  # None where an earlier request has paid for it
    peak_bytes: int | None
    weight_bytes: int
    rotation_bytes: int  # beside them. Each quantised layer has a matrix, which only on a toy is not negligible


@dataclass(frozen=True)
class Comparison:
    wish: Wish
    stock: Run
    ours: Run
    report: Report


def _shapes(request: dict[str, Any]) -> tuple[Any, ...]:
    """A key for the parts of a request that a compile or a first-call check may depend on."""
    sizes = [request.get(name) for name in ("width", "height", "num_frames")]
    return *sizes, *request, request.get("guidance_scale", 0) > 1, getattr(request.get("image"), "size", None)


class Studio:
    def __init__(self, pipe: Any, source: ModelSource, device: torch.device, max_queue: int) -> None:
        self.pipe, self.device, self.queue = pipe, device, Queue(max_queue)
        self._engine = Engine(pipe, source, device, prompt_cache_bytes=0)  # both have to encode the prompt
        self._options: Options | None = None  # of the pipeline now, but for the cache
        self._warm: dict[str, set[tuple[Any, ...]]] = {"Stock": set(), "sd_npu": set()}
        self.queue.start_thread(partial(torch.get_device_module(device).set_device, device))

    def submit(
        self, wish: Wish, visitor: str | None, present: Callable[[Comparison], Any], replaces: bool = False
    ) -> Ticket:
        """Queues a comparison, and returns a ticket whose result is what `present` makes of it.

        `present` runs within the request's turn, or it would disturb the next one's timing.
        """

        def serve(ticket: Ticket) -> Any:
            try:
                return self._engine.contained(lambda: present(self._compare(wish, ticket)))
            except Error as error:
                self._options = self._options if isinstance(error, StoppedError) else None  # it starts from stock
                raise

        return self.queue.submit(serve, visitor, replaces)

    def stop(self, is_meant: Callable[[Ticket], bool]) -> None:
        for ticket in filter(is_meant, self.queue.tickets):
            ticket.stop()

    def close(self) -> None:
        self.stop(lambda _: True)
        self.queue.close()

    def _compare(self, wish: Wish, ticket: Ticket) -> Comparison:
        options = replace(wish.options, cache=None)
        if options != self._options:
            self._options = None
            self._warm["sd_npu"].clear()
            back_to_stock(self.pipe, options)
        ticket.advance(0, "Stock: getting ready")
        with temporarily_stock(self.pipe):
            stock = self._run(wish, ticket, "Stock", "warming up")
            ticket.advance(0, "sd_npu: getting ready")
        if options.graph == "aclgraph" and options.quantize:  # the weights have moved, so it captures again
            self._warm["sd_npu"].clear()
        if self._options is None:
            accelerate(self.pipe, **vars(options))
            self._options = options
        ours = self._run(
            wish, ticket, "sd_npu", "compiling, which can take minutes, once" if options.compile else "checking"
        )
        ticket.advance(1, "Comparing")
        return Comparison(wish, stock, ours, report(self.pipe))

    def _run(self, wish: Wish, ticket: Ticket, label: str, warming: str) -> Run:
        request, warm_up_s = wish.request, None

        def run(stage: str, **changes: Any) -> Drawing:
            def on_step(done: int, steps: int) -> None:
                ticket.advance(done / steps, f"{stage}, step {done} of {steps}")

            ticket.advance(0, stage)
            return self._engine.draw(Order(request | changes, wish.seed, wish.options.cache), label, on_step)

        if _shapes(request) not in self._warm[label]:
            start, whole = time.perf_counter(), {"strength": 1.0} if "strength" in request else {}
            run(f"{label}: {warming}", num_inference_steps=WARM_UP_STEPS, **whole)
            warm_up_s = time.perf_counter() - start
            self._warm[label].add(_shapes(request))
        drawings: list[Drawing] = []
        for _ in range(2):  # a prompt of a new length may compile too, and that is no fair timing
            compiles = report(self.pipe).compiles
            peak = peak_bytes_of(lambda: drawings.append(run(label)), self.device)
            if report(self.pipe).compiles == compiles:
                break
            warm_up_s = (warm_up_s or 0) + drawings[-1].total_s
        parts = [part for _, part in named_modules(self.pipe)]
        tensors = {x for part in parts for x in (*part.parameters(False), *part.buffers(False))}
        rotations = sum(part.get_buffer("rotation").nbytes for part in parts if isinstance(part, QuantizedLinear))
        return Run(drawings[-1], warm_up_s, peak, sum(x.nbytes for x in tensors) - rotations, rotations)
