"""The plain endpoint, for trying a run's model or an agent's champion. Nothing is recorded."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

from fastapi import APIRouter, Request, Response
from sqlalchemy import select

from evomesh.chat.openai_requests import ChatRequestBody
from evomesh.contracts.controller import AgentsQuery
from evomesh.contracts.events.topics import CONTROLLER
from evomesh.contracts.workers import ChatCall, Served
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import Conflict, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.core.text import shorten
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.bodies import described
from evomesh.infra.service.service import Service
from rl_coordinator.api.openai_replies import OpenAiRoute, complete, model_list, no_such_route, relay
from rl_coordinator.runs import configs, lifecycle, lineage
from rl_coordinator.tables import Run
from rl_coordinator.tables import runs as table

_BUSY = "No worker is free to load the model. Wait for the run to end, or start another worker."


def router(service: Service, idle_workers: Callable[[], list[str]]) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=OpenAiRoute)

    async def champions() -> list[dict[str, Any]]:
        found = await call(service.bus, CONTROLLER, "agents", AgentsQuery(limit=500), timeout=2)
        return [agent for agent in found["agents"] if agent["champion"]]

    async def run_named(name: str) -> Run:
        if run := await service.database.run(lambda sql: lifecycle.find(sql, name)):
            return run
        crowned, unsure = list[str](), ""
        try:
            crowned = [agent["champion"] for agent in await champions() if agent["environment"] == name]
        except Unavailable as error:
            unsure = f" {error}"
        if len(crowned) == 1:
            return await service.database.run(lambda sql: lifecycle.get(sql, crowned[0]))
        words = f"There is no run {shorten(name, 100)!r}, and no champion in an environment of that name.{unsure}"
        several = f"{name} has a champion for each of several base models. Name one: {', '.join(crowned)}."
        raise ChatRequestError(several if crowned else words, status=404, code="model_not_found", param="model")

    async def answer(request: ChatRequestBody, question: ChatRequest) -> Completion:
        run = await run_named(request.model)
        if not (run.setup or run.revision or lineage.weights_of(run)):
            raise Conflict(f"Run {run.run_id} is {run.status}, and has not loaded its model.")
        if run.files_left or (run.step and not run.checkpoint):
            raise Conflict(f"Run {run.run_id} has no checkpoint any more.")
        recipe, name = configs.config_with_best_prompt(run), uuid4().hex
        loading = recipe.model_dump(include={"tune", "lora_rank", "memory_budget_gb", "thinking"})
        model = Served(
            base_model=run.config["base_model"],
            revision=run.revision,
            weights=lineage.weights_of(run),
            recipe=RunConfig(**loading, max_new_tokens=run.setup.max_new_tokens if run.setup else None),
        )
        seed = name if request.seed is None else f"{request.seed}/{question.choice}"
        question = question.dressed(recipe.system_prompt)
        asked = ChatCall(id=name, model=model, question=question, temperature=request.temperature, seed=seed)
        for address in idle_workers():
            with suppress(Conflict, Unavailable):  # it has just taken a run, or stopped
                while not (found := await relay(service.bus, address, "chat", asked)):
                    pass
                return found.model_copy(update={"model": run.run_id})
        raise Unavailable(_BUSY)

    @routes.post("/chat/completions", openapi_extra=described(ChatRequestBody))
    async def chat_completions(request: Request) -> Response:
        """`model` is a run's id, or an environment's name for its champion."""
        return (await complete(request, answer))[1]

    @routes.get("/models")
    async def models() -> Any:
        """The champions, and the newest completed runs."""
        names: list[str] = []
        with suppress(Unavailable):
            names = list(dict.fromkeys(agent["environment"] for agent in await champions()))
        completed = select(table.c.run_id).where(table.c.status == "completed", table.c.checkpoint.is_not(None))
        newest = completed.order_by(table.c.number.desc()).limit(100)
        return model_list([*names, *await service.database.run(lambda sql: sql.scalars(newest).all())])

    @routes.api_route("/{rest:path}", methods=["GET", "POST"], include_in_schema=False)
    async def other(rest: str) -> None:
        raise no_such_route(rest)

    return routes
