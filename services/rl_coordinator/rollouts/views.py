"""Rollouts as callers see them."""

from typing import Any

from pydantic import Field
from sqlalchemy import Connection, Row, select

from evomesh.contracts.rollouts import RolloutState
from evomesh.core.validation import StrictModel
from rl_coordinator.rollouts import spans, store
from rl_coordinator.rollouts.outcomes import NEWEST
from rl_coordinator.tables import rollout_attempts, rollouts

_r, _a = rollouts.c, rollout_attempts.c
_SHOWN = [
    _r[name] for name in ("number", "id", "run_id", "agent", "task_id", "status", "attempt", "created_at", "ended_at")
]


class RolloutsQuery(StrictModel):
    run_id: str | None = None
    status: RolloutState | None = None
    limit: int = Field(default=50, ge=1, le=1000)
    before: int | None = Field(default=None, ge=0, lt=2**63)


def listing(sql: Connection, query: RolloutsQuery) -> dict[str, Any]:
    wanted = [_r[name] == value for name in ("run_id", "status") if (value := getattr(query, name))]
    wanted += [] if query.before is None else [_r.number < query.before]
    columns = select(*_SHOWN, _a.runner, _a.delivered, _a.result, _a.error).select_from(NEWEST)
    rows = sql.execute(columns.where(*wanted).order_by(_r.number.desc()).limit(query.limit)).all()
    return {
        "rollouts": [_shown(row, "result") | {"reward": (row.result or {}).get("reward")} for row in rows],
        "count": len(rows),
    }


def detail(sql: Connection, rollout_id: str) -> dict[str, Any]:
    def attempt(row: Row[Any]) -> dict[str, Any]:
        return _shown(row, "rollout", "key") | {"spans": spans.of(sql, number, row.number)}

    number = store.find(sql, rollout_id).number
    attempts = sql.execute(select(rollout_attempts).filter_by(rollout=number).order_by(_a.number)).all()
    rollout = sql.execute(select(*_SHOWN, _r.task).where(_r.number == number)).one()
    return rollout._asdict() | {"attempts": list(map(attempt, attempts))}


def _shown(row: Row[*tuple[Any, ...]], *hidden: str) -> dict[str, Any]:
    kept = {name: value for name, value in row._asdict().items() if name not in ("delivered", *hidden)}
    return kept | {"turns": len(row.delivered or ())}
