"""Draws each order with stock and accelerated, on one pipeline and one thread."""

import gc
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ..api import accelerate, report
from ..diagnostics.meters import peak_bytes_of
from ..errors import Error, is_out_of_memory, one_line
from ..executors.discovery import named_modules
from ..options import Options
from ..reporting import Report
from ..serving.drawing import Drawing, draw
from ..switching import back_to_stock, switch_cache, temporarily_stock
from ..warming import WARM_UP_STEPS
from .form import Order


class StoppedError(Error):
    """The visitor has pressed Stop, or left."""


@dataclass(frozen=True)
class Run:
    drawing: Drawing
    warm_up_s: float | None  # None where an earlier request has paid for it
    peak_bytes: int | None
    weight_bytes: int


@dataclass(frozen=True)
class Comparison:
    stock: Run
    ours: Run
    report: Report


@dataclass(eq=False)
class Job:
    order: Order
    visitor: str | None
    present: Callable[[Comparison], Any]
    stage: str | None = None  # None while it waits
    done: float = 0.0  # of the stage
    is_stopped: bool = False
    result: "Future[Any]" = field(default_factory=Future)

    def advance(self, stage: str, steps: int = 0, of: int = 1) -> None:
        if self.is_stopped:
            raise StoppedError("Stopped.")
        self.stage, self.done = f"{stage}, step {steps} of {of}" if steps else stage, steps / of


def _shapes(request: dict[str, Any]) -> tuple[Any, ...]:
    """What a compile or a first-call check may depend on."""
    sizes = [request.get(name) for name in ("width", "height", "num_frames")]
    return *sizes, *request, request.get("guidance_scale", 0) > 1, getattr(request.get("image"), "size", None)


class Studio:
    def __init__(self, pipe: Any, device: torch.device, max_queue: int) -> None:
        self.pipe, self.device, self.max_queue = pipe, device, max_queue
        self._worker = ThreadPoolExecutor(1, initializer=torch.get_device_module(device).set_device, initargs=(device,))
        self._jobs: list[Job] = []
        self._lock = threading.Lock()
        self._options: Options | None = None  # of the pipeline now, but for the cache
        self._warm: dict[str, set[tuple[Any, ...]]] = {"Stock": set(), "sd_npu": set()}

    def submit(self, order: Order, visitor: str | None, present: Callable[[Comparison], Any]) -> Job:
        """The result is what `present` returns. That is part of the turn, or it would disturb the next one's timing."""
        with self._lock:
            if len(self._jobs) >= self.max_queue:
                raise Error(f"the queue is full, at {self.max_queue} requests: try again in a moment")
            self._jobs.append(job := Job(order, visitor, present))
            job.result = self._worker.submit(self._serve, job)
        job.result.add_done_callback(lambda _: self._jobs.remove(job))
        return job

    def in_turn(self, work: Callable[[], Any]) -> "Future[Any]":
        """For work that would disturb a timing."""
        return self._worker.submit(work)

    def ahead_of(self, job: Job) -> int:
        jobs = self._jobs.copy()
        return jobs.index(job) if job in jobs else 0

    def stop(self, is_meant: Callable[[Job], bool]) -> None:
        for job in filter(is_meant, self._jobs.copy()):
            job.is_stopped = True
            job.result.cancel()

    def close(self) -> None:
        self.stop(lambda _: True)
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _serve(self, job: Job) -> Any:
        try:
            comparison = self._compare(job)
            job.advance("Comparing")
            return job.present(comparison)
        except StoppedError as error:
            failure: Error = StoppedError(str(error))
        except Exception as error:
            self._options = None  # the next request starts from stock
            if is_out_of_memory(error):
                failure = Error("the server ran out of memory: try a smaller size, or fewer frames")
            elif isinstance(error, Error):
                failure = Error(str(error))
            else:
                logging.getLogger(__name__).exception("A request has failed")
                failure = Error(f"{type(error).__name__}: {one_line(error)}")
        # Out here the traceback, which held the request's tensors, is gone.
        if hasattr(self.pipe, "maybe_free_model_hooks"):  # a modular pipeline tidies up itself
            self.pipe.maybe_free_model_hooks()
        if hasattr(getattr(self.pipe, "vae", None), "clear_cache"):  # a video VAE keeps the frames that it had got to
            self.pipe.vae.clear_cache()
        gc.collect()
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()
        raise failure

    def _compare(self, job: Job) -> Comparison:
        options = replace(job.order.options, cache=None)
        if options != self._options:
            self._options = None
            self._warm["sd_npu"].clear()
            back_to_stock(self.pipe, options)
        job.advance("Stock: getting ready")
        with temporarily_stock(self.pipe):
            stock = self._run(job, "Stock", "warming up")
            job.advance("sd_npu: getting ready")
        if options.graph == "aclgraph" and options.quantize:  # the weights have moved, so it captures again
            self._warm["sd_npu"].clear()
        if self._options is None:
            accelerate(self.pipe, **vars(options))
            self._options = options
        switch_cache(self.pipe, job.order.options.cache)
        ours = self._run(job, "sd_npu", "compiling and checking" if options.compile else "checking")
        return Comparison(stock, ours, report(self.pipe))

    def _run(self, job: Job, label: str, warming: str) -> Run:
        request, warm_up_s = job.order.request, None

        def run(stage: str, **changes: Any) -> Drawing:
            job.advance(stage)
            return draw(self.pipe, request | changes, job.order.seed, label, partial(job.advance, stage))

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
        tensors = (x for _, part in named_modules(self.pipe) for x in (*part.parameters(False), *part.buffers(False)))
        return Run(drawings[-1], warm_up_s, peak, sum(x.nbytes for x in set(tensors)))
