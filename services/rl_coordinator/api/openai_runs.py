"""The OpenAI endpoint for trying a run's model, or an agent's champion. Nothing is recorded."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from uuid import uuid4

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection, select

from evomesh.chat.openai_requests import ChatRequestBody
from evomesh.chat.openai_responses import ChatCompletion
from evomesh.contracts.controller import LIST_AGENTS, AgentsQuery
from evomesh.contracts.workers import ANSWER_CHAT, ChatCall, ServedModel
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import Conflict, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.core.text import shorten
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.bodies import openapi_body
from evomesh.infra.service.service import Service
from rl_coordinator.api.openai_replies import (
    ModelList,
    OpenAiRoute,
    ask_worker,
    complete_request,
    model_list,
    refuse_other_paths,
)
from rl_coordinator.runs import configs, lifecycle, lineage
from rl_coordinator.tables import Run, runs

_LOADING_SETTINGS = {"tune", "lora_rank", "lora_experts", "load_in_4bit", "memory_budget_gb", "thinking"}
_WAIT_FOR_WORKER_SECONDS = 3


def router(service: Service, idle_workers: Callable[[], list[str]]) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=OpenAiRoute)

    async def get_completion(body: ChatRequestBody, chat_request: ChatRequest) -> Completion:
        run = await _run_named(service, body.model)
        call = _chat_call(run, body, chat_request)
        for address in await _wait_for_any(idle_workers):
            with suppress(Conflict, Unavailable):  # the worker has just taken a run, or stopped
                completion = None
                while completion is None:
                    completion = await ask_worker(service.bus, address, ANSWER_CHAT, call)
                return completion.model_copy(update={"model": run.run_id})
        raise Unavailable("No worker is free to load the model. Wait for the run to end, or start another worker.")

    @routes.post("/chat/completions", response_model=ChatCompletion, openapi_extra=openapi_body(ChatRequestBody))
    async def chat_completions(request: Request) -> Response:
        """`model` is a run's id, or an environment's name for its champion."""
        _, response = await complete_request(request, get_completion)
        return response

    @routes.get("/models")
    async def list_models() -> ModelList:
        """The environments that have a champion, and the newest completed runs."""
        environments: list[str] = []
        with suppress(Unavailable):
            environments = list(await _champions(service.bus))
        run_ids = await service.database.run(_newest_completed_runs)
        return model_list([*environments, *run_ids])

    refuse_other_paths(routes)
    return routes


async def _wait_for_any(idle_workers: Callable[[], list[str]]) -> list[str]:
    """A worker frees its memory after a run, so it is not yet idle when the run is seen to have ended."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_WAIT_FOR_WORKER_SECONDS):
            while not idle_workers():
                await asyncio.sleep(0.05)
    return idle_workers()


async def _run_named(service: Service, name: str) -> Run:
    """The run with that id, or else the champion of the environment with that name."""
    run = await service.database.run(partial(lifecycle.find, run_id=name))
    if run is not None:
        return run

    message = f"There is no run {shorten(name, 100)!r}, and no champion in an environment of that name."
    try:
        run_ids = (await _champions(service.bus)).get(name, [])
    except Unavailable as error:
        run_ids = []
        message += f" {error}"
    if len(run_ids) == 1:
        return await service.database.run(partial(lifecycle.get, run_id=run_ids[0]))
    if run_ids:
        message = f"{name} has a champion for each of several base models. Name one: {', '.join(run_ids)}."
    raise ChatRequestError(message, status=404, code="model_not_found", param="model")


async def _champions(bus: Bus) -> dict[str, list[str]]:
    """The champions' run ids, by environment."""
    reply = await call_method(bus, LIST_AGENTS, AgentsQuery(limit=500), timeout=2)
    champions: dict[str, list[str]] = {}
    for agent in reply.agents:
        if agent.champion:
            champions.setdefault(agent.environment, []).append(agent.champion)
    return champions


def _newest_completed_runs(sql: Connection) -> list[str]:
    completed = select(runs.c.run_id).where(runs.c.status == "completed", runs.c.checkpoint.is_not(None))
    return list(sql.scalars(completed.order_by(runs.c.number.desc()).limit(100)))


def _chat_call(run: Run, body: ChatRequestBody, chat_request: ChatRequest) -> ChatCall:
    weights = lineage.weights_of(run)
    if not (run.setup or run.revision or weights):
        raise Conflict(f"Run {run.run_id} is {run.status}, and has not loaded its model.")
    if run.files_left or (run.step and not run.checkpoint):
        raise Conflict(f"Run {run.run_id} has no checkpoint any more.")

    config = configs.config_with_best_prompt(run)
    loading_config = RunConfig(
        **config.model_dump(include=_LOADING_SETTINGS),
        max_new_tokens=run.setup.max_new_tokens if run.setup else None,
    )
    call_id = uuid4().hex
    return ChatCall(
        id=call_id,
        model=ServedModel(
            base_model=run.config["base_model"], revision=run.revision, weights=weights, config=loading_config
        ),
        request=chat_request.with_system_prompt(config.system_prompt),
        temperature=body.temperature,
        seed=call_id if body.seed is None else f"{body.seed}/{chat_request.choice}",
    )
