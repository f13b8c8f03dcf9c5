"""What /metrics tells Prometheus."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ...generation.queue import Job
from ..service import Service
from .errors import ApiError

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 600, 1200, 3600)


class Metrics:
    def __init__(self, service: Service) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"sd_npu_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"sd_npu_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def running() -> int:
            return sum(job.started_at is not None for job in service.queue.jobs)

        self.responses = counter("http_responses", "Number of HTTP responses, by route and status", "route", "status")
        self._outcomes = counter("requests", "Number of finished requests, by outcome", "outcome")
        self._busy = counter("busy_seconds", "Total time spent running requests")
        self._cached = counter("cached_prompts", "Number of prompt cache hits")
        self._waits = seconds("queue", "Time that a request waited in the queue")
        self._latencies = seconds("request", "End-to-end request latency, queue time included")
        self._steps = seconds("step", "Typical time of one denoising step, observed once for each request")
        gauges = {
            "requests_running": ("Number of running requests", running),
            "requests_waiting": (
                "Number of requests waiting in the queue",
                lambda: max(0, len(service.queue.jobs) - running()),
            ),
            "compiles": ("Number of graphs compiled so far", lambda: service.compiles),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"sd_npu_{name}", meaning, registry=registry).set_function(read)

    def watch(self, job: Job) -> Job:
        job.result.add_done_callback(lambda _: self._count(job))
        return job

    def _count(self, job: Job) -> None:
        if job.started_at is None:
            self._outcomes.labels("cancelled").inc()
            return
        now, error = time.perf_counter(), job.result.exception()
        self._outcomes.labels("completed" if error is None else ApiError.of(error).code).inc()
        self._waits.observe(job.started_at - job.queued_at)
        self._busy.inc(now - job.started_at if error else job.result.result().busy_s)
        if error is None:
            result = job.result.result()
            self._latencies.observe(now - job.queued_at)
            self._cached.inc(result.cached_prompts)
            self._steps.observe(result.outputs[0].later_step_s or result.outputs[0].total_s)
