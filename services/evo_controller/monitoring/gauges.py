"""Live scores and canaries for Prometheus. A model is named by its role, since /metrics is public."""

from collections.abc import Collection
from contextlib import suppress

from prometheus_client import Gauge

from evo_controller.monitoring.triggers import has_fallen
from evomesh.contracts.traffic import CanaryInfo, LiveQuery, LiveState
from evomesh.infra.metrics import Metrics

_Series = tuple[Gauge, tuple[str, ...]]


class LiveGauges:
    def __init__(self, metrics: Metrics) -> None:
        self._calls = metrics.gauge("live_calls", "Calls that the model answered.", environment=(), model=())
        self._rated = metrics.gauge(
            "live_rated_episodes", "Its episodes whose ratings count.", environment=(), model=()
        )
        self._score = metrics.gauge("live_score", "Their mean rating.", environment=(), model=())
        self._recent = metrics.gauge("live_recent_score", "The champion's, on its latest episodes.", environment=())
        self._fallen = metrics.gauge("live_score_fallen", "1 if that is clearly below its earlier.", environment=())
        self._evidence = metrics.gauge("canary_evidence", "The test decides at 1.", environment=(), direction=())
        self._waiting = metrics.gauge("canary_awaits_approval", "1 while a promotion waits.", environment=())
        self._shown: dict[str, set[_Series]] = {}  # by environment

    def show(self, query: LiveQuery, live: LiveState, canary: CanaryInfo | None) -> None:
        name = query.environment
        values: dict[_Series, float | None] = {
            (self._recent, (name,)): live.recent.score,
            (self._fallen, (name,)): has_fallen(live),
            (self._waiting, (name,)): bool(canary and canary.awaits_approval),
        }
        roles = {query.champion: "champion"}
        if canary:
            roles[canary.run_id] = "challenger"
            values[self._evidence, (name, "better")] = canary.evidence_better
            values[self._evidence, (name, "worse")] = canary.evidence_worse
        for version in live.versions:
            if version.run_id in roles:
                labels = (name, roles[version.run_id])
                values[self._calls, labels] = version.calls
                values[self._rated, labels] = version.rating.episodes
                values[self._score, labels] = version.rating.score

        self._remove(name)
        for (gauge, labels_of_series), value in values.items():
            if value is not None:
                gauge.labels(*labels_of_series).set(value)
        self._shown[name] = set(values)

    def keep_only(self, environments: Collection[str]) -> None:
        for name in self._shown.keys() - environments:
            self._remove(name)

    def _remove(self, environment: str) -> None:
        for gauge, labels in self._shown.pop(environment, ()):
            with suppress(KeyError):
                gauge.remove(*labels)
