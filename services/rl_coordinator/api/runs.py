"""The routes for runs, in the forms that PMOVES's callers use."""

import asyncio
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter

from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.runs import GcRequest, JobsQuery, RunRef
from evomesh.core.errors import Invalid, NotFound
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.infra.service.bodies import Body, described

if TYPE_CHECKING:
    from rl_coordinator.service import Coordinator

_DEFAULT_ENVIRONMENT = "fetch"


def router(coordinator: "Coordinator") -> APIRouter:
    routes = APIRouter(prefix="/agentgym")

    @routes.post("/train/start", openapi_extra=described(TrainRequested))
    async def start(body: Body, run_id: str | None = None) -> Any:
        """Start a run. The body has the fields of `train.requested`, which may also stand under `training_config`."""
        return await coordinator.start_run(*read_start(body, run_id))

    @routes.post("/train/plan", openapi_extra=described(TrainRequested))
    async def plan(body: Body) -> Any:
        """The plan that a run with this request would get, from a worker. Nothing is started."""
        return await coordinator.plan_run(read_start(body, None)[0])

    @routes.get("/train/status/{run_id:path}")
    async def status(run_id: str) -> Any:
        return await coordinator.status(_ref(run_id))

    @routes.get("/train/jobs")
    async def jobs(status: str | None = None, limit: int = 50, before: int | None = None) -> Any:
        """The newest runs first."""
        return await coordinator.list_runs(
            validate(JobsQuery, {"status": status or None, "limit": limit, "before": before})
        )

    @routes.post("/train/cancel/{run_id:path}")
    async def cancel(run_id: str) -> Any:
        return await coordinator.cancel(_ref(run_id))

    @routes.post("/gc", openapi_extra=described(GcRequest))
    async def gc(body: Body) -> Any:
        """Delete the files of old runs. Give `older_than_days`, `budget_gb` or both."""
        if body.get("older_than_days") is None and body.get("budget_gb") is None:
            raise Invalid("older_than_days: required, unless budget_gb is given")
        await coordinator.retention.make_room_to_work()
        await asyncio.to_thread(coordinator.catalogue.catch_up)
        return await coordinator.retention.clear(validate(GcRequest, body))

    return routes


def read_start(body: dict[str, Any], run_id: str | None) -> tuple[TrainRequested, list[str]]:
    """The request, and notes on what was assumed or left out."""
    fields, notes = dict(body), []
    _merge(fields, _section(fields, "training_config"))
    if run_id is not None:
        _merge(fields, {"training_run_id": run_id})
        trainer = _section(fields, "trainer")
        if "total_epochs" in trainer:
            _merge(fields, {"num_epochs": trainer.pop("total_epochs")})
        # In this form the body is another trainer's configuration, which comes in sections.
        sections = [key for key in fields if isinstance(fields[key], dict) and key not in TrainRequested.model_fields]
        fields = {key: value for key, value in fields.items() if key not in sections}
        if ignored := [*sections, *(f"trainer.{key}" for key in trainer)]:
            notes.append(f"These settings have no effect: {shorten(', '.join(ignored), 500)}.")
        if "environment" not in fields:
            fields["environment"] = _DEFAULT_ENVIRONMENT
            notes.append(f"The request named no environment, so the run uses {_DEFAULT_ENVIRONMENT}.")
    return validate(TrainRequested, fields), notes


def _section(fields: dict[str, Any], key: str) -> dict[str, Any]:
    section = fields.pop(key, None)
    if not isinstance(section, dict | None):
        raise Invalid(f"{key}: must be a JSON object")
    return dict(section or {})


def _merge(fields: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if fields.get(key) not in (None, value):
            raise Invalid(f"{shorten(key, 60)}: given twice, with different values")
        fields[key] = value


def _ref(run_id: str) -> RunRef:
    try:
        return validate(RunRef, {"run_id": run_id})
    except Invalid as error:
        raise NotFound(f"There is no run {shorten(run_id, 100)!r}.") from error
