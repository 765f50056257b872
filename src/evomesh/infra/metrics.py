"""A process's Prometheus metrics. Each name gets the prefix `evomesh_`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import product
from typing import Any, TypeVar

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from evomesh.core.clock import now
from evomesh.core.errors import Unavailable

M = TypeVar("M", Counter, Gauge, Histogram)

_REFRESH_TIMEOUT_SECONDS = 2


class Metrics:
    """Labels are given with the values that are known. Those start at 0, or `increase()` would miss the first count."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.before_scrape: list[Callable[[], Awaitable[None]]] = []
        ProcessCollector(registry=self.registry)

    def counter(self, name: str, description: str, **labels: Iterable[str]) -> Counter:
        return self._create(Counter, name, description, labels)

    def gauge(self, name: str, description: str, **labels: Iterable[str]) -> Gauge:
        return self._create(Gauge, name, description, labels)

    def histogram(self, name: str, description: str, buckets: Sequence[float], **labels: Iterable[str]) -> Histogram:
        return self._create(Histogram, name, description, labels, buckets=buckets)

    def callback_gauge(self, name: str, description: str, read: Callable[[], float], prefix: str = "evomesh") -> None:
        Gauge(name, description, namespace=prefix, registry=self.registry).set_function(read)

    async def scrape(self) -> bytes:
        async def try_to_refresh(refresh: Callable[[], Awaitable[None]]) -> None:
            with suppress(Unavailable, TimeoutError):  # during an outage the other metrics matter most
                async with asyncio.timeout(_REFRESH_TIMEOUT_SECONDS):
                    await refresh()

        await asyncio.gather(*map(try_to_refresh, self.before_scrape))
        return generate_latest(self.registry)

    def _create(self, kind: type[M], name: str, description: str, labels: dict[str, Iterable[str]], **more: Any) -> M:
        metric = kind(name, description, list(labels), namespace="evomesh", registry=self.registry, **more)
        if labels:
            for values in product(*labels.values()):
                metric.labels(*values)
        return metric


def age(moment: datetime | None) -> float:
    """In seconds. Without a time it is 0."""
    return max((now() - moment).total_seconds(), 0) if moment else 0
