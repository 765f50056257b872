"""The routes for environments: which there are, and uploading tasks."""

import asyncio
from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from starlette.formparsers import MultiPartException, MultiPartParser

from evomesh.contracts.environments import (
    GET_CATALOG,
    CatalogListing,
    EnvironmentList,
    StoredTasks,
    TaskForm,
    UploadedCorpus,
    UploadedTasks,
)
from evomesh.core.errors import Conflict, Invalid, Unavailable
from evomesh.core.names import Name, TaskVersion
from evomesh.core.text import shorten, storable
from evomesh.core.validation import StrictModel, parse_json, validate
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.records import MAX_FILE_BYTES, MAX_TOTAL_BYTES, TOO_LARGE
from evomesh.data.task_files.schemas import SCHEMA_FILE, read_schema_file
from evomesh.data.task_files.sources import SPLIT_OF_FILE, TOTAL_TOO_LARGE, Source
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.catalog import BUILT_IN
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.bodies import read_body, stream_body
from evomesh.scorers import NO_SCORER
from rl_coordinator.runs.task_sets import TaskSets

_PARTS = (*SPLIT_OF_FILE, SCHEMA_FILE)


class _Named(StrictModel):
    name: Name


def router(bus: Bus, task_sets: TaskSets, runners_of: Callable[[str], int]) -> APIRouter:
    routes = APIRouter()
    reading_upload = asyncio.Lock()  # one upload at a time, since each is read in memory

    @routes.get("/agentgym/environments")
    async def environments() -> EnvironmentList:
        """What a worker has, the uploaded tasks, and the imports."""
        catalog = await _worker_catalog(bus)
        uploaded = await asyncio.to_thread(task_sets.entries)
        for entry in uploaded:
            if entry.kind == "agent":
                entry.description += f"; runners: {runners_of(entry.name)}"
        taken = {entry.name for entry in [*uploaded, *(catalog.environments if catalog else ())]}
        uploaded += [entry for entry in await asyncio.to_thread(task_sets.imports) if entry.name not in taken]
        if catalog is None:
            return EnvironmentList(environments=uploaded, scorers=[], worker_answered=False)
        return EnvironmentList(
            environments=catalog.environments + uploaded, scorers=catalog.scorers, worker_answered=True
        )

    @routes.put("/agentgym/tasks/{name}")
    async def put_tasks(name: str, request: Request) -> UploadedTasks:
        """The body is the file, or a multipart form of `tasks`, `validation_file`, `test_file` and `schema`.

        The query has the options of `train --tasks`.
        """
        options = _task_file_options(request)
        corpus = request.query_params.get("corpus")
        files, schema_file = await _task_files(request)
        if schema_file:
            with schema_file.naming_errors():
                schema = await asyncio.to_thread(read_schema_file, schema_file.data)
            options = options.model_copy(update={"json_schema": schema})
        await _check_name_and_scorer(bus, name, options.scorer)
        async with reading_upload:
            return await asyncio.to_thread(task_sets.upload, name, files, options, corpus)

    @routes.put("/internal/agents/{name}", tags=["internal"])
    async def put_agent(name: str, request: Request) -> StoredTasks:
        """A runner registers its agent, and the agent's tasks."""
        body = await read_body(request, 4 * MAX_FILE_BYTES, TOO_LARGE)
        tasks = await asyncio.to_thread(lambda: validate(TaskSet, parse_json(body)))
        if tasks.agent is None:
            raise Invalid("agent: required")
        await _check_name_and_scorer(bus, name, tasks.scorer)
        async with reading_upload:
            return await asyncio.to_thread(task_sets.register_agent, name, tasks)

    @routes.get("/internal/tasks/{name}", tags=["internal"], response_class=Response)
    def get_tasks(name: str) -> Response:
        """The tasks as they are stored."""
        return Response(task_sets.file(name), media_type="application/gzip")

    @routes.get("/internal/task-forms/{version}", tags=["internal"])
    def get_form(version: TaskVersion) -> TaskForm:
        return task_sets.form(version)

    @routes.post("/agentgym/corpora")
    async def post_corpus(request: Request, encoding: str | None = None) -> UploadedCorpus:
        """The body is a file of documents. The reply's `corpus` goes into an upload of tasks."""
        data = await read_body(request, MAX_FILE_BYTES, TOO_LARGE)
        async with reading_upload:
            return await asyncio.to_thread(task_sets.add_corpus, data, encoding)

    return routes


async def _worker_catalog(bus: Bus) -> CatalogListing | None:
    """None if no worker answers."""
    try:
        return await call_method(bus, GET_CATALOG, StrictModel(), timeout=3)
    except Unavailable:
        return None


async def _check_name_and_scorer(bus: Bus, name: str, scorer: str | None) -> None:
    validate(_Named, {"name": name})
    catalog = await _worker_catalog(bus)
    taken_names = set(BUILT_IN)
    if catalog:
        taken_names.update(entry.name for entry in catalog.environments)
    if name in taken_names:
        raise Conflict(f"The workers have an environment named {name!r}. Choose another name.")
    if catalog and scorer not in (None, NO_SCORER, *catalog.scorers):
        raise Invalid(f"The workers have no scorer named {scorer!r}. They have: {', '.join(catalog.scorers)}.")


def _task_file_options(request: Request) -> TaskFileOptions:
    options: dict[str, str | list[str] | None] = dict(request.query_params)
    options.pop("corpus", None)
    if options.keys() & {SCHEMA_FILE, "json_schema"}:
        raise Invalid(f"Send the schema as the file {SCHEMA_FILE!r} of a multipart form, and not in the query.")
    for repeatable in ("prompt_column", "choices_column"):
        options[repeatable] = request.query_params.getlist(repeatable) or None
    return validate(TaskFileOptions, options)


async def _task_files(request: Request) -> tuple[list[Source], Source | None]:
    """The files of tasks, and the file of their schema."""
    content_type = request.headers.get("content-type", "").lower()
    if not content_type.startswith("multipart/form-data"):
        return [Source(await read_body(request, MAX_FILE_BYTES, TOO_LARGE))], None

    # The parser wants a generator.
    body = (chunk async for chunk in stream_body(request, MAX_TOTAL_BYTES, TOTAL_TOO_LARGE))
    try:
        form = await MultiPartParser(request.headers, body).parse()
    except (MultiPartException, ValueError) as error:
        raise Invalid(f"The multipart body can't be read: {error}") from error
    try:
        files = []
        schema_file = None
        for part, upload in form.multi_items():
            if part not in _PARTS or isinstance(upload, str):
                raise Invalid(
                    f"The part {shorten(part, 40)!r} must be a file named one of {', '.join(_PARTS)}. "
                    "Options go in the query."
                )
            file = Source(await upload.read(), storable(upload.filename or part), SPLIT_OF_FILE.get(part))
            if part != SCHEMA_FILE:
                files.append(file)
            elif schema_file:
                raise Invalid(f"{SCHEMA_FILE}: send one file. For a schema in each row, give schema_column.")
            else:
                schema_file = file
        if "tasks" not in form:
            raise Invalid("tasks: the multipart body needs a file of that name")
        return sorted(files, key=lambda file: file.split is not None), schema_file  # the training files first
    finally:
        await form.close()
