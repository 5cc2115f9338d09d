"""What /metrics reports. docs/reference/server.md lists it."""

import time
from collections import deque

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..engine.engine import Engine
from .jobs import Job

_RATE_SECONDS = 10
_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours = {"namespace": "gemma3n", "registry": self.registry}

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, **ours)  # type: ignore[arg-type]

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, **ours)  # type: ignore[arg-type]

        self.queue = gauge("queue_length", "Sequences accepted and not yet finished")
        self.requests = counter("requests", "Requests to /v1 by status; 499 means that the client left", "status")
        self._sequences = gauge("sequences", "Sequences in the engine", "state")
        self._cells = gauge("cache_cells", "Cells in use", "pool")
        self._pages = gauge("cache_pages", "Pages in use", "pool")
        self._prefixes = gauge("cache_prefixes", "Computed prefixes kept for reuse")
        gauge("cache_capacity_cells", "Cells in each pool").set(engine.cache.capacity)
        gauge("tokens_per_second", f"Tokens generated, over the last {_RATE_SECONDS} s").set_function(self._rate)
        self._generated = counter("generated_tokens", "Tokens generated")
        self._prompt = counter("prompt_tokens", "Tokens in the prompts of ended sequences")
        self._cached = counter("cached_tokens", "Those of them that were found in the cache")
        self._hits = counter("prefix_hits", "Ended sequences that started from a cached prefix")
        self._seconds = Histogram("request_seconds", "From acceptance to the end", buckets=_BUCKETS, **ours)  # type: ignore[arg-type]
        self._counted = 0  # generated tokens of the jobs that have not ended
        self._recent: deque[tuple[float, int]] = deque()
        self.observe([], [])

    def observe(self, jobs: list[Job], ended: list[Job]) -> None:
        """After each step, in the worker's thread. `ended` are among `jobs`, and will not come again."""
        now = time.perf_counter()
        total = _generated(jobs)
        self._generated.inc(total - self._counted)
        self._recent.append((now, total - self._counted))
        while self._recent[0][0] < now - _RATE_SECONDS:
            self._recent.popleft()
        self._counted = total - _generated(ended)
        for job in ended:
            self._seconds.observe(now - job.arrived)
            for request in job.requests:
                if request.sequence.started:
                    self._prompt.inc(request.sequence.prompt_length)
                    self._cached.inc(request.reused_tokens)
                if request.reused_tokens:
                    self._hits.inc()
        scheduler = self._engine.scheduler
        self._sequences.labels("waiting").set(len(scheduler.waiting))
        self._sequences.labels("running").set(len(scheduler.running))
        self._prefixes.set(len(scheduler.prefixes.entries))
        for name, pool in self._engine.cache.usage().pools.items():
            self._cells.labels(name).set(pool.cells)
            self._pages.labels(name).set(pool.pages)

    def _rate(self) -> float:
        start = time.perf_counter() - _RATE_SECONDS
        return sum(count for when, count in self._recent.copy() if when > start) / _RATE_SECONDS


def _generated(jobs: list[Job]) -> int:
    return sum(request.generated_tokens for job in jobs for request in job.requests)
