"""Rollouts and their attempts in the database. Every change of state is checked against `STATE_TRANSITIONS`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypedDict

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, insert, select, update

from evomesh.contracts.rollouts import (
    LIVE,
    STATE_TRANSITIONS,
    WAITING,
    AttemptRef,
    AttemptState,
    FailureKind,
    FinishAttempt,
    RolloutState,
    SpanCounts,
)
from evomesh.contracts.workers import EnqueueRollouts
from evomesh.core.clock import now
from evomesh.core.completions import HORIZON, LIMITS, ChatError
from evomesh.core.errors import Conflict, NotFound
from evomesh.core.hashing import digest
from evomesh.core.text import shorten, storable
from rl_coordinator.rollouts import spans
from rl_coordinator.tables import JsonObject, resources, rollouts, runs
from rl_coordinator.tables import rollout_attempts as attempts

AttemptKey = tuple[str, int]  # a rollout's id, and an attempt's number

_FIRST_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 60
_MAX_HANDOVERS = 20  # or runners that keep leaving would pass a rollout on for ever

WITH_NEWEST_ATTEMPT = rollouts.outerjoin(
    attempts, (attempts.c.rollout == rollouts.c.number) & (attempts.c.number == rollouts.c.attempt)
)
# These statements are built once, since they run thousands of times a second.
_SELECT = select(  # in the order of the fields of `Rollout`
    *rollouts.c["number", "id", "status", "attempt", "retry_count", "not_before", "terms", "resources", "address"],
    *attempts.c["status", "key", "delivered", "spans", "refusal"],
).select_from(WITH_NEWEST_ATTEMPT)
_SELECT_BY_ID = _SELECT.where(rollouts.c.id == bindparam("id"))
_UPDATE_ROLLOUT = update(rollouts).where(rollouts.c.number == bindparam("rollout_number"))
_UPDATE_ATTEMPT = update(attempts).where(
    attempts.c.rollout == bindparam("rollout_number"), attempts.c.number == bindparam("attempt_number")
)
_INSERT_ATTEMPT = insert(attempts)


class Limits(TypedDict):
    """The part of `RolloutSettings` that is stored with each rollout."""

    attempts: int
    retry_on: list[FailureKind]
    timeout: float


@dataclass
class Rollout:
    """A rollout, with its newest attempt."""

    number: int
    id: str
    status: RolloutState
    attempt: int
    retry_count: int
    not_before: datetime
    limits: Limits
    resources: str
    worker_address: str
    # Of the attempt. Before the first attempt, these are all None.
    attempt_status: AttemptState | None
    key_digest: str
    delivered: list[int]
    span_count: int
    refusal: JsonObject | None

    @property
    def attempt_key(self) -> AttemptKey:
        return self.id, self.attempt

    @property
    def refusal_code(self) -> str | None:
        return self.refusal.get("code") if self.refusal else None


# Reading.


def get(sql: Connection, rollout_id: str) -> Rollout:
    row = sql.execute(_SELECT_BY_ID, {"id": rollout_id}).first()
    if row is None:
        raise NotFound(f"There is no rollout {shorten(rollout_id, 60)!r}.")
    return _as_rollout(row)


def get_live(sql: Connection, ref: AttemptRef) -> Rollout:
    """Fencing: an attempt that has ended, for whatever reason, can change nothing."""
    rollout = get(sql, ref.rollout)
    if rollout.attempt != ref.attempt or rollout.status not in LIVE:
        raise Conflict(f"Attempt {ref.attempt} of rollout {ref.rollout} is over.")
    return rollout


def all_live(sql: Connection, *conditions: ColumnElement[bool]) -> list[Rollout]:
    return _select(sql, rollouts.c.status.in_(LIVE), *conditions)


def count_waiting(sql: Connection) -> int:
    return sql.execute(select(func.count()).where(rollouts.c.status.in_(WAITING))).scalar_one()


def key_digest_of(sql: Connection, ref: AttemptRef) -> str | None:
    """Also of an attempt that has ended."""
    query = select(attempts.c.key).join(rollouts).where(rollouts.c.id == ref.rollout, attempts.c.number == ref.attempt)
    key_digest: str | None = sql.scalar(query)
    return key_digest


def get_resources(sql: Connection, version: str) -> JsonObject:
    content: JsonObject | None = sql.scalar(select(resources.c.content).filter_by(version=version))
    if content is None:
        raise NotFound(f"No resources have the version {shorten(version, 60)!r}.")
    return content


def _select(sql: Connection, *conditions: ColumnElement[bool]) -> list[Rollout]:
    return [_as_rollout(row) for row in sql.execute(_SELECT.where(*conditions))]


def _as_rollout(row: Iterable[Any]) -> Rollout:
    return Rollout(*row)


# The life of a rollout, in order.


def enqueue(sql: Connection, request: EnqueueRollouts) -> None:
    """Idempotent, since the worker chooses the ids."""
    settings = request.settings
    version = digest(settings.resources)
    if sql.scalar(select(resources.c.version).filter_by(version=version)) is None:
        sql.execute(insert(resources), {"version": version, "content": settings.resources})

    created_at = now()
    shared_columns = {
        "run_id": request.run_id,
        "run_attempt": request.attempt,
        "address": request.address,
        "agent": settings.agent,
        "resources": version,
        "status": "queuing",
        "terms": settings.model_dump(exclude={"agent", "resources"}),
        "attempt": 0,
        "retry_count": 0,
        "not_before": created_at,
        "created_at": created_at,
        "offered": False,
        "uncollected": False,
    }
    ids = [task.id for task in request.tasks]
    known_ids = set(sql.scalars(select(rollouts.c.id).where(rollouts.c.id.in_(ids))))
    rows = [shared_columns | task.model_dump() for task in request.tasks if task.id not in known_ids]
    if rows:
        sql.execute(insert(rollouts), rows)


def claim(sql: Connection, rollout_id: str, runner: str, key_digest: str) -> int | None:
    """Start an attempt, and return its number. Returns None if the queue's message was stale."""
    try:
        rollout = get(sql, rollout_id)
    except NotFound:
        return None
    if rollout.status in LIVE and rollout.key_digest == key_digest:
        return rollout.attempt
    started_at = now()
    if rollout.status not in WAITING or rollout.not_before > started_at:
        return None

    number = rollout.attempt + 1
    _update_rollout(sql, rollout, "preparing", attempt=number)
    attempt = {
        "rollout": rollout.number,
        "number": number,
        "status": "preparing",
        "runner": runner,
        "key": key_digest,
        "resources": rollout.resources,
        "delivered": [],
        "spans": 0,
        "started_at": started_at,
    }
    sql.execute(_INSERT_ATTEMPT, attempt)
    return number


def note_heartbeat(sql: Connection, held: set[AttemptKey]) -> set[AttemptKey]:
    """Returns those of a runner's attempts that are still live."""
    ids = [rollout_id for rollout_id, _ in held]
    live = [rollout for rollout in all_live(sql, rollouts.c.id.in_(ids)) if rollout.attempt_key in held]
    for rollout in live:
        _mark_running(sql, rollout)
    return {rollout.attempt_key for rollout in live}


def note_call(sql: Connection, ref: AttemptRef, turns: Sequence[int], refusal: ChatError | None) -> None:
    """Record what the agent is about to get. A completion clears an earlier refusal, unless that was the horizon."""
    rollout = get_live(sql, ref)
    last_refusal = None
    if refusal:
        last_refusal = refusal.model_dump()
    elif rollout.refusal_code == HORIZON:
        last_refusal = rollout.refusal
    delivered = list(dict.fromkeys([*rollout.delivered, *turns]))
    _mark_running(sql, rollout, delivered=delivered, refusal=last_refusal)


def add_spans(sql: Connection, ref: AttemptRef, encoded_spans: Sequence[spans.EncodedSpan]) -> SpanCounts:
    rollout = get_live(sql, ref)
    counts = spans.add(sql, rollout.number, rollout.attempt, rollout.span_count, encoded_spans)
    _mark_running(sql, rollout, spans=rollout.span_count + counts.inserted)
    return counts


def finish(
    sql: Connection, report: FinishAttempt, encoded_spans: Sequence[spans.EncodedSpan]
) -> tuple[Rollout, SpanCounts]:
    rollout = get_live(sql, report)
    counts = spans.add(sql, rollout.number, rollout.attempt, rollout.span_count, encoded_spans)
    error = storable(report.error, nul=False)
    result = report.result.model_dump(exclude_defaults=True)
    end_attempt(sql, rollout, report.status, error, result=result, spans=rollout.span_count + counts.inserted)
    return rollout, counts


def end_attempt(sql: Connection, rollout: Rollout, status: AttemptState, error: str | None, **columns: object) -> None:
    """Then retry the rollout, or end it. `cancelled` is a runner that leaves, which uses up no retry."""
    _update_attempt(sql, rollout, status, error=error, ended_at=now(), **columns)
    retry_count = rollout.retry_count
    backoff_seconds = 0.0
    if status != "cancelled":
        backoff_seconds = min(_FIRST_BACKOFF_SECONDS * 2**retry_count, _MAX_BACKOFF_SECONDS)
        retry_count += 1

    if _should_retry(rollout, status, retry_count):
        not_before = now() + timedelta(seconds=backoff_seconds)
        _update_rollout(sql, rollout, "requeuing", retry_count=retry_count, not_before=not_before, offered=False)
    else:
        final_status: RolloutState = "succeeded" if status == "succeeded" else "failed"
        _update_rollout(sql, rollout, final_status, ended_at=now(), uncollected=True)


def _should_retry(rollout: Rollout, status: AttemptState, retry_count: int) -> bool:
    failure = "unresponsive" if status == "cancelled" else status
    if failure not in rollout.limits["retry_on"]:
        return False
    if failure != "unresponsive" and rollout.refusal_code in LIMITS:
        return False  # the agent ran out of turns or context, and another attempt would too
    max_attempts = rollout.limits["attempts"]
    return retry_count < max_attempts and rollout.attempt < max_attempts + _MAX_HANDOVERS


def cancel(sql: Connection, rollout: Rollout, reason: str, *, worker_waits: bool) -> None:
    if rollout.status in LIVE:
        _update_attempt(sql, rollout, "cancelled", error=reason, ended_at=now())
    if rollout.status != "cancelled":
        _update_rollout(sql, rollout, "cancelled", ended_at=now(), uncollected=worker_waits)


def cancel_orphans(sql: Connection) -> None:
    """Cancel the rollouts whose worker no longer holds the lease of their run."""
    has_worker = exists().where(
        runs.c.run_id == rollouts.c.run_id, runs.c.attempt == rollouts.c.run_attempt, runs.c.worker.is_not(None)
    )
    for rollout in _select(sql, rollouts.c.status.in_((*WAITING, *LIVE)), ~has_worker):
        cancel(sql, rollout, "Its run has ended, or lost its worker.", worker_waits=False)


# Changes of state.


def _mark_running(sql: Connection, rollout: Rollout, **attempt_columns: object) -> None:
    if rollout.status == "preparing":
        _update_attempt(sql, rollout, "running", **attempt_columns)
        _update_rollout(sql, rollout, "running")
    elif attempt_columns:
        _update_attempt(sql, rollout, None, **attempt_columns)


def _update_rollout(sql: Connection, rollout: Rollout, status: RolloutState, **columns: object) -> None:
    if status not in STATE_TRANSITIONS.get(("rollout", rollout.status), ()):
        raise Conflict(f"Rollout {rollout.id} is {rollout.status}, and can't become {status}.")
    sql.execute(_UPDATE_ROLLOUT, {"rollout_number": rollout.number, "status": status} | columns)
    rollout.status = status


def _update_attempt(sql: Connection, rollout: Rollout, status: AttemptState | None, **columns: object) -> None:
    """With no `status`, the state stays."""
    if status:
        before = rollout.attempt_status
        if status not in STATE_TRANSITIONS.get(("attempt", before or ""), ()):
            raise Conflict(f"Attempt {rollout.attempt} of rollout {rollout.id} is {before}, and can't become {status}.")
        rollout.attempt_status = status
        columns["status"] = status
    sql.execute(_UPDATE_ATTEMPT, {"rollout_number": rollout.number, "attempt_number": rollout.attempt} | columns)
