"""What the controller is asked about agents and populations, and the routes that ask it.

The controller serves these routes itself, and the coordinator passes the same ones on to it.
"""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field, model_validator

from evomesh.errors import Invalid, NotFound
from evomesh.events.evolution import EvolutionRequested, check_training
from evomesh.names import EnvironmentName, ModelName, PopulationId
from evomesh.runtime.bodies import described, json_object
from evomesh.validation import Strict, shorten, validate

_Body = Annotated[dict[str, Any], Depends(json_object)]


class AgentRef(Strict):
    environment: EnvironmentName
    base_model: ModelName | None = Field(default=None, description="By default, what suits the worker.")


class Watch(AgentRef):
    every: float = Field(default=3600, ge=0.1, le=10**8, description="Seconds between two tests of the champion.")
    target: float | None = Field(default=None, description="Leave it alone while it is flat at this fitness or more.")
    training: dict[str, Any] = Field(default={}, description="Settings of `train.requested` for its runs.")

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        check_training(self.training)
        return self


class Rollback(AgentRef):
    to_base: bool = Field(default=False, description="Allow it even if no champion is left.")


class AgentsQuery(Strict):
    environment: EnvironmentName | None = None
    base_model: ModelName | None = None
    limit: int = Field(default=50, ge=1, le=500)
    before: int | None = Field(default=None, ge=0, lt=2**63)  # the number of the last row of the page before


class PopulationRef(Strict):
    population_id: PopulationId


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
        async def answer(body: _Body) -> Any:
            return await ask(method, validate(model, body))

    for method in ("agents", "champions", "decisions", "fitness", "populations"):
        listing(method)
    order("/agents/watch", "watch", Watch)
    order("/agents/unwatch", "unwatch", AgentRef)
    order("/champions/rollback", "rollback", Rollback)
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
        return {"population_id": population_id, "members": members}

    @routes.post("/populations/{population_id}/cancel")
    async def cancel(population_id: str) -> Any:
        return await ask("cancel", _ref(population_id))

    return routes


class LineagePage(PopulationRef):
    skip: int = Field(ge=0, lt=2**31)


def _ref(population_id: str) -> PopulationRef:
    try:
        return validate(PopulationRef, {"population_id": population_id})
    except Invalid as error:
        raise NotFound(f"There is no population {shorten(population_id, 100)!r}.") from error
