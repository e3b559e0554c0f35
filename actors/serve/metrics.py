"""A server's Prometheus metrics. No label takes its value from a request, so none can multiply."""

import math
import time

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from actors.serve.intake import WorkQueue
from actors.serve.refusal import STATUSES, Reason
from actors.serve.updater import Updater

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LATENCY_BUCKETS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)


class ServerMetrics:
    """Counts requests as they end, and reads the state of the model when it is scraped."""

    def __init__(self, updater: Updater, queue: WorkQueue) -> None:
        self._updater = updater
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "shardline_requests", "Requests.", ["endpoint", "status"], registry=registry
        )
        self._refusals = Counter(
            "shardline_refusals", "Requests that were refused.", ["reason"], registry=registry
        )
        self._latency = Histogram(
            "shardline_request_seconds",
            "From a request's headers to its answer, if that has the status 200.",
            ["endpoint"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        for reason in STATUSES:
            self._refusals.labels(reason)  # so that a rate sees the first one
        gauges = {
            "queue_length": ("Requests that wait or are being scored.", lambda: queue.length),
            "model_version": ("The version being served, or 0 before the first.", self._version),
            "model_age_seconds": ("Since that version was published.", self._age),
            "model_versions_behind": (
                "The newest published version less the one being served.",
                lambda: updater.versions_behind,
            ),
            "model_update_failing": (
                "1 while a newer version cannot be loaded.",
                lambda: updater.problem is not None,
            ),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"shardline_{name}", meaning, registry=registry).set_function(read)

    def count_request(self, endpoint: str, status: int, seconds: float) -> None:
        self._requests.labels(endpoint, status).inc()
        if status == 200:
            self._latency.labels(endpoint).observe(seconds)

    def count_refusal(self, reason: Reason) -> None:
        self._refusals.labels(reason).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _version(self) -> float:
        current = self._updater.source.current
        return current.number if current else 0

    def _age(self) -> float:
        current = self._updater.source.current
        return time.time() - current.published_at if current else math.nan
