"""The routes for agents and populations. The controller serves them, and the coordinator passes them on to it."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from evomesh.contracts.controller import (
    AgentRef,
    AgentsQuery,
    LineagePage,
    PopulationRef,
    RollbackRequest,
    WatchRequest,
)
from evomesh.contracts.events.evolution import EvolutionRequested
from evomesh.core.errors import Invalid, NotFound
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.infra.service.bodies import Body, described


def router(ask: Callable[[str, BaseModel], Awaitable[Any]]) -> APIRouter:
    routes = APIRouter(prefix="/agentgym")

    def listing(method: str) -> None:
        @routes.get(f"/{method}", name=method, description="The newest first.")
        async def answer(
            environment: str | None = None, base_model: str | None = None, limit: int = 50, before: int | None = None
        ) -> Any:
            given = {"environment": environment, "base_model": base_model, "limit": limit, "before": before}
            return await ask(method, validate(AgentsQuery, given))

    def order(path: str, method: str, model: type[BaseModel]) -> None:
        @routes.post(path, name=method, openapi_extra=described(model))
        async def answer(body: Body) -> Any:
            return await ask(method, validate(model, body))

    for method in ("agents", "champions", "decisions", "fitness", "populations"):
        listing(method)
    order("/agents/watch", "watch", WatchRequest)
    order("/agents/unwatch", "unwatch", AgentRef)
    order("/agents/remove", "remove", AgentRef)
    order("/champions/rollback", "rollback", RollbackRequest)
    order("/populations", "evolve", EvolutionRequested)

    @routes.get("/populations/{population_id}")
    async def population(population_id: str) -> Any:
        """With the members of its latest generation."""
        return await ask("population", _ref(population_id))

    @routes.get("/populations/{population_id}/lineage")
    async def lineage(population_id: str) -> Any:
        """Every member of every generation, each with its parent."""
        members: list[Any] = []
        while page := await ask(
            "lineage", LineagePage(population_id=_ref(population_id).population_id, skip=len(members))
        ):
            members += page
        return {"population_id": population_id, "members": members, "count": len(members)}

    @routes.post("/populations/{population_id}/cancel")
    async def cancel(population_id: str) -> Any:
        return await ask("cancel", _ref(population_id))

    return routes


def _ref(population_id: str) -> PopulationRef:
    try:
        return validate(PopulationRef, {"population_id": population_id})
    except Invalid as error:
        raise NotFound(f"There is no population {shorten(population_id, 100)!r}.") from error
