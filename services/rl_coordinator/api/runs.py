"""The routes for runs, in the forms that PMOVES's callers use."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from evomesh.contracts.comparison import MAX_COMPARED, Comparison
from evomesh.contracts.events.payloads import Gate, TrainRequested
from evomesh.contracts.exports import ModelListing
from evomesh.contracts.plan import Plan
from evomesh.contracts.runs import (
    AcceptedRun,
    CancelledRun,
    GcReport,
    GcRequest,
    RepeatedRun,
    RunList,
    RunRef,
    RunsQuery,
    RunStatus,
    StepList,
)
from evomesh.core.errors import Invalid, NotFound
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.infra.service.bodies import Body, openapi_body
from rl_coordinator.runs.manager import RunManager
from rl_coordinator.runs.retention import Retention
from rl_coordinator.trajectories.catalog import TrajectoryCatalog

_DEFAULT_ENVIRONMENT = "fetch"
_MAX_STEPS = 1000  # in one reply

_Fields = dict[str, Any]  # a request's body before validation


def router(runs: RunManager, retention: Retention, catalog: TrajectoryCatalog) -> APIRouter:
    routes = APIRouter(prefix="/agentgym")

    @routes.post("/train/start", openapi_extra=openapi_body(TrainRequested))
    async def start(body: Body, run_id: str | None = None) -> AcceptedRun:
        """Start a run. The body has the fields of `train.requested`, which may also stand under `training_config`."""
        request, notes = _read_request(body, run_id)
        return await runs.start(request, notes)

    @routes.post("/train/plan", openapi_extra=openapi_body(TrainRequested))
    async def plan(body: Body) -> Plan:
        """The plan that a run with this request would get, from a worker. Nothing is started."""
        request, _ = _read_request(body, run_id=None)
        return await runs.plan(request)

    @routes.get("/train/status/{run_id:path}")
    async def status(run_id: str) -> RunStatus:
        return await runs.status(_run_ref(run_id))

    @routes.get("/train/jobs")
    async def jobs(
        status: str | None = None, limit: int = 50, before: int | None = None, correlation_id: str | None = None
    ) -> RunList:
        """The newest runs first."""
        query = validate(
            RunsQuery, {"status": status or None, "limit": limit, "before": before, "correlation_id": correlation_id}
        )
        return await runs.list_runs(query)

    @routes.post("/train/cancel/{run_id:path}")
    async def cancel(run_id: str) -> CancelledRun:
        return await runs.cancel(_run_ref(run_id))

    @routes.get("/train/metrics/{run_id}")
    async def metrics(
        run_id: str,
        after: Annotated[int, Query(ge=0, lt=2**31)] = 0,
        limit: Annotated[int, Query(ge=1, le=_MAX_STEPS)] = _MAX_STEPS,
    ) -> StepList:
        """The metrics of each step after the step `after`."""
        return await runs.steps(_run_ref(run_id), after, limit)

    @routes.get("/train/config/{run_id}")
    async def config(run_id: str, raw: bool = False) -> RepeatedRun:
        """The request that repeats a run. Without `raw`, one that holds a secret is refused."""
        return await runs.repeated(_run_ref(run_id), raw=raw)

    @routes.get("/train/comparison")
    async def comparison(run_id: Annotated[list[str], Query(min_length=1, max_length=MAX_COMPARED)]) -> Comparison:
        """Completed runs, on the test tasks that all of them met. Give `run_id` once for each."""
        return await runs.compare([_run_ref(name) for name in run_id])

    @routes.get("/train/gate/{run_id}")
    async def gate(run_id: str) -> Gate:
        """The gate's verdict on a completed run, also if it is not published."""
        return await runs.own_verdict(_run_ref(run_id))

    @routes.get("/train/model/{run_id}")
    async def model(run_id: str) -> ModelListing:
        """The forms of a completed run's model, with the files of each."""
        files = await runs.model_files(_run_ref(run_id))
        return await asyncio.to_thread(files.listing)

    @routes.get("/train/model/{run_id}/{name}", response_class=StreamingResponse)
    async def model_file(run_id: str, name: str) -> StreamingResponse:
        files = await runs.model_files(_run_ref(run_id))
        chunks = await asyncio.to_thread(files.open, name)
        return StreamingResponse(chunks, media_type="application/octet-stream")

    @routes.post("/gc", openapi_extra=openapi_body(GcRequest))
    async def gc(body: Body) -> GcReport:
        """Delete the files of old runs. Give `older_than_days`, `budget_gb` or both."""
        if body.get("older_than_days") is None and body.get("budget_gb") is None:
            raise Invalid("older_than_days: required, unless budget_gb is given")
        await retention.make_room_to_work()
        await asyncio.to_thread(catalog.catch_up)
        return await retention.clear(validate(GcRequest, body))

    return routes


def _read_request(body: _Fields, run_id: str | None) -> tuple[TrainRequested, list[str]]:
    """The request, and notes on what was assumed or ignored."""
    fields = dict(body)
    _merge(fields, _pop_section(fields, "training_config"))
    notes = []
    if run_id is not None:
        _merge(fields, {"training_run_id": run_id})
        notes = _translate_trainer_config(fields)
    return validate(TrainRequested, fields), notes


def _translate_trainer_config(fields: _Fields) -> list[str]:
    """With `?run_id=`, the body is another trainer's config, in sections. Changes `fields`, and returns notes."""
    trainer = _pop_section(fields, "trainer")
    if "total_epochs" in trainer:
        _merge(fields, {"num_epochs": trainer.pop("total_epochs")})
    sections = [name for name in fields if isinstance(fields[name], dict) and name not in TrainRequested.model_fields]
    for name in sections:
        del fields[name]

    notes = []
    ignored = sections + [f"trainer.{name}" for name in trainer]
    if ignored:
        notes.append(f"These settings have no effect: {shorten(', '.join(ignored), 500)}.")
    if "environment" not in fields:
        fields["environment"] = _DEFAULT_ENVIRONMENT
        notes.append(f"The request named no environment, so the run uses {_DEFAULT_ENVIRONMENT}.")
    return notes


def _pop_section(fields: _Fields, name: str) -> _Fields:
    section = fields.pop(name, None)
    if not isinstance(section, dict | None):
        raise Invalid(f"{name}: must be a JSON object")
    return dict(section or {})


def _merge(fields: _Fields, more: _Fields) -> None:
    for name, value in more.items():
        if fields.get(name) not in (None, value):
            raise Invalid(f"{shorten(name, 60)}: given twice, with different values")
        fields[name] = value


def _run_ref(run_id: str) -> RunRef:
    try:
        return validate(RunRef, {"run_id": run_id})
    except Invalid as error:
        raise NotFound(f"There is no run {shorten(run_id, 100)!r}.") from error
