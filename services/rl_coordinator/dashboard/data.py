"""What the dashboard shows beyond the public routes. These change with it, and are no part of the interface."""

import asyncio
from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic_core import to_json
from sqlalchemy import Connection, func, or_, select

from evomesh import __version__
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.events.topics import COORDINATOR, PUBLISHER, SERVICES
from evomesh.contracts.publications import Page
from evomesh.contracts.runs import BatchKind
from evomesh.core.errors import NotFound, Unavailable
from evomesh.core.redaction import Redactor
from evomesh.core.text import shorten
from evomesh.core.validation import StrictModel
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.service import Service
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.dashboard import episodes
from rl_coordinator.runs import lifecycle, views
from rl_coordinator.scheduling.placement import Placement
from rl_coordinator.tables import Run, batches, trajectories
from rl_coordinator.tables import runs as table
from rl_coordinator.trajectories.catalog import ENTRIES, TrajectoryCatalog

_Page = Annotated[Page, Query()]

_QUEUE_SHOWN, _MOST_POINTS = 12, 500
_CURVES = (
    "mean_reward",
    "success_rate",
    "heldout_loss",
    "validation_success_rate",
    "validation_mean_reward",
    "unfinished_reply_rate",
    "kl",
    "entropy",
    "loss",
    "validation_loss",
)


def router(
    coordinator: Service, catalogue: TrajectoryCatalog, placement: Placement, runners: Callable[[], int]
) -> APIRouter:
    routes = APIRouter(prefix="/internal/dashboard", tags=["internal"])

    async def health_of(service: str) -> Any:
        if service == COORDINATOR:  # it can say why the broker is down
            return await coordinator.public_health()
        try:
            return await call(coordinator.bus, service, "health", StrictModel(), timeout=4)
        except Unavailable as error:
            return {"service": service, "status": "down", "reason": coordinator.redactor.clean(str(error))}

    @routes.get("/mesh")
    async def mesh() -> Any:
        services = await asyncio.gather(*map(health_of, SERVICES))
        work: dict[str, Any] = {}
        if services[0].get("database") == "connected":
            work = await coordinator.database.run(partial(_work, placement.devices(), coordinator.redactor))
        return work | {"version": __version__, "services": services, "runners": runners()}

    @routes.get("/request-schema")
    def request_schema() -> Any:
        return TrainRequested.model_json_schema()

    @routes.get("/publications")
    async def publications(page: _Page) -> Any:
        return {"publications": await call(coordinator.bus, PUBLISHER, "publications", page)}

    @routes.get("/runs/{run_id}/curves")
    async def curves(run_id: str) -> Any:
        return await coordinator.database.run(partial(_curves, run_id))

    @routes.get("/runs/{run_id}/episodes")
    def of_a_batch(run_id: str, kind: BatchKind, step: Annotated[int, Query(ge=0, lt=2**31)]) -> Response:
        run = catalogue.database.wait(lambda sql: lifecycle.get(sql, run_id))
        if run.files_left:
            raise NotFound("The run's episodes were deleted, to make room.")
        catalogue.catch_up()
        shard = select(batches.c.key).filter_by(run=run.number, kind=kind, step=step).scalar_subquery()
        entries = catalogue.entries(ENTRIES.where(trajectories.c.shard == shard).order_by(trajectories.c.position))
        return _json({"episodes": [episodes.summary(one) for _, one in catalogue.load(entries)]})

    @routes.get("/episodes")
    def newest(page: _Page) -> Response:
        catalogue.catch_up()
        older = ENTRIES.where(trajectories.c.number < page.before)
        found = catalogue.load(catalogue.entries(older.order_by(trajectories.c.number.desc()).limit(page.limit)))
        return _json({"episodes": [episodes.summary(one) | {"number": entry.number} for entry, one in found]})

    @routes.get("/episodes/{episode_id}")
    def episode(episode_id: str) -> Response:
        catalogue.catch_up()
        for entry, one in catalogue.load(catalogue.entries(ENTRIES.where(trajectories.c.id == episode_id.lower()))):
            played = (
                select(batches.c.kind).join(table).where(table.c.run_id == entry.run_id, batches.c.key == entry.shard)
            )
            return _json(episodes.replay(one, next((row.kind for row in catalogue.entries(played)), None)))
        raise NotFound(f"There is no episode {shorten(episode_id, 100)!r}.")

    return routes


def _json(document: object) -> Response:
    return Response(to_json(document, inf_nan_mode="null"), media_type="application/json")


def _work(devices: dict[str, str], redactor: Redactor, sql: Connection) -> dict[str, Any]:
    oldest = select(table).order_by(table.c.number)
    running = all_rows(sql, Run, oldest.filter_by(status="running"))
    pending = all_rows(sql, Run, oldest.filter_by(status="pending").limit(_QUEUE_SHOWN))
    held = {run.worker: {"device": run.device, "run_id": run.run_id} for run in running}
    return {
        "counts": lifecycle.counts(sql),
        "queue": [views.redacted_summary(run, redactor) for run in (*running, *pending)[: len(held) + _QUEUE_SHOWN]],
        "workers": [{"name": name, "device": devices[name]} | held.get(name, {}) for name in sorted(devices)],
    }


def _curves(run_id: str, sql: Connection) -> dict[str, Any]:
    """Of a long run, only every nth step, every nth of those that have a validation, and the best."""
    run, one = lifecycle.get(sql, run_id), batches.c
    every = run.config.get("validate_every") or 1
    strides = (unit * max(ceil(run.step / unit / _MOST_POINTS), 1) for unit in (1, every))
    best_step = views.summary(run).best_step or 0
    wanted = or_(one.step.in_([run.step, best_step]), *(one.step % stride == 0 for stride in strides))
    shown = select(batches).where(one.run == run.number, wanted)
    return {
        "episodes": int(sql.scalar(select(func.sum(one.episodes)).where(one.run == run.number)) or 0),
        "batches": [
            {"kind": row.kind, "step": row.step, "metrics": {name: row.metrics.get(name) for name in _CURVES}}
            for row in sql.execute(shown.order_by(one.step, one.kind == "final"))
        ],
    }
