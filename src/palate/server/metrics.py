"""Prometheus metrics. Every label has a fixed set of values, so none can hold an id from a request."""

import os
import time
from collections.abc import Collection, Iterator
from datetime import datetime
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from palate.model import Model

_LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_OTHER_LABEL = "other"


class ServerMetrics:
    """The metrics of one application. With `PROMETHEUS_MULTIPROC_DIR`, the totals cover all workers."""

    def __init__(self) -> None:
        is_shared = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        self._registry = CollectorRegistry()
        if is_shared:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        registry = None if is_shared else self._registry
        requests = Counter(
            "palate_requests", "Responses sent.", ["method", "route", "status"], registry=registry
        )
        latencies = Histogram(
            "palate_request_duration_seconds",
            "The time from a request's headers to its response.",
            ["method", "route"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.fallbacks = Counter(
            "palate_fallbacks", "Rankings for an unknown user or history.", registry=registry
        )
        reloads = Counter(
            "palate_model_reloads", "Attempts to load a replaced model file.", ["result"], registry=registry
        )
        self.successful_reloads = reloads.labels("success")
        self.failed_reloads = reloads.labels("failure")
        # `labels` validates its arguments and takes a lock on every call.
        self._get_request_counter = cache(requests.labels)
        self._get_latency_histogram = cache(latencies.labels)

    def record_request(self, method: str, route: str, status_code: int, seconds: float) -> None:
        self._get_request_counter(method, route, status_code).inc()
        self._get_latency_histogram(method, route).observe(seconds)

    def render_text(self, model: Model, modified_time: float) -> bytes:
        """Return all metrics in the text format. `modified_time` is that of the model, in Unix seconds."""
        return generate_latest(self._registry) + generate_latest(_ModelAgeCollector(model, modified_time))


class _ModelAgeCollector(Collector):
    def __init__(self, model: Model, modified_time: float) -> None:
        self._model = model
        self._modified_time = modified_time

    def collect(self) -> Iterator[Metric]:
        now = time.time()
        yield GaugeMetricFamily(
            "palate_model_age_seconds", "The time since the model was saved.", now - self._modified_time
        )
        if newest_event := self._model.details["newest_event"]:
            yield GaugeMetricFamily(
                "palate_newest_event_age_seconds",
                "The time since the model's newest rating or event.",
                now - datetime.fromisoformat(newest_event).timestamp(),
            )


class MetricsMiddleware:
    """Records each response. A path that is not one of `routes` gets the label `other`."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics, routes: Collection[str]) -> None:
        self.app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time = time.perf_counter()
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = path if path in self._routes else _OTHER_LABEL
        method = scope["method"] if scope["method"] in ("GET", "POST") else _OTHER_LABEL

        async def record_and_send(message: Message) -> None:
            # Recorded before the client has the response, so that its next scrape includes this request.
            if message["type"] == "http.response.start":
                seconds = time.perf_counter() - start_time
                self._metrics.record_request(method, route, message["status"], seconds)
            await send(message)

        await self.app(scope, receive, record_and_send)
