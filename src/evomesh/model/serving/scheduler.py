"""Continuous batching: a turn joins its model's batch between two passes, and leaves as soon as it is finished.

A pass holds the turns of one model. Several models take turns, in time slices.
"""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from random import Random

from evomesh.model.sampling import SamplingParams, Turn
from evomesh.model.serving.models import LoadedModel

_MAX_BATCH = 64
_PREFILL_TOKENS = 256  # of one long prompt in a pass, so that the other replies go on meanwhile
_SLICE_SECONDS = 0.1
_SLICE_SECONDS_WITHOUT_CACHE = 2  # for an engine that reads all contexts again after an interruption
_MAX_IDLE_CACHES = 2  # the prefixes of the other idle models are dropped


class _Reschedule(Exception):
    """Interrupts the engine, between two passes."""


@dataclass(eq=False)
class _Job:
    model: LoadedModel
    turn: Turn
    outcome: Future[None] = field(default_factory=Future)


@dataclass
class _Slice:
    """A stretch of time in which one batch is sampled."""

    model: LoadedModel
    jobs: list[_Job]
    turns: list[Turn]  # a job's own, or one that only reads a piece of its prompt
    sampling: SamplingParams
    started_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    tokens_seen: int = 0

    @property
    def tokens(self) -> int:
        return sum(len(turn.sampled) for turn in self.turns)

    @property
    def is_prefilling(self) -> bool:
        return any(turn is not job.turn for job, turn in zip(self.jobs, self.turns, strict=True))


class Scheduler:
    """It samples on a thread of its own, until `close`."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []  # in the order of arrival
        self._recent: list[LoadedModel] = []  # those with a cache, the last served last
        self._changed = threading.Condition()
        self._has_changed = False
        self._is_closed = False
        threading.Thread(target=self._run, name="sampling", daemon=True).start()

    def submit(self, model: LoadedModel, turn: Turn) -> Future[None]:
        """The future is done once the turn is sampled. Cancelling it stops that."""
        job = _Job(model, turn)
        with self._changed:
            self._jobs.append(job)
            self._note_change()
        job.outcome.add_done_callback(lambda _: self._remove(job))
        return job.outcome

    def forget(self, model: LoadedModel) -> None:
        """For a model that is unloaded."""
        with self._changed:
            self._recent = [other for other in self._recent if other is not model]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            jobs = list(self._jobs)
            self._note_change()
        for job in jobs:
            job.outcome.cancel()

    def _remove(self, job: _Job) -> None:
        with self._changed:
            self._jobs.remove(job)
            self._note_change()

    def _note_change(self) -> None:
        self._has_changed = True
        self._changed.notify()

    def _run(self) -> None:
        while self._sample_a_slice():
            pass

    def _sample_a_slice(self) -> bool:
        """Returns False once the scheduler is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            if self._is_closed:
                return False
            self._has_changed = False
            model = self._next_model()
            jobs = [job for job in self._jobs if job.model is model][:_MAX_BATCH]
        try:
            jobs = jobs[: model.engine.batch_size([job.turn for job in jobs])]
            longest = max(job.turn.max_new_tokens or 1 for job in jobs)
            current = _Slice(model, jobs, [_turn_for_now(job) for job in jobs], model.sampling(longest))
            current.tokens_seen = current.tokens
            model.activate()
            model.engine.sample(current.turns, current.sampling, partial(self._between_passes, current))
            _deliver_finished(current)
        except _Reschedule:
            pass
        except Exception as error:  # noqa: BLE001 (each caller gets it)
            model.engine.clear_caches()
            for job in jobs:
                if _claim(job):
                    job.outcome.set_exception(error)
        return True

    def _next_model(self) -> LoadedModel:
        """The waiting one that was served longest ago."""
        waiting = {job.model: None for job in self._jobs}
        places = {model: place for place, model in enumerate(self._recent)}
        model = min(waiting, key=lambda model: places.get(model, -1))
        idle = [other for other in self._recent if other not in waiting]
        dropped = idle[:-_MAX_IDLE_CACHES]
        for other in dropped:
            other.engine.clear_caches()
        self._recent = [other for other in self._recent if other is not model and other not in dropped] + [model]
        return model

    def _between_passes(self, current: _Slice) -> None:
        if all(job.outcome.cancelled() for job in current.jobs):
            raise _Reschedule
        tokens = current.tokens
        if tokens == current.tokens_seen:  # the engine is reading prompts, and would lose its cache
            return
        current.tokens_seen = tokens
        _deliver_finished(current)
        if self._should_reschedule(current):
            raise _Reschedule

    def _should_reschedule(self, current: _Slice) -> bool:
        now = time.monotonic()
        current.first_token_at = current.first_token_at or now
        elapsed = now - current.first_token_at
        reading = current.first_token_at - current.started_at  # which an engine without a cache would have to repeat
        if not current.model.engine.resumes_from_cache and elapsed < max(_SLICE_SECONDS_WITHOUT_CACHE, reading):
            return False
        if current.is_prefilling or any(job.outcome.cancelled() for job in current.jobs):
            return True
        with self._changed:
            others = [job for job in self._jobs if job not in current.jobs]
            if self._has_changed and any(job.model is current.model for job in others):
                return True
        return elapsed >= _SLICE_SECONDS and any(job.model is not current.model for job in others)


def _turn_for_now(job: _Job) -> Turn:
    turn = job.turn
    later = 0 if turn.sampled else job.model.engine.uncached(turn.context) - _PREFILL_TOKENS
    return Turn(turn.context[:-later], Random(0), max_new_tokens=1) if later > 0 else turn


def _deliver_finished(current: _Slice) -> None:
    for job in current.jobs:
        if current.sampling.finished(job.turn) and _claim(job):
            job.outcome.set_result(None)


def _claim(job: _Job) -> bool:
    """Whether the job still waits for its outcome. After this it can't be cancelled."""
    return not job.outcome.done() and job.outcome.set_running_or_notify_cancel()
