"""A worker's metrics. None has a run's id as a label, which would make new series for ever."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from evomesh.contracts.runs import Batch
from evomesh.core.tasks import Split
from evomesh.infra.metrics import Metrics

_TOKEN_KINDS = ("sampled", "trained", "judge")
_STEP_SECONDS = (1, 2.5, 5, 10, 30, 60, 180, 600, 1800)


class WorkerMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self._progressed_at: float | None = None
        metrics.callback_gauge(
            "worker_busy", "1 while the worker holds a run.", lambda: self._progressed_at is not None
        )
        metrics.callback_gauge(
            "worker_progress_age_seconds", "Since it took its run, or recorded a step.", self._seconds_since_progress
        )
        self._steps = metrics.histogram("step_duration_seconds", "Training steps recorded.", _STEP_SECONDS)
        self._episodes = metrics.counter("episodes", "Episodes recorded.", split=get_args(Split))
        self._errors = metrics.counter("episode_errors", "Those of them that ended in an error.")
        self._tokens = metrics.counter("tokens", "The model's tokens in them, and the judge's.", kind=_TOKEN_KINDS)
        self._latest = {
            "mean_reward": metrics.gauge("step_reward", "The mean reward in the latest step of its run."),
            "success_rate": metrics.gauge("step_success_ratio", "The share of that step's episodes that succeeded."),
        }
        self._set_idle()

    @contextmanager
    def holding_run(self) -> Iterator[None]:
        self._progressed_at = time.monotonic()
        try:
            yield
        finally:
            self._set_idle()

    def count(self, batch: Batch, split: Split) -> None:
        self._progressed_at = time.monotonic()
        self._episodes.labels(split).inc(batch.episodes)
        self._errors.inc(batch.metrics.get("episode_errors", 0) + batch.metrics.get("reply_errors", 0))
        for kind in _TOKEN_KINDS:
            self._tokens.labels(kind).inc(batch.metrics.get(f"{kind}_tokens", 0))
        if batch.kind == "step":
            self._steps.observe(batch.metrics["seconds"])
            for name, gauge in self._latest.items():
                gauge.set(batch.metrics.get(name, math.nan))

    def _seconds_since_progress(self) -> float:
        return 0 if self._progressed_at is None else time.monotonic() - self._progressed_at

    def _set_idle(self) -> None:
        self._progressed_at = None
        for gauge in self._latest.values():
            gauge.set(math.nan)  # a gap in a graph, where 0 would be a reward
