"""What the dashboard reads beyond the public routes. These routes change with it, and are no part of the interface."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from math import ceil
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel
from sqlalchemy import Connection, func, or_, select

from evomesh import __version__
from evomesh.contracts.dashboard import MeshOverview, ServiceDown, WorkerInfo
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.events.topics import COORDINATOR, SERVICES
from evomesh.contracts.publications import LIST_PUBLICATIONS, Page, PublicationInfo
from evomesh.contracts.runs import BatchKind
from evomesh.contracts.service import GET_HEALTH, Health
from evomesh.core.errors import NotFound, Unavailable
from evomesh.core.redaction import Redactor
from evomesh.core.text import shorten
from evomesh.core.validation import StrictModel
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.service import Service
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.dashboard import episodes
from rl_coordinator.runs import lifecycle, views
from rl_coordinator.scheduling.placement import Placement
from rl_coordinator.tables import BatchRow, Run, batches, runs, trajectories
from rl_coordinator.trajectories.catalog import ENTRIES, Entry, TrajectoryCatalog, entries_of_batch

_MAX_PENDING_SHOWN = 12
_MAX_CURVE_POINTS = 500
_CURVE_METRICS = (
    "mean_reward",
    "success_rate",
    "heldout_loss",
    "validation_success_rate",
    "validation_mean_reward",
    "win_rate",
    "validation_win_rate",
    "preference_accuracy",
    "validation_preference_accuracy",
    "judge_score",
    "teacher_kl",
    "unfinished_reply_rate",
    "kl",
    "entropy",
    "loss",
    "validation_loss",
)


class PublicationList(BaseModel):
    publications: list[PublicationInfo]


class EpisodeList(BaseModel):
    episodes: list[episodes.EpisodeSummary]


class CurvePoint(BaseModel):
    kind: BatchKind
    step: int
    metrics: dict[str, float | None]


class Curves(BaseModel):
    episodes: int  # of the whole run
    batches: list[CurvePoint]


def router(
    service: Service, catalog: TrajectoryCatalog, placement: Placement, count_runners: Callable[[], int]
) -> APIRouter:
    routes = APIRouter(prefix="/internal/dashboard", tags=["internal"])

    async def health_of(name: str) -> Health | ServiceDown:
        if name == COORDINATOR:  # asked directly, so that it can say why the broker is down
            return Health.model_validate(await service.public_health())
        try:
            return await call_method(service.bus, GET_HEALTH, StrictModel(), timeout=4, service=name)
        except Unavailable as error:
            return ServiceDown(service=name, status="down", reason=service.redactor.clean(str(error)))

    @routes.get("/mesh")
    async def mesh_overview() -> MeshOverview:
        services = await asyncio.gather(*map(health_of, SERVICES))
        overview = MeshOverview(version=__version__, services=services, runners=count_runners())
        own_health = services[SERVICES.index(COORDINATOR)]
        if own_health.model_dump().get("database") == "connected":
            await service.database.run(partial(_add_work, overview, placement.devices(), service.redactor))
        return overview

    @routes.get("/request-schema")
    def request_schema() -> dict[str, Any]:
        """The form that starts a run takes its fields, defaults and help from this."""
        return TrainRequested.model_json_schema()

    @routes.get("/publications")
    async def list_publications(page: Annotated[Page, Query()]) -> PublicationList:
        return PublicationList(publications=await call_method(service.bus, LIST_PUBLICATIONS, page))

    @routes.get("/runs/{run_id}/curves")
    async def get_curves(run_id: str) -> Curves:
        return await service.database.run(partial(_curves, run_id))

    @routes.get("/runs/{run_id}/episodes")
    def list_episodes_of_batch(
        run_id: str, kind: BatchKind, step: Annotated[int, Query(ge=0, lt=2**31)]
    ) -> EpisodeList:
        run = service.database.wait(lambda sql: lifecycle.get(sql, run_id))
        return _episode_list(catalog.find(entries_of_batch(run, kind=kind, step=step)))

    @routes.get("/episodes")
    def list_newest_episodes(page: Annotated[Page, Query()]) -> EpisodeList:
        newest_first = ENTRIES.where(trajectories.c.number < page.before).order_by(trajectories.c.number.desc())
        return _episode_list(catalog.find(newest_first.limit(page.limit)))

    @routes.get("/episodes/{episode_id}")
    def get_episode(
        episode_id: str, run: Annotated[str | None, Query(pattern=r"^[^\x00]*$")] = None
    ) -> episodes.EpisodeReplay:
        found = next(catalog.find(ENTRIES.where(trajectories.c.id == episode_id.lower())), None)
        if found is None:
            raise NotFound(service.database.wait(partial(_why_missing, episode_id, run)))
        entry, episode = found
        batch_kind = (
            select(batches.c.kind).join(runs).where(runs.c.run_id == entry.run_id, batches.c.key == entry.shard)
        )
        return episodes.replay(episode, service.database.wait(lambda sql: sql.scalar(batch_kind)))

    return routes


def _episode_list(found: Iterable[tuple[Entry, Trajectory]]) -> EpisodeList:
    return EpisodeList(episodes=episodes.summaries(found))


def _why_missing(episode_id: str, run_id: str | None, sql: Connection) -> str:
    """An episode's id does not show its run, so only a link that names the run gets a sure answer."""
    cleared = select(runs.c.run_id).where(runs.c.files_left.is_not(None))
    if run_id and sql.scalar(cleared.filter_by(run_id=run_id)):
        return f"The episodes of run {run_id} were deleted, to make room."
    hint = " It may have been deleted with its run's files." if not run_id and sql.scalar(cleared.limit(1)) else ""
    return f"There is no episode {shorten(episode_id, 100)!r}.{hint}"


def _add_work(overview: MeshOverview, devices: dict[str, str], redactor: Redactor, sql: Connection) -> None:
    """Fill in the runs and the workers. `devices` has each connected worker's."""
    oldest_first = select(runs).order_by(runs.c.number)
    running = all_rows(sql, Run, oldest_first.filter_by(status="running"))
    pending = all_rows(sql, Run, oldest_first.filter_by(status="pending").limit(_MAX_PENDING_SHOWN))
    run_of_worker = {run.worker: run for run in running}
    shown = [*running, *pending][: len(run_of_worker) + _MAX_PENDING_SHOWN]

    overview.counts = lifecycle.counts(sql)
    overview.queue = [views.redacted_summary(run, redactor) for run in shown]
    overview.workers = []
    for name, device in sorted(devices.items()):
        run = run_of_worker.get(name)
        if run is None:
            overview.workers.append(WorkerInfo(name=name, device=device))
        else:
            overview.workers.append(WorkerInfo(name=name, device=run.device, run_id=run.run_id))


def _curves(run_id: str, sql: Connection) -> Curves:
    """A long run is thinned to every nth step, every nth validation, the best step and the last."""
    run = lifecycle.get(sql, run_id)
    validate_every = run.config.get("validate_every") or 1
    step_stride = max(ceil(run.step / _MAX_CURVE_POINTS), 1)
    validation_stride = validate_every * max(ceil(run.step / validate_every / _MAX_CURVE_POINTS), 1)
    best_step = (run.setup.best_step or 0) if run.setup else 0

    step = batches.c.step
    is_shown = or_(step.in_([run.step, best_step]), step % step_stride == 0, step % validation_stride == 0)
    query = select(batches).where(batches.c.run == run.number, is_shown).order_by(*lifecycle.BATCH_ORDER)
    points = []
    for batch in all_rows(sql, BatchRow, query):
        metrics = {name: batch.metrics.get(name) for name in _CURVE_METRICS}
        points.append(CurvePoint(kind=batch.kind, step=batch.step, metrics=metrics))
    episode_count = sql.scalar(select(func.sum(batches.c.episodes)).where(batches.c.run == run.number))
    return Curves(episodes=int(episode_count or 0), batches=points)
