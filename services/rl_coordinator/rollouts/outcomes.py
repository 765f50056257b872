"""What became of rollouts: handing that to the worker that waits for it, and forgetting it at last."""

from datetime import datetime, timedelta
from typing import Any

from pydantic_core import to_json
from sqlalchemy import Connection, delete, select, update

from evomesh.contracts.rollouts import MAX_PAYLOAD_BYTES, RolloutOutcome
from evomesh.contracts.workers import Collect
from evomesh.core.errors import NotFound
from evomesh.core.text import shorten
from rl_coordinator.rollouts import spans
from rl_coordinator.tables import resources, rollout_attempts, rollouts
from rl_coordinator.tables import spans as span_table

_RETENTION = timedelta(days=7)  # a run's trajectories keep what counted
_r, _a = rollouts.c, rollout_attempts.c
NEWEST = rollouts.outerjoin(rollout_attempts, (_a.rollout == _r.number) & (_a.number == _r.attempt))


def collect(sql: Connection, request: Collect) -> list[RolloutOutcome]:
    """Each is given again until the worker says that it has taken it."""
    if request.taken:
        sql.execute(update(rollouts).where(_r.id.in_(request.taken)).values(uncollected=False))
    columns: tuple[Any, ...] = _r.number, _r.id, _r.attempt, _r.resources, _r.status, _a.status.label("how")
    columns += tuple(_a[name] for name in ("result", "error", "spans", "delivered", "refusal"))
    mine = _r.uncollected, _r.run_id == request.run_id, _r.run_attempt == request.attempt
    outcomes, room = list[RolloutOutcome](), MAX_PAYLOAD_BYTES
    for row in sql.execute(select(*columns).select_from(NEWEST).where(*mine).limit(200)).all():
        cancelled = row.status == "cancelled"
        outcome = RolloutOutcome(
            id=row.id,
            attempt=row.attempt,
            status="cancelled" if cancelled else row.how,
            result=row.result or {},
            error="the rollout was cancelled" if cancelled else row.error,
            delivered=row.delivered or [],
            refusal=row.refusal,
            resources=row.resources,
            span_count=row.spans or 0,
            spans=spans.of(sql, row.number, row.attempt, room=MAX_PAYLOAD_BYTES // 8) if row.spans else [],
        )
        if (room := room - len(to_json(outcome))) < 0 and outcomes:
            break
        outcomes.append(outcome)
    return outcomes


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
    if not old:
        sql.execute(delete(resources).where(resources.c.version.not_in(select(_r.resources))))
    return len(old)
