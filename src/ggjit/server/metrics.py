"""Prometheus metrics. No label holds anything that a client wrote, so their number is bounded."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ggjit.engine.config import Stats

CLIENT_LEFT = 499  # nginx's status for it
OUTCOME = "ggjit.outcome"  # a key of the scope: the status to count, where it is not the one that was sent

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class _EngineCollector(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield GaugeMetricFamily("ggjit_requests_running", "Sequences being generated.", stats.running)
        yield GaugeMetricFamily("ggjit_requests_waiting", "Sequences waiting for a place.", stats.waiting)
        yield GaugeMetricFamily("ggjit_cache_bytes", "Memory that the cache holds.", stats.cache_bytes)
        yield CounterMetricFamily("ggjit_prompt_tokens", "Tokens of prompts.", stats.prompt_tokens)
        yield CounterMetricFamily("ggjit_cached_tokens", "Tokens of prompts found in the cache.", stats.cached_tokens)
        yield CounterMetricFamily("ggjit_generated_tokens", "Tokens generated.", stats.generated_tokens)
        yield CounterMetricFamily("ggjit_drafted_tokens", "Draft tokens proposed.", stats.drafted_tokens)
        yield CounterMetricFamily("ggjit_accepted_tokens", "Draft tokens accepted.", stats.accepted_tokens)
        yield CounterMetricFamily("ggjit_disk_tokens", "Tokens read from the cache on disk.", stats.disk_tokens)
        yield CounterMetricFamily("ggjit_preemptions", "Caches given up for lack of memory.", stats.preemptions)
        yield CounterMetricFamily("ggjit_passes", "Forward passes.", stats.passes)


class Metrics:
    """A registry of its own, so that a process may hold several apps."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        self.registry = own = CollectorRegistry()
        own.register(_EngineCollector(stats))
        ProcessCollector(registry=own)
        self.requests = Counter("ggjit_http_requests", "Requests that have ended.", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "ggjit_http_request_seconds", "From a request to its last byte.", ["route"], buckets=_SECONDS, registry=own
        )
        self.first_token = Histogram(
            "ggjit_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=own
        )


class MetricsMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, scope.get(OUTCOME, status)).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - began)
