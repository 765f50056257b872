"""The routes for looking at rollouts, and cancelling them."""

from functools import partial
from typing import Any

from fastapi import APIRouter
from sqlalchemy import Connection, select

from evomesh.contracts.rollouts import RolloutCancelled, RolloutDetail, RolloutList, RolloutsQuery
from evomesh.core.redaction import Redactor
from evomesh.core.validation import validate
from evomesh.infra.storage.database import Database
from rl_coordinator.rollouts import spans, store
from rl_coordinator.rollouts.manager import RolloutManager
from rl_coordinator.tables import JsonObject, rollouts
from rl_coordinator.tables import rollout_attempts as attempts

_SHOWN = rollouts.c["number", "id", "run_id", "agent", "task_id", "status", "attempt", "created_at", "ended_at"]


def router(database: Database, manager: RolloutManager, redactor: Redactor) -> APIRouter:
    routes = APIRouter(prefix="/agentgym")

    @routes.get("/rollouts")
    async def list_rollouts(
        run_id: str | None = None, status: str | None = None, limit: int = 50, before: int | None = None
    ) -> RolloutList:
        """The newest first."""
        query = validate(RolloutsQuery, {"run_id": run_id, "status": status or None, "limit": limit, "before": before})
        summaries = await database.run(partial(_read_summaries, query=query))
        return RolloutList(rollouts=redactor.clean(summaries), count=len(summaries))

    @routes.get("/rollouts/{rollout_id}")
    async def get_rollout(rollout_id: str) -> RolloutDetail:
        """With its task, and every attempt with its spans."""
        detail = await database.run(partial(_read_detail, rollout_id=rollout_id))
        return RolloutDetail.model_validate(redactor.clean(detail))

    @routes.post("/rollouts/{rollout_id}/cancel")
    async def cancel_rollout(rollout_id: str) -> RolloutCancelled:
        """The run goes on without the rollout."""
        await manager.cancel(rollout_id)
        return RolloutCancelled(id=rollout_id, status="cancelled")

    @routes.get("/resources/{version}")
    async def get_resources(version: str) -> dict[str, Any]:
        resources = await database.run(partial(store.get_resources, version=version))
        return dict(redactor.clean(resources))

    return routes


# These give plain dictionaries, which the redactor can search.


def _read_summaries(sql: Connection, query: RolloutsQuery) -> list[JsonObject]:
    statement = select(*_SHOWN, *attempts.c["runner", "error", "delivered", "result"])
    statement = statement.select_from(store.WITH_NEWEST_ATTEMPT)
    if query.run_id:
        statement = statement.where(rollouts.c.run_id == query.run_id)
    if query.status:
        statement = statement.where(rollouts.c.status == query.status)
    if query.before is not None:
        statement = statement.where(rollouts.c.number < query.before)

    summaries = []
    for row in sql.execute(statement.order_by(rollouts.c.number.desc()).limit(query.limit)):
        summary = row._asdict()
        summary["turns"] = len(summary.pop("delivered") or ())
        summary["reward"] = (summary.pop("result") or {}).get("reward")
        summaries.append(summary)
    return summaries


def _read_detail(sql: Connection, rollout_id: str) -> JsonObject:
    number = store.get(sql, rollout_id).number
    detail = sql.execute(select(*_SHOWN, rollouts.c.task).where(rollouts.c.number == number)).one()._asdict()
    detail["attempts"] = []
    for row in sql.execute(select(attempts).filter_by(rollout=number).order_by(attempts.c.number)).all():
        attempt = row._asdict()
        del attempt["key"]
        attempt["turns"] = len(attempt.pop("delivered"))
        attempt["spans"] = [span.model_dump() for span in spans.read(sql, number, row.number)]
        detail["attempts"].append(attempt)
    return detail
