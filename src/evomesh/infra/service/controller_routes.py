"""The routes for agents and populations. The controller serves them, and the coordinator forwards them to it."""

from collections.abc import Awaitable
from typing import Annotated, Protocol

from fastapi import APIRouter, Depends

from evomesh.contracts import controller
from evomesh.contracts.controller import (
    AgentInfo,
    AgentList,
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
)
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

    def add_list(method: Method[AgentsQuery, Reply], reply: type[Reply]) -> None:
        @routes.get(f"/{method.name}", name=method.name, response_model=reply)
        async def forward(query: Annotated[AgentsQuery, Depends(_list_query)]) -> object:
            """The newest first."""
            return await call(method, query)

    def add_post(path: str, method: Method[Request, Reply], reply: type[Reply]) -> None:
        @routes.post(path, name=method.name, response_model=reply, openapi_extra=openapi_body(method.request_model))
        async def forward(body: Body) -> object:
            return await call(method, validate(method.request_model, body))

    add_list(controller.LIST_AGENTS, AgentList)
    add_list(controller.LIST_CHAMPIONS, ChampionList)
    add_list(controller.LIST_DECISIONS, DecisionList)
    add_list(controller.LIST_FITNESS, FitnessList)
    add_list(controller.LIST_POPULATIONS, PopulationList)

    add_post("/agents/watch", controller.WATCH_AGENT, AgentInfo)
    add_post("/agents/unwatch", controller.UNWATCH_AGENT, AgentInfo)
    add_post("/agents/remove", controller.REMOVE_AGENT, AgentInfo)
    add_post("/champions/rollback", controller.ROLL_BACK, AgentInfo)
    add_post("/agents/improve", controller.IMPROVE_AGENT, AgentInfo)
    add_post("/agents/stop-improving", controller.STOP_IMPROVING, AgentInfo)
    add_post("/champions/approve", controller.APPROVE_CANARY, AgentInfo)
    add_post("/champions/withdraw", controller.WITHDRAW_CANARY, AgentInfo)
    add_post("/populations", controller.START_POPULATION, PopulationDetail)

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
    environment: str | None = None,
    base_model: str | None = None,
    limit: int = 50,
    before: int | None = None,
    waits: bool = True,
) -> AgentsQuery:
    given = {"environment": environment, "base_model": base_model, "limit": limit, "before": before, "waits": waits}
    return validate(AgentsQuery, given)


def _population_ref(population_id: str) -> PopulationRef:
    try:
        return validate(PopulationRef, {"population_id": population_id})
    except Invalid as error:
        raise NotFound(f"There is no population {shorten(population_id, 100)!r}.") from error
