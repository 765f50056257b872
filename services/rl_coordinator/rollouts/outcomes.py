"""Reading the record of rollouts: for the worker that waits for them, and for people."""

from datetime import datetime, timedelta
from typing import Any

from pydantic import Field
from pydantic_core import to_json
from sqlalchemy import Connection, Row, delete, select, update

from evomesh.errors import NotFound
from evomesh.rollouts import ROOM, Outcome, RolloutState
from evomesh.validation import Strict, shorten
from rl_coordinator.protocol import Collect
from rl_coordinator.rollouts import ledger, spans
from rl_coordinator.tables import resources, rollout_attempts, rollouts
from rl_coordinator.tables import spans as span_table

_RETENTION = timedelta(days=7)  # a run's trajectories keep what counted
_r, _a = rollouts.c, rollout_attempts.c
_NEWEST = rollouts.outerjoin(rollout_attempts, (_a.rollout == _r.number) & (_a.number == _r.attempt))
_SHOWN = [
    _r[name] for name in ("number", "id", "run_id", "agent", "task_id", "status", "attempt", "created_at", "ended_at")
]


class RolloutsQuery(Strict):
    run_id: str | None = None
    status: RolloutState | None = None
    limit: int = Field(default=50, ge=1, le=1000)
    before: int | None = Field(default=None, ge=0, lt=2**63)


def collect(sql: Connection, request: Collect) -> list[Outcome]:
    """Each is given again until the worker says that it has taken it."""
    if request.taken:
        sql.execute(update(rollouts).where(_r.id.in_(request.taken)).values(uncollected=False))
    columns: tuple[Any, ...] = _r.number, _r.id, _r.attempt, _r.resources, _r.status, _a.status.label("how")
    columns += tuple(_a[name] for name in ("result", "error", "spans", "delivered", "refusal"))
    mine = _r.uncollected, _r.run_id == request.run_id, _r.run_attempt == request.attempt
    outcomes, room = list[Outcome](), ROOM
    for row in sql.execute(select(*columns).select_from(_NEWEST).where(*mine).limit(200)).all():
        cancelled = row.status == "cancelled"
        outcome = Outcome(
            id=row.id,
            attempt=row.attempt,
            status="cancelled" if cancelled else row.how,
            result=row.result or {},
            error="the rollout was cancelled" if cancelled else row.error,
            delivered=row.delivered or [],
            refusal=row.refusal,
            resources=row.resources,
            span_count=row.spans or 0,
            spans=spans.of(sql, row.number, row.attempt, room=ROOM // 8) if row.spans else [],
        )
        if (room := room - len(to_json(outcome))) < 0 and outcomes:
            break
        outcomes.append(outcome)
    return outcomes


def listing(sql: Connection, query: RolloutsQuery) -> dict[str, Any]:
    wanted = [_r[name] == value for name in ("run_id", "status") if (value := getattr(query, name))]
    wanted += [] if query.before is None else [_r.number < query.before]
    columns = select(*_SHOWN, _a.runner, _a.delivered, _a.result, _a.error).select_from(_NEWEST)
    rows = sql.execute(columns.where(*wanted).order_by(_r.number.desc()).limit(query.limit)).all()
    return {
        "rollouts": [_shown(row, "result") | {"reward": (row.result or {}).get("reward")} for row in rows],
        "count": len(rows),
    }


def detail(sql: Connection, rollout_id: str) -> dict[str, Any]:
    def attempt(row: Row[Any]) -> dict[str, Any]:
        return _shown(row, "rollout", "key") | {"spans": spans.of(sql, number, row.number)}

    number = ledger.find(sql, rollout_id).number
    attempts = sql.execute(select(rollout_attempts).filter_by(rollout=number).order_by(_a.number)).all()
    rollout = sql.execute(select(*_SHOWN, _r.task).where(_r.number == number)).one()
    return rollout._asdict() | {"attempts": list(map(attempt, attempts))}


def _shown(row: Row[*tuple[Any, ...]], *hidden: str) -> dict[str, Any]:
    kept = {name: value for name, value in row._asdict().items() if name not in ("delivered", *hidden)}
    return kept | {"turns": len(row.delivered or ())}


def resources_of(sql: Connection, version: str) -> dict[str, Any]:
    content: dict[str, Any] | None = sql.scalar(select(resources.c.content).filter_by(version=version))
    if content is None:
        raise NotFound(f"No resources have the version {shorten(version, 60)!r}.")
    return content


def prune(moment: datetime, sql: Connection) -> int:
    """Deletes some of the old ones, and counts them."""
    oldest = sql.execute(select(_r.number, _r.ended_at).order_by(_r.number).limit(1000)).all()
    old = [row.number for row in oldest if row.ended_at and row.ended_at < moment - _RETENTION]
    for column in (span_table.c.rollout, _a.rollout, _r.number) if old else ():
        sql.execute(delete(column.table).where(column.in_(old)))
    return len(old)
