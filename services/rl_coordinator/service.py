"""The coordinator: what users ask of it, whether by event, by NATS request or over HTTP."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

from nats.aio.client import Client
from sqlalchemy import select

from evomesh.contracts.events.payloads import (
    Gate,
    GeometryEvent,
    ModelDownloaded,
    TokenismGeometryEvent,
    TrainRequested,
    TrainStarted,
)
from evomesh.contracts.events.topics import CONTROLLER, COORDINATOR, PUBLISHER, WORKERS
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.publications import CompletedRunsQuery, PublicationFinished, SelectTrajectories
from evomesh.contracts.runs import GateRequest, JobsQuery, RunIds, RunRecord, RunRef, RunState
from evomesh.core.concurrency import Job
from evomesh.core.errors import Conflict, Unavailable
from evomesh.core.settings import Settings
from evomesh.core.validation import StrictModel, validate
from evomesh.infra.messaging.mailbox import Event, Transaction
from evomesh.infra.messaging.rpc import call
from evomesh.infra.metrics import age
from evomesh.infra.service import controller_routes
from evomesh.infra.service.process import degraded
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.supabase import connect_supabase
from evomesh.infra.verdicts import verdict
from rl_coordinator.api import environments, events, openai_attempts, openai_runs, publications, trajectories
from rl_coordinator.api import rollouts as rollout_routes
from rl_coordinator.api import runs as run_routes
from rl_coordinator.dashboard import data as dashboard
from rl_coordinator.dashboard.files import serve_files
from rl_coordinator.pmoves import sessions
from rl_coordinator.pmoves.supabase_recorder import Recorder
from rl_coordinator.rollouts.manager import RolloutManager
from rl_coordinator.runs import lifecycle, views
from rl_coordinator.runs.retention import Retention
from rl_coordinator.runs.task_sets import TaskSets
from rl_coordinator.scheduling.dispatcher import Dispatcher
from rl_coordinator.tables import TIMERS, Run
from rl_coordinator.tables import runs as table
from rl_coordinator.trajectories.catalog import TrajectoryCatalog
from rl_coordinator.trajectories.selections import Selections
from rl_coordinator.webhook import Webhook

log = logging.getLogger(__name__)

_PLAN_SECONDS = 60  # a worker may have to download a tokenizer


class Coordinator(Service):
    def __init__(self, settings: Settings) -> None:
        super().__init__(COORDINATOR, settings, Path(__file__).parent / "migrations", TIMERS)
        self.artifacts = Artifacts.of(settings)
        self._desk: RolloutManager = RolloutManager(self, on_free_run=lambda: self._dispatcher.offers.wake())
        self._dispatcher = Dispatcher(self, self.artifacts, self._desk.present)
        self._hub = "unknown" if settings.publishes_to_hub else "disabled"
        supabase = connect_supabase(settings)
        self.catalogue = TrajectoryCatalog(self.database, self.artifacts, supabase, self.redactor)
        self._recorder = Recorder(self, self.catalogue, supabase) if supabase else None
        self._webhook = Webhook(self)
        selections = Selections(self.catalogue)
        self.periodic(partial(asyncio.to_thread, self.catalogue.catch_up), every=2)
        self.retention = Retention(self, self.artifacts)
        self.jobs.append(self.retention.keep_reserve)
        if settings.disk_budget_gb:
            self.periodic(self.retention.keep_budget, every=1)
        self.periodic(self._ask_about_hub, every=2)

        self.on(TrainRequested, self._on_requested)
        self.on(TrainStarted, self._on_started)
        self.on(GeometryEvent, sessions.add_event)
        self.on(TokenismGeometryEvent, sessions.add_event)
        self.on(ModelDownloaded, lambda _, event: log.info("Model %r was downloaded elsewhere", event.payload.model_id))
        self.rpc.add("select", SelectTrajectories, selections.select)
        self.rpc.add("settle", PublicationFinished, selections.settle)
        self.rpc.add(
            "completions",
            CompletedRunsQuery,
            lambda asked: self.database.run(partial(lifecycle.to_publish, asked=asked)),
        )
        self.rpc.add("start", TrainRequested, self.start_run)
        self.rpc.add("status", RunRef, self.status)
        self.rpc.add("jobs", JobsQuery, self.list_runs)
        self.rpc.add("cancel", RunRef, self.cancel)
        self.rpc.add("record", RunRef, self._record)
        self.rpc.add("verdict", GateRequest, self._verdict)
        self.rpc.add("release", RunIds, self._release)
        self.api.include_router(controller_routes.router(partial(call, self.bus, CONTROLLER)))
        self.api.include_router(run_routes.router(self))
        task_sets = TaskSets(self.database, self.artifacts)
        self.api.include_router(environments.router(self.bus, task_sets, self._desk.runners_of))
        self.api.include_router(rollout_routes.router(self.database, self._desk, self.redactor))
        self.api.include_router(openai_attempts.router(self, self._desk))
        self.api.include_router(openai_runs.router(self, self._dispatcher.placement.idle_addresses))
        self.api.include_router(events.router(self))
        self.api.include_router(trajectories.router(self))
        self.api.include_router(publications.router(self))

        self.api.include_router(dashboard.router(self, self.catalogue, self._dispatcher.placement, self._desk.runners))
        serve_files(self.api)

        self._runs = self.metrics.gauge("runs", "Runs in each state.", status=get_args(RunState))
        self._queue_age = self.metrics.gauge("queue_age_seconds", "How long the oldest pending run has waited.")
        self.metrics.before_scrape.append(self._count_runs)
        self.metrics.reading("workers", "Workers heard from lately.", self._dispatcher.placement.count)
        pmoves = partial(self.metrics.reading, prefix="agentgym")
        pmoves("up", "1 while the coordinator runs.", lambda: 1)
        pmoves("nats_connected", "1 while the broker is usable.", lambda: self.bus.problem is None)
        pmoves("supabase_connected", "1 while Supabase takes the record.", self.supabase_connected)
        pmoves("hf_configured", "1 if publications go to the Hub.", lambda: self._hub != "disabled")

    async def prepare(self, client: Client) -> Sequence[Job]:
        jobs = [*await super().prepare(client), *await self._webhook.prepare(client)]
        return [*jobs, *(await self._recorder.prepare(client) if self._recorder else [])]

    def supabase_connected(self) -> bool:
        return bool(self._recorder and not self._recorder.problem)

    def _on_requested(self, tx: Transaction, event: Event[TrainRequested]) -> None:
        self._accept(tx, event.payload, event.origin)

    def _on_started(self, tx: Transaction, event: Event[TrainStarted]) -> None:
        started = event.payload
        if self.settings.started_is_request and lifecycle.find(tx.sql, started.training_run_id) is None:
            known = {key: value for key, value in started.as_sent().items() if key in TrainRequested.model_fields}
            self._accept(tx, validate(TrainRequested, known), event.origin)

    def _accept(self, tx: Transaction, request: TrainRequested, origin: Origin, notes: Sequence[str] = ()) -> Run:
        tx.after_commit(self._dispatcher.offers.wake)
        return lifecycle.accept(tx, request, origin, self.settings, notes)

    async def start_run(self, request: TrainRequested, notes: Sequence[str] = ()) -> dict[str, Any]:
        return views.accepted(await self.mailbox.transact(lambda tx: self._accept(tx, request, Origin(), notes)))

    async def plan_run(self, request: TrainRequested) -> Any:
        query = await self.database.run(partial(lifecycle.plan_query, request=request, settings=self.settings))
        return await call(self.bus, WORKERS, "plan", query, timeout=_PLAN_SECONDS)

    async def status(self, ref: RunRef) -> dict[str, Any]:
        run = await self.database.run(lambda sql: lifecycle.get(sql, ref.run_id))
        publication = None
        if run.status == "completed" and run.config["publish"] != "none":
            publication = {"status": "unknown", "reason": f"The {PUBLISHER} does not answer.", "event": None}
            with suppress(Unavailable):
                publication = await call(self.bus, PUBLISHER, "publication", ref, timeout=2)
        return views.redacted(views.row(run), self.redactor) | {
            "plan": run.plan,
            "result": run.result,
            "breakdown": self.redactor.clean(run.breakdown),
            "publication": publication,
        }

    async def list_runs(self, query: JobsQuery) -> dict[str, Any]:
        newest = select(table).order_by(table.c.number.desc()).limit(query.limit)
        wanted = newest.where(table.c.status == query.status) if query.status else newest
        wanted = wanted if query.before is None else wanted.where(table.c.number < query.before)
        jobs = await self.database.run(
            lambda sql: [views.redacted(views.row(run), self.redactor) for run in sql.execute(wanted)]
        )
        return {"jobs": jobs, "count": len(jobs)}

    async def cancel(self, ref: RunRef) -> dict[str, Any]:
        run = await self.mailbox.transact(lambda tx: lifecycle.cancel(tx, ref.run_id))
        self._dispatcher.janitor.wake()
        return {"run_id": run.run_id, "status": run.status}

    async def _record(self, ref: RunRef) -> RunRecord:
        return await self.database.run(lambda sql: views.record(sql, lifecycle.get(sql, ref.run_id)))

    async def _verdict(self, match: GateRequest) -> Gate:
        run = await self._record(RunRef(run_id=match.run_id))
        rival = await self._record(RunRef(run_id=match.rival)) if match.rival else None
        if any(one.status != "completed" for one in (run, rival or run)):
            raise Conflict("Only completed runs can be judged.")
        for weights in filter(None, [(run.result or {}).get("model_key"), run.checkpoint]):
            await asyncio.to_thread(self.artifacts.verify, weights)
        return await asyncio.to_thread(verdict, self.artifacts, run, match.level, rival, match.metric, match.rival_name)

    async def _release(self, release: RunIds) -> None:
        await self.mailbox.transact(lambda tx: lifecycle.release(tx, release.run_ids))
        self._dispatcher.janitor.wake()

    async def health(self) -> dict[str, Any]:
        workers = self._dispatcher.placement.count()
        supabase = ("connected" if self.supabase_connected() else "disconnected") if self._recorder else "disabled"
        return degraded(
            await super().health() | {"workers": workers, "supabase": supabase, "huggingface": self._hub},
            None if workers else "No worker is connected, so runs wait.",
            self._recorder.problem if self._recorder else None,
            self._webhook.problem,
            self._desk.queue.problem,
            self._dispatcher.store.problem,
            self.retention.problem,
            f"The Hub is out of reach: see the {PUBLISHER}'s /healthz." if self._hub == "disconnected" else None,
        )

    async def _ask_about_hub(self) -> None:
        self._hub = await call(self.bus, PUBLISHER, "hub", StrictModel(), timeout=2)

    async def _count_runs(self) -> None:
        for status, count in (await self.database.run(lifecycle.counts)).items():
            self._runs.labels(status).set(count)
        oldest = select(table.c.created_at).filter_by(status="pending").order_by(table.c.number).limit(1)
        self._queue_age.set(age(await self.database.run(lambda sql: sql.scalar(oldest))))
