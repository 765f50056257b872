"""The routes for environments: which there are, and uploading tasks."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.formparsers import MultiPartException, MultiPartParser

from evomesh.contracts.events.topics import WORKERS
from evomesh.core.errors import Conflict, Invalid, Unavailable
from evomesh.core.names import Name
from evomesh.core.text import shorten, storable
from evomesh.core.validation import StrictModel, parse_json, validate
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.sources import SPLIT_OF_FILE, TOTAL_TOO_LARGE, Source
from evomesh.data.task_files.tables import LARGEST_FILE, LARGEST_TOTAL, TOO_LARGE
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.catalog import BUILT_IN, CatalogListing
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.bodies import chunks, whole
from evomesh.scorers import NO_SCORER
from rl_coordinator.runs.task_sets import TaskSets


class _Named(StrictModel):
    name: Name


def router(bus: Bus, task_sets: TaskSets, runners_of: Callable[[str], int]) -> APIRouter:
    routes, one_at_a_time = APIRouter(), asyncio.Lock()  # a file is read in memory

    async def offered() -> CatalogListing | None:
        with suppress(Unavailable):
            return CatalogListing.model_validate(await call(bus, WORKERS, "offer", StrictModel(), timeout=3))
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
        """The body is the file, or a multipart form with the files `tasks`, `validation_file` and `test_file`.

        The query has the options of `train --tasks`.
        """
        given: dict[str, Any] = dict(request.query_params)
        corpus = given.pop("corpus", None)
        for repeatable in ("prompt_column", "choices_column"):
            given[repeatable] = request.query_params.getlist(repeatable) or None
        options = validate(TaskFileOptions, given)
        files = await _task_files(request)
        await check(name, options.scorer)
        async with one_at_a_time:
            return await asyncio.to_thread(task_sets.put, name, files, options, corpus)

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


async def _task_files(request: Request) -> list[Source]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [Source(await _file(request))]
    body = (chunk async for chunk in chunks(request, LARGEST_TOTAL, TOTAL_TOO_LARGE))
    try:
        form = await MultiPartParser(request.headers, body).parse()
    except (MultiPartException, ValueError) as error:
        raise Invalid(f"The multipart body can't be read: {error}") from error
    try:
        files = []
        for part, upload in form.multi_items():
            if part not in SPLIT_OF_FILE or isinstance(upload, str):
                raise Invalid(
                    f"The part {shorten(part, 40)!r} must be a file named one of {', '.join(SPLIT_OF_FILE)}. "
                    "Options go in the query."
                )
            files.append(Source(await upload.read(), storable(upload.filename or part), SPLIT_OF_FILE[part]))
        if "tasks" not in form:
            raise Invalid("tasks: the multipart body needs a file of that name")
        return sorted(files, key=lambda file: file.split is not None)  # the training files first
    finally:
        await form.close()


async def _file(request: Request) -> bytes:
    return await whole(request, LARGEST_FILE, TOO_LARGE)
