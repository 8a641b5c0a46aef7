"""What Prometheus reads at `/metrics`."""

from collections.abc import Iterator
from functools import partial
from weakref import WeakSet

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from retro.inference.core import EngineCore
from retro.inference.request import Request

_BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics(Collector):
    """The server's counters, and the scheduler's state at the time of each scrape."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._has_first_token: WeakSet[Request] = WeakSet()
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.responses = Counter(
            "retro_responses", "Responses, by HTTP status", ["status"], registry=registry
        )
        self.finished = Counter(
            "retro_finished", "Choices, by how they ended", ["reason"], registry=registry
        )
        self.prompt_tokens = Counter(
            "retro_prompt_tokens", "Prompt tokens received", registry=registry
        )
        histogram = partial(Histogram, buckets=_BUCKET_SECONDS, registry=registry)
        self._first_token = histogram("retro_first_token_seconds", "Time to the first token")
        self._last_token = histogram("retro_last_token_seconds", "Time to the last token")

    def record(self, request: Request, seconds: float) -> None:
        """Note that `request` got a token or finished, `seconds` after its call arrived."""
        if request not in self._has_first_token:
            self._has_first_token.add(request)
            self._first_token.observe(seconds)
        if request.is_finished:
            self._last_token.observe(seconds)
            self.finished.labels(request.finish_reason or "error").inc()

    def collect(self) -> Iterator[Metric]:
        scheduler = self._core.scheduler
        for name, meaning, value in (
            ("running", "Choices in the batch", len(scheduler.running)),
            ("waiting", "Choices in the queue", scheduler.num_waiting),
            ("blocks", "Blocks in the cache", self._core.sizes.num_blocks),
            ("free_blocks", "Blocks not in use", scheduler.block_manager.num_free_blocks),
        ):
            yield GaugeMetricFamily(f"retro_{name}", meaning, value)
        for name, meaning, value in (
            ("generated_tokens", "Tokens sampled", scheduler.num_generated_tokens),
            ("reused_tokens", "Tokens found in the prefix cache", scheduler.num_cached_tokens),
            ("preemptions", "Times that a request gave up its blocks", scheduler.num_preemptions),
            ("drafted_tokens", "Tokens drafted and checked", scheduler.num_drafted_tokens),
            ("accepted_tokens", "Drafted tokens that held", scheduler.num_accepted_tokens),
        ):
            yield CounterMetricFamily(f"retro_{name}", meaning, value)
