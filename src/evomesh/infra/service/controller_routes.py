"""The routes for agents and populations. The controller serves them, and the coordinator forwards them to it."""

from collections.abc import Awaitable
from typing import Annotated, Protocol

from fastapi import APIRouter, Depends

from evomesh.contracts import controller
from evomesh.contracts.controller import (
    AgentInfo,
    AgentList,
    AgentRef,
    AgentsQuery,
    ChampionList,
    DecisionList,
    FitnessList,
    Lineage,
    LineageMember,
    LineagePage,
    PopulationDetail,
    PopulationInfo,
    PopulationList,
    PopulationRef,
    RollbackRequest,
    WatchRequest,
)
from evomesh.contracts.events.evolution import EvolutionRequested
from evomesh.contracts.method import Method, Reply, Request
from evomesh.core.errors import Invalid, NotFound
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.infra.service.bodies import Body, openapi_body


class Call(Protocol):
    def __call__(self, method: Method[Request, Reply], request: Request, /) -> Awaitable[Reply]: ...


def controller_router(call: Call) -> APIRouter:
    """`call` passes a request to the controller, over NATS or within its own process."""
    routes = APIRouter(prefix="/agentgym")

    @routes.get("/agents")
    async def agents(query: _ListQuery) -> AgentList:
        """The newest first."""
        return await call(controller.LIST_AGENTS, query)

    @routes.get("/champions")
    async def champions(query: _ListQuery) -> ChampionList:
        """The newest first."""
        return await call(controller.LIST_CHAMPIONS, query)

    @routes.get("/decisions")
    async def decisions(query: _ListQuery) -> DecisionList:
        """The newest first."""
        return await call(controller.LIST_DECISIONS, query)

    @routes.get("/fitness")
    async def fitness(query: _ListQuery) -> FitnessList:
        """The newest first."""
        return await call(controller.LIST_FITNESS, query)

    @routes.get("/populations")
    async def populations(query: _ListQuery) -> PopulationList:
        """The newest first."""
        return await call(controller.LIST_POPULATIONS, query)

    @routes.post("/agents/watch", openapi_extra=openapi_body(WatchRequest))
    async def watch(body: Body) -> AgentInfo:
        return await call(controller.WATCH_AGENT, validate(WatchRequest, body))

    @routes.post("/agents/unwatch", openapi_extra=openapi_body(AgentRef))
    async def unwatch(body: Body) -> AgentInfo:
        return await call(controller.UNWATCH_AGENT, validate(AgentRef, body))

    @routes.post("/agents/remove", openapi_extra=openapi_body(AgentRef))
    async def remove(body: Body) -> AgentInfo:
        return await call(controller.REMOVE_AGENT, validate(AgentRef, body))

    @routes.post("/champions/rollback", openapi_extra=openapi_body(RollbackRequest))
    async def rollback(body: Body) -> AgentInfo:
        return await call(controller.ROLL_BACK, validate(RollbackRequest, body))

    @routes.post("/populations", openapi_extra=openapi_body(EvolutionRequested))
    async def evolve(body: Body) -> PopulationDetail:
        return await call(controller.START_POPULATION, validate(EvolutionRequested, body))

    @routes.get("/populations/{population_id}")
    async def population(population_id: str) -> PopulationDetail:
        """With the members of its latest generation."""
        return await call(controller.GET_POPULATION, _population_ref(population_id))

    @routes.get("/populations/{population_id}/lineage")
    async def lineage(population_id: str) -> Lineage:
        """Every member of every generation, each with its parent."""
        ref = _population_ref(population_id)
        members: list[LineageMember] = []
        while True:
            page = await call(controller.GET_LINEAGE, LineagePage(population_id=ref.population_id, skip=len(members)))
            if not page:
                return Lineage(population_id=population_id, members=members, count=len(members))
            members += page

    @routes.post("/populations/{population_id}/cancel")
    async def cancel(population_id: str) -> PopulationInfo:
        return await call(controller.CANCEL_POPULATION, _population_ref(population_id))

    return routes


async def _list_query(
    environment: str | None = None, base_model: str | None = None, limit: int = 50, before: int | None = None
) -> AgentsQuery:
    given = {"environment": environment, "base_model": base_model, "limit": limit, "before": before}
    return validate(AgentsQuery, given)


_ListQuery = Annotated[AgentsQuery, Depends(_list_query)]


def _population_ref(population_id: str) -> PopulationRef:
    try:
        return validate(PopulationRef, {"population_id": population_id})
    except Invalid as error:
        raise NotFound(f"There is no population {shorten(population_id, 100)!r}.") from error
