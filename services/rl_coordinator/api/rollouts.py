"""The routes for looking at rollouts."""

from functools import partial
from typing import Any

from fastapi import APIRouter

from evomesh.core.redaction import Redactor
from evomesh.core.validation import validate
from evomesh.infra.storage.database import Database
from rl_coordinator.rollouts import outcomes, views
from rl_coordinator.rollouts.manager import RolloutManager


def router(database: Database, desk: RolloutManager, redactor: Redactor) -> APIRouter:
    routes = APIRouter(prefix="/agentgym")

    @routes.get("/rollouts")
    async def rollouts(
        run_id: str | None = None, status: str | None = None, limit: int = 50, before: int | None = None
    ) -> Any:
        """The newest first."""
        given = {"run_id": run_id, "status": status or None, "limit": limit, "before": before}
        return redactor.clean(await database.run(partial(views.listing, query=validate(views.RolloutsQuery, given))))

    @routes.get("/rollouts/{rollout_id}")
    async def rollout(rollout_id: str) -> Any:
        """With its task, and every attempt with its spans."""
        return redactor.clean(await database.run(partial(views.detail, rollout_id=rollout_id)))

    @routes.post("/rollouts/{rollout_id}/cancel")
    async def cancel(rollout_id: str) -> Any:
        """Its run goes on without it."""
        await desk.cancel(rollout_id)
        return {"id": rollout_id, "status": "cancelled"}

    @routes.get("/resources/{version}")
    async def resources(version: str) -> Any:
        return redactor.clean(await database.run(partial(outcomes.resources_of, version=version)))

    return routes
