"""The life of rollouts and attempts. Every change of state passes through `_change`, and a final state is final."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection, bindparam, insert, select, update

from evomesh.contracts.rollouts import (
    LIVE,
    STATE_TRANSITIONS,
    WAITING,
    AttemptRef,
    AttemptState,
    FinishAttempt,
    RolloutState,
    SpanCounts,
)
from evomesh.contracts.workers import Enqueue
from evomesh.core.clock import now
from evomesh.core.completions import HORIZON, LIMITS, ChatError
from evomesh.core.errors import Conflict, NotFound
from evomesh.core.hashing import digest
from evomesh.core.text import shorten, storable
from rl_coordinator.rollouts import spans
from rl_coordinator.tables import resources, rollout_attempts, rollouts

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60
_MOST_HANDOVERS = 20  # or runners that keep leaving would pass a rollout on for ever

_r, _a = rollouts.c, rollout_attempts.c
# Built once: these run thousands of times a second.
_STANDING = select(
    *(_r.number, _r.id, _r.status, _r.attempt, _r.setbacks, _r.not_before, _r.terms, _r.resources, _r.address),
    *(_a.status.label("attempt_status"), _a.key, _a.delivered, _a.spans, _a.refusal),
).outerjoin_from(rollouts, rollout_attempts, (_a.rollout == _r.number) & (_a.number == _r.attempt))
_BY_ID = _STANDING.where(_r.id == bindparam("id"))
_SET_ROLLOUT = update(rollouts).where(_r.number == bindparam("of"))
_SET_ATTEMPT = update(rollout_attempts).where(_a.rollout == bindparam("of"), _a.number == bindparam("nth"))
_NEW_ATTEMPT = insert(rollout_attempts)


@dataclass
class Standing:
    """A rollout, with its newest attempt."""

    number: int
    id: str
    status: RolloutState
    attempt: int
    setbacks: int
    not_before: datetime
    terms: dict[str, Any]
    resources: str
    address: str
    attempt_status: AttemptState | None
    key: str
    delivered: list[int]
    spans: int
    refusal: dict[str, Any] | None

    @property
    def limit(self) -> str | None:
        """Whether its last call was refused for lack of turns or context, which another attempt would meet too."""
        return code if (code := (self.refusal or {}).get("code")) in LIMITS else None


def find(sql: Connection, rollout: str) -> Standing:
    if (row := sql.execute(_BY_ID, {"id": rollout}).first()) is None:
        raise NotFound(f"There is no rollout {shorten(rollout, 60)!r}.")
    return _standing(row)


def where(sql: Connection, *conditions: Any) -> list[Standing]:
    return [_standing(row) for row in sql.execute(_STANDING.where(*conditions))]


def _standing(row: Iterable[Any]) -> Standing:
    return Standing(*row)


def live(sql: Connection, ref: AttemptRef) -> Standing:
    """The fence: an attempt that has ended, for whatever reason, gets no further."""
    rollout = find(sql, ref.rollout)
    if rollout.attempt != ref.attempt or rollout.status not in LIVE:
        raise Conflict(f"Attempt {ref.attempt} of rollout {ref.rollout} is over.")
    return rollout


def enqueue(sql: Connection, request: Enqueue) -> None:
    """The caller chooses the ids, so asking twice is harmless."""
    terms, moment = request.terms, now()
    version = digest(terms.resources)
    if sql.scalar(select(resources.c.version).filter_by(version=version)) is None:
        sql.execute(insert(resources), {"version": version, "content": terms.resources})
    known = set(sql.scalars(select(_r.id).where(_r.id.in_([order.id for order in request.orders]))))
    shared = {
        **request.model_dump(include={"run_id", "address"}),
        "run_attempt": request.attempt,
        "agent": terms.agent,
        "resources": version,
        "status": "queuing",
        "terms": terms.model_dump(exclude={"agent", "resources"}),
        "attempt": 0,
        "setbacks": 0,
        "not_before": moment,
        "created_at": moment,
        "offered": False,
        "uncollected": False,
    }
    if rows := [shared | order.model_dump() for order in request.orders if order.id not in known]:
        sql.execute(insert(rollouts), rows)


def claim(sql: Connection, rollout_id: str, runner: str, key: str) -> int | None:
    """The number of the attempt that this makes, unless the offer was stale."""
    try:
        rollout, moment = find(sql, rollout_id), now()
    except NotFound:
        return None
    if rollout.status in LIVE and rollout.key == key:
        return rollout.attempt
    if rollout.status not in WAITING or rollout.not_before > moment:
        return None
    number = rollout.attempt + 1
    _change(sql, rollout, "preparing", attempt=number)
    sql.execute(
        _NEW_ATTEMPT,
        {"rollout": rollout.number, "number": number, "status": "preparing", "runner": runner, "key": key}
        | {"resources": rollout.resources, "delivered": [], "spans": 0, "started_at": moment},
    )
    return number


def stir(sql: Connection, rollout: Standing, **values: Any) -> None:
    """Its attempt has shown a sign of life."""
    if rollout.status == "preparing":
        _change_attempt(sql, rollout, "running", **values)
        _change(sql, rollout, "running")
    elif values:
        _change_attempt(sql, rollout, None, **values)


def note_call(sql: Connection, ref: AttemptRef, turns: Sequence[int], refusal: ChatError | None) -> None:
    """What the agent is about to get. An answer puts an earlier refusal behind it, unless that was the horizon."""
    rollout = live(sql, ref)
    last = refusal.model_dump() if refusal else rollout.refusal if rollout.limit == HORIZON else None
    stir(sql, rollout, delivered=list(dict.fromkeys([*rollout.delivered, *turns])), refusal=last)


def add_spans(sql: Connection, ref: AttemptRef, batch: Sequence[spans.Packed]) -> SpanCounts:
    rollout = live(sql, ref)
    tally = spans.add(sql, rollout.number, rollout.attempt, rollout.spans, batch)
    stir(sql, rollout, spans=rollout.spans + tally.inserted)
    return tally


def finish(sql: Connection, report: FinishAttempt, batch: Sequence[spans.Packed]) -> tuple[Standing, SpanCounts]:
    rollout = live(sql, report)
    tally = spans.add(sql, rollout.number, rollout.attempt, rollout.spans, batch)
    result = report.result.model_dump(exclude_defaults=True)
    end(
        sql,
        rollout,
        report.status,
        storable(report.error, nul=False),
        result=result,
        spans=rollout.spans + tally.inserted,
    )
    return rollout, tally


def end(sql: Connection, rollout: Standing, status: AttemptState, error: str | None, **values: Any) -> None:
    """End its attempt, and derive what becomes of it. `cancelled` is a runner that leaves, which costs no try."""
    _change_attempt(sql, rollout, status, error=error, ended_at=now(), **values)
    setbacks, terms = rollout.setbacks + (status != "cancelled"), rollout.terms
    again = (
        ("unresponsive" if status == "cancelled" else status) in terms["retry_on"]
        and not (rollout.limit and status in ("failed", "timeout"))
        and setbacks < terms["attempts"]
        and rollout.attempt < terms["attempts"] + _MOST_HANDOVERS
    )
    if again:
        pause = timedelta(seconds=min(_FIRST_PAUSE * 2**rollout.setbacks, _LONGEST_PAUSE) * (status != "cancelled"))
        _change(sql, rollout, "requeuing", setbacks=setbacks, not_before=now() + pause, offered=False)
    else:
        _change(sql, rollout, "succeeded" if status == "succeeded" else "failed", ended_at=now(), uncollected=True)


def cancel(sql: Connection, rollout: Standing, reason: str, *, awaited: bool) -> None:
    if rollout.status in LIVE:
        _change_attempt(sql, rollout, "cancelled", error=reason, ended_at=now())
    if rollout.status != "cancelled":
        _change(sql, rollout, "cancelled", ended_at=now(), uncollected=awaited)


def _change(sql: Connection, rollout: Standing, status: RolloutState, **values: Any) -> None:
    _check("rollout", rollout, rollout.status, status)
    sql.execute(_SET_ROLLOUT, {"of": rollout.number, "status": status} | values)
    rollout.status = status


def _change_attempt(sql: Connection, rollout: Standing, status: AttemptState | None, **values: Any) -> None:
    if status:
        _check("attempt", rollout, rollout.attempt_status, status)
        rollout.attempt_status = values["status"] = status
    sql.execute(_SET_ATTEMPT, {"of": rollout.number, "nth": rollout.attempt} | values)


def _check(kind: str, rollout: Standing, before: str | None, after: str) -> None:
    if after not in STATE_TRANSITIONS.get((kind, before or ""), ()):
        which = "Rollout" if kind == "rollout" else f"Attempt {rollout.attempt} of rollout"
        raise Conflict(f"{which} {rollout.id} is {before}, and can't become {after}.")
