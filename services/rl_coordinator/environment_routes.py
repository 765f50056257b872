"""The routes for environments: which there are, and uploading tasks."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from evomesh.environments.catalog import BUILT_IN, Offer
from evomesh.environments.task_files.layout import Options
from evomesh.environments.task_files.scorers import NO_SCORER
from evomesh.environments.task_files.stored import TaskSet
from evomesh.environments.task_files.tables import LARGEST_FILE, TOO_LARGE
from evomesh.errors import Conflict, Invalid, Unavailable
from evomesh.events.topics import WORKERS
from evomesh.messaging.bus import Bus
from evomesh.messaging.rpc import call
from evomesh.names import Name
from evomesh.runtime.bodies import whole
from evomesh.validation import Strict, parse_json, validate
from rl_coordinator.task_sets import TaskSets


class _Named(Strict):
    name: Name


def router(bus: Bus, task_sets: TaskSets, runners_of: Callable[[str], int]) -> APIRouter:
    routes, one_at_a_time = APIRouter(), asyncio.Lock()  # a file is read in memory

    async def offered() -> Offer | None:
        with suppress(Unavailable):
            return Offer.model_validate(await call(bus, WORKERS, "offer", Strict(), timeout=3))
        return None

    async def check(name: str, scorer: str | None) -> None:
        validate(_Named, {"name": name})
        offer = await offered()
        if name in BUILT_IN or (offer and name in (entry.name for entry in offer.environments)):
            raise Conflict(f"The workers have an environment named {name!r}. Choose another name.")
        if offer and scorer not in (None, NO_SCORER, *offer.scorers):
            raise Invalid(f"The workers have no scorer named {scorer!r}. They have: {', '.join(offer.scorers)}.")

    @routes.get("/agentgym/environments")
    async def environments() -> Any:
        """What a worker has, and the uploaded tasks."""
        offer, uploaded = await offered(), await asyncio.to_thread(task_sets.entries)
        for entry in (entry for entry in uploaded if entry.kind == "agent"):
            entry.description += f"; runners: {runners_of(entry.name)}"
        listed = [*(offer.environments if offer else ()), *uploaded]
        return {"environments": listed, "scorers": offer.scorers if offer else [], "worker_answered": bool(offer)}

    @routes.put("/agentgym/tasks/{name}")
    async def put_tasks(name: str, request: Request) -> Any:
        """The body is the file. The query has the options of `train --tasks`."""
        given: dict[str, Any] = dict(request.query_params)
        corpus, prompt = given.pop("corpus", None), request.query_params.getlist("prompt_column")
        options, data = validate(Options, given | {"prompt_column": prompt or None}), await _file(request)
        await check(name, options.scorer)
        async with one_at_a_time:
            return await asyncio.to_thread(task_sets.put, name, data, options, corpus)

    @routes.put("/internal/agents/{name}", tags=["internal"])
    async def put_agent(name: str, request: Request) -> Any:
        """What a runner declares of its agent."""
        body = await whole(request, 4 * LARGEST_FILE, TOO_LARGE)
        declared = await asyncio.to_thread(lambda: validate(TaskSet, parse_json(body)))
        if declared.agent is None:
            raise Invalid("agent: required")
        await check(name, declared.scorer)
        async with one_at_a_time:
            return await asyncio.to_thread(task_sets.register, name, declared)

    @routes.get("/internal/tasks/{name}", tags=["internal"])
    def get_tasks(name: str) -> Response:
        """The tasks as they are stored."""
        return Response(task_sets.file(name), media_type="application/gzip")

    @routes.post("/agentgym/corpora")
    async def post_corpus(request: Request, encoding: str | None = None) -> Any:
        """The body is a file of documents. The answer's `corpus` goes into an upload of tasks."""
        data = await _file(request)
        async with one_at_a_time:
            return await asyncio.to_thread(task_sets.add_corpus, data, encoding)

    return routes


async def _file(request: Request) -> bytes:
    return await whole(request, LARGEST_FILE, TOO_LARGE)
