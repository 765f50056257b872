"""Rollouts that have ended: handing their outcomes to the worker, and deleting them after a week."""

from datetime import datetime, timedelta

from pydantic_core import to_json
from sqlalchemy import Connection, delete, select, update

from evomesh.contracts.rollouts import MAX_PAYLOAD_BYTES, RolloutOutcome
from evomesh.contracts.workers import CollectRollouts
from rl_coordinator.rollouts import spans
from rl_coordinator.rollouts.store import WITH_NEWEST_ATTEMPT
from rl_coordinator.tables import resources, rollouts
from rl_coordinator.tables import rollout_attempts as attempts
from rl_coordinator.tables import spans as span_table

_RETENTION = timedelta(days=7)  # a run's trajectories keep what was trained on
_MAX_OUTCOMES = 200  # in one reply
_MAX_INLINE_SPAN_BYTES = MAX_PAYLOAD_BYTES // 8  # the worker asks for an attempt's further spans
_PRUNE_BATCH = 1000

_UNCOLLECTED = (
    select(
        *rollouts.c["number", "id", "attempt", "resources", "status"],
        *attempts.c["result", "error", "spans", "delivered", "refusal"],
        attempts.c.status.label("attempt_status"),
    )
    .select_from(WITH_NEWEST_ATTEMPT)
    .where(rollouts.c.uncollected)
    .limit(_MAX_OUTCOMES)
)


def collect(sql: Connection, request: CollectRollouts) -> list[RolloutOutcome]:
    """Each outcome is sent again until the worker acknowledges it."""
    if request.taken:
        sql.execute(update(rollouts).where(rollouts.c.id.in_(request.taken)).values(uncollected=False))

    query = _UNCOLLECTED.where(rollouts.c.run_id == request.run_id, rollouts.c.run_attempt == request.attempt)
    outcomes: list[RolloutOutcome] = []
    reply_bytes = 0
    for row in sql.execute(query).all():
        cancelled = row.status == "cancelled"
        outcome = RolloutOutcome(
            id=row.id,
            attempt=row.attempt,
            status="cancelled" if cancelled else row.attempt_status,
            result=row.result or {},
            error="the rollout was cancelled" if cancelled else row.error,
            delivered=row.delivered or [],
            refusal=row.refusal,
            resources=row.resources,
            span_count=row.spans or 0,
            spans=spans.read(sql, row.number, row.attempt, max_bytes=_MAX_INLINE_SPAN_BYTES) if row.spans else [],
        )
        reply_bytes += len(to_json(outcome))
        if outcomes and reply_bytes > MAX_PAYLOAD_BYTES:
            break
        outcomes.append(outcome)
    return outcomes


def prune(sql: Connection, current_time: datetime) -> int:
    """Delete a batch of old rollouts, and count them. Once none is left, delete the resources that nothing uses."""
    oldest = sql.execute(select(*rollouts.c["number", "ended_at"]).order_by(rollouts.c.number).limit(_PRUNE_BATCH))
    expired = [row.number for row in oldest if row.ended_at and row.ended_at < current_time - _RETENTION]
    if expired:
        sql.execute(delete(span_table).where(span_table.c.rollout.in_(expired)))
        sql.execute(delete(attempts).where(attempts.c.rollout.in_(expired)))
        sql.execute(delete(rollouts).where(rollouts.c.number.in_(expired)))
    else:
        sql.execute(delete(resources).where(resources.c.version.not_in(select(rollouts.c.resources))))
    return len(expired)
