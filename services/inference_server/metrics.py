"""The inference server's metrics. None has a model as a label, which would make new series for ever."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client import Counter, Histogram

from evomesh.infra.metrics import Metrics

_FIRST_TOKEN_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_TOKENS_PER_SECOND = (1, 2.5, 5, 10, 20, 40, 80, 160, 320)


@dataclass(eq=False)
class RequestTimer:
    _first_token: Histogram
    _sampled_tokens: Counter
    accepted_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    last_token_at: float = 0
    tokens: int = 0

    def note_token(self) -> None:
        """Called on the sampling thread."""
        self.last_token_at = time.monotonic()
        self.tokens += 1
        self._sampled_tokens.inc()
        if self.first_token_at is None:
            self.first_token_at = self.last_token_at
            self._first_token.observe(self.first_token_at - self.accepted_at)


class ServingMetrics:
    def __init__(self, metrics: Metrics, loaded_models: Callable[[], int], loaded_bases: Callable[[], int]) -> None:
        self._open: set[RequestTimer] = set()
        self.requests = metrics.counter(
            "serving_requests", "Requests that have ended.", outcome=("completed", "cancelled", "refused", "failed")
        )
        self.tokens = metrics.counter("serving_tokens", "Tokens of prompts and replies.", kind=("prompt", "sampled"))
        self._first_token = metrics.histogram(
            "serving_first_token_seconds", "From a request's arrival to its first token.", _FIRST_TOKEN_SECONDS
        )
        self._speed = metrics.histogram(
            "serving_tokens_per_second", "Of each reply, after its first token.", _TOKENS_PER_SECOND
        )
        metrics.callback_gauge("serving_queue_depth", "Requests that wait for their first token.", self._count_waiting)
        metrics.callback_gauge("serving_open_requests", "Requests that wait or are sampled.", lambda: len(self._open))
        metrics.callback_gauge("serving_models", "Runs whose models are loaded.", loaded_models)
        metrics.callback_gauge("serving_bases", "Base models in memory, which those share.", loaded_bases)

    @contextmanager
    def timing(self) -> Iterator[RequestTimer]:
        timer = RequestTimer(self._first_token, self.tokens.labels("sampled"))
        self._open.add(timer)
        try:
            yield timer
        finally:
            self._open.remove(timer)
        if timer.first_token_at is not None and timer.last_token_at > timer.first_token_at:
            self._speed.observe((timer.tokens - 1) / (timer.last_token_at - timer.first_token_at))

    def _count_waiting(self) -> int:
        return sum(timer.first_token_at is None for timer in self._open)
