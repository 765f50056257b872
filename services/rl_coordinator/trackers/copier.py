"""Copying runs to a tracker, behind the runs and from the database. So an outage of any length loses nothing."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection, delete, select

from evomesh.contracts.runs import FINAL_STATES
from evomesh.core.concurrency import in_thread
from evomesh.core.errors import Unavailable
from evomesh.core.extras import require_extra
from evomesh.core.hosts import dashboard_link
from evomesh.core.settings import Settings, TrackerName
from evomesh.core.text import shorten
from evomesh.infra.service.service import Service
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.runs import configs, scores, views
from rl_coordinator.tables import BatchRow, Run, batches, runs, tracked_runs
from rl_coordinator.trackers.base import Point, RunLog, TrackedRun, Tracker
from rl_coordinator.trackers.to_mlflow import Mlflow
from rl_coordinator.trackers.to_tensorboard import TensorBoard
from rl_coordinator.trackers.to_wandb import Wandb

log = logging.getLogger(__name__)

# Each name is also that of its package, and of its extra.
_TRACKERS: Mapping[TrackerName, Callable[[Settings], Tracker]] = {
    "mlflow": Mlflow,
    "wandb": Wandb,
    "tensorboard": TensorBoard,
}
_RUNS_AT_A_TIME = 200
_RETRY_SECONDS = 5


@dataclass
class _Copy:
    log: RunLog
    step: int = 0  # the last that it has


class Copier:
    def __init__(self, service: Service, name: TrackerName) -> None:
        require_extra(name, extra=name, purpose=f"The tracker {name}")
        self._name = name
        self._tracker = _TRACKERS[name](service.settings)
        self._service = service
        self._database = service.database
        self._copies: dict[int, _Copy] = {}  # by the run's number
        self._last_failed = 0  # the runs after it go first, so that one which is refused holds up no other
        self.problem: str | None = None
        service.periodic(self._catch_up, every=1)

    async def _catch_up(self) -> None:
        for run in await self._database.run(self._waiting_runs):
            try:
                await self._copy(run)
            except Unavailable:  # our own database
                raise
            except Exception as error:  # noqa: BLE001 (each library has errors of its own)
                self._copies.pop(run.number, None)
                self._last_failed = run.number
                self._report(error)
                await asyncio.sleep(_RETRY_SECONDS)
                return
        self.problem = None

    def _waiting_runs(self, sql: Connection) -> list[Run]:
        """A run is copied once its settings are decided."""
        query = (
            select(runs)
            .join(tracked_runs)
            .where(tracked_runs.c.tracker == self._name)
            .where(runs.c.status.in_(FINAL_STATES) | (runs.c.given.is_(None) & (runs.c.status == "running")))
            .order_by(runs.c.number <= self._last_failed, runs.c.number)
        )
        return all_rows(sql, Run, query.limit(_RUNS_AT_A_TIME))

    async def _copy(self, run: Run) -> None:
        if run.number not in self._copies:
            self._copies[run.number] = _Copy(await in_thread(partial(self._tracker.open, self._describe(run))))
        copy = self._copies[run.number]
        points = await self._database.run(partial(_steps_after, run, copy.step))
        if points:
            await in_thread(partial(copy.log.add, points))
            copy.step = points[-1].step
        if run.completed_at:
            final = {f"test/{name}": value for name, value in scores.final_metrics(run).items()}
            await in_thread(partial(copy.log.end, self._describe(run), Point(run.step, run.completed_at, final)))
            del self._copies[run.number]
            done = delete(tracked_runs).filter_by(tracker=self._name, run=run.number)
            await self._database.run(lambda sql: sql.execute(done))

    def _describe(self, run: Run) -> TrackedRun:
        settings = self._service.settings
        redactor = self._service.redactor
        config = configs.stored_config(run)
        shown = views.redacted_summary(run, redactor).config
        shown["base_revision"] = run.revision
        shown["task_versions"] = {**views.task_versions(run)} or None
        return TrackedRun(
            uuid=run.id,
            run_id=run.run_id,
            environment=config.environment,
            population_id=config.population_id,
            settings={name: value for name, value in shown.items() if value is not None},
            link=dashboard_link(settings.dashboard_url or settings.url, "runs", run.run_id),
            status=run.status,
            created_at=run.created_at,
            error=redactor.clean(run.error_message),
        )

    def _report(self, error: Exception) -> None:
        cause = shorten(self._service.redactor.clean(f"{type(error).__name__}: {error}"), 300)
        problem = f"Runs wait to be copied to {self._name}. {cause}"
        if self.problem is None:
            log.warning("%s", problem)
        self.problem = problem


def _steps_after(run: Run, step: int, sql: Connection) -> list[Point]:
    query = select(batches).filter_by(run=run.number, kind="step").where(batches.c.step > step).order_by(batches.c.step)
    return [
        Point(batch.step, batch.stored_at or run.created_at, batch.metrics) for batch in all_rows(sql, BatchRow, query)
    ]
