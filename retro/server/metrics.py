"""What Prometheus reads at `/metrics`."""

from collections.abc import Iterator
from weakref import WeakSet

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from retro.inference.core import EngineCore
from retro.inference.request import Request

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics(Collector):
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._begun: WeakSet[Request] = WeakSet()
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.responses = Counter("retro_responses", "By HTTP status", ["status"], registry=registry)
        self.finished = Counter(
            "retro_finished", "Choices, by how they ended", ["reason"], registry=registry
        )
        self.prompt_tokens = Counter("retro_prompt_tokens", "Received", registry=registry)
        self._first_token, self._whole = (
            Histogram(f"retro_{name}_seconds", "Since arrival", buckets=_SECONDS, registry=registry)
            for name in ("first_token", "last_token")
        )

    def record(self, request: Request, seconds: float) -> None:
        """After a step that gave `request` a token, or finished it."""
        if request not in self._begun:
            self._begun.add(request)
            self._first_token.observe(seconds)
        if request.is_finished:
            self._whole.observe(seconds)
            self.finished.labels(request.finish_reason or "error").inc()

    def collect(self) -> Iterator[Metric]:
        core, scheduler = self._core, self._core.scheduler
        for name, meaning, value in (
            ("running", "Choices in the batch", len(scheduler.running)),
            ("waiting", "Choices in the queue", scheduler.num_waiting),
            ("blocks", "Of the cache", core.config.blocks),
            ("free_blocks", "Those that no request holds", scheduler.block_manager.num_free_blocks),
        ):
            yield GaugeMetricFamily(f"retro_{name}", meaning, value)
        for name, meaning, value in (
            ("generated_tokens", "Drawn", core.num_generated_tokens),
            ("reused_tokens", "Found in the cache, and not computed", scheduler.num_cached_tokens),
            ("preemptions", "Times that a request gave up its blocks", scheduler.num_preemptions),
        ):
            yield CounterMetricFamily(f"retro_{name}", meaning, value)
