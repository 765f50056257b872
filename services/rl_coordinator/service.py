"""The coordinator. It accepts runs, leases them to workers, keeps their trajectories, and serves the HTTP API."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

from nats.aio.client import Client
from sqlalchemy import select

from evomesh.contracts.events.payloads import TrainRequested, TrainStarted
from evomesh.contracts.events.topics import COORDINATOR, PUBLISHER
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.publications import FINISH_PUBLICATION, GET_HUB_STATE, SELECT_TRAJECTORIES
from evomesh.contracts.runs import RunState
from evomesh.core.concurrency import AsyncFunction
from evomesh.core.errors import Unavailable
from evomesh.core.settings import Settings
from evomesh.core.validation import StrictModel, validate
from evomesh.infra.messaging.mailbox import Event, Transaction
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.metrics import age
from evomesh.infra.service.controller_routes import controller_router
from evomesh.infra.service.process import degraded
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.supabase import connect_supabase
from rl_coordinator.api import environments, events, openai_attempts, openai_runs, publications, traffic, trajectories
from rl_coordinator.api import rollouts as rollout_routes
from rl_coordinator.api import runs as run_routes
from rl_coordinator.champion_push import ChampionPush
from rl_coordinator.dashboard import routes as dashboard
from rl_coordinator.dashboard.files import serve_files
from rl_coordinator.pmoves.integration import Pmoves, PmovesTrajectories
from rl_coordinator.rollouts.manager import RolloutManager
from rl_coordinator.runs import lifecycle
from rl_coordinator.runs.manager import RunManager
from rl_coordinator.runs.retention import Retention
from rl_coordinator.runs.task_sets import TaskSets, require_versions
from rl_coordinator.scheduling.attempts import Dispatcher
from rl_coordinator.scheduling.recovery import Recovery
from rl_coordinator.tables import TIMERS, Run, runs
from rl_coordinator.trackers.copier import Copier
from rl_coordinator.traffic.manager import TrafficManager
from rl_coordinator.trajectories.catalog import TrajectoryCatalog
from rl_coordinator.trajectories.selections import Selections
from rl_coordinator.webhook import Webhook


class Coordinator(Service):
    def __init__(self, settings: Settings) -> None:
        super().__init__(COORDINATOR, settings, Path(__file__).parent / "migrations", TIMERS)
        self.artifacts = Artifacts.of(settings)

        # Each part registers its own requests and periodic tasks.
        self._rollouts: RolloutManager = RolloutManager(self, on_free_run=self._wake_workers)
        self._dispatcher: Dispatcher = Dispatcher(
            self, self.artifacts, self._rollouts.agents_with_runners, on_unfit=lambda: self._recovery.watchdog.wake()
        )
        self._recovery: Recovery = Recovery(self, self.artifacts, self._dispatcher)
        self._runs = RunManager(self, self.artifacts, self._accept, self._dispatcher.garbage_collection.wake)
        self._retention = Retention(self, self.artifacts)
        self._webhook = Webhook(self)
        self._trackers = [Copier(self, name) for name in dict.fromkeys(settings.trackers)]
        self._champion_push = ChampionPush(self, self.artifacts)

        self._traffic = TrafficManager(
            self, self.artifacts, self._wake_workers, self._dispatcher.garbage_collection.wake
        )

        self._supabase = connect_supabase(settings)
        external_trajectories = PmovesTrajectories(self.database, self._supabase)
        self._catalog = TrajectoryCatalog(self.database, self.artifacts, self.redactor, external_trajectories)
        self._pmoves = Pmoves(self, self._catalog, self._supabase, hub_enabled=lambda: self._hub_state != "disabled")
        self.periodic(partial(asyncio.to_thread, self._catalog.catch_up), every=2)
        selections = Selections(self._catalog)
        self.rpc.handle(SELECT_TRAJECTORIES, selections.select)
        self.rpc.handle(FINISH_PUBLICATION, selections.finish)

        self._hub_state = "unknown" if settings.publishes_to_hub else "disabled"
        self.periodic(self._refresh_hub_state, every=2)

        self.on(TrainRequested, self._on_train_requested)
        self.on(TrainStarted, self._on_train_started)

        self._add_routes()
        self._add_metrics()

    def _on_train_requested(self, tx: Transaction, event: Event[TrainRequested]) -> None:
        self._accept(tx, event.payload, event.origin)

    def _on_train_started(self, tx: Transaction, event: Event[TrainStarted]) -> None:
        """PMOVES asks for a run with this event. For a run that exists, it is our own announcement."""
        started = event.payload
        if self.settings.started_is_request and lifecycle.find(tx.sql, started.training_run_id) is None:
            fields = {name: value for name, value in started.as_sent().items() if name in TrainRequested.model_fields}
            self._accept(tx, validate(TrainRequested, fields), event.origin)

    def _accept(self, tx: Transaction, request: TrainRequested, origin: Origin, notes: Sequence[str] = ()) -> Run:
        run = lifecycle.accept(tx, request, origin, self.settings, notes)
        if run.status == "pending":
            require_versions(tx.sql, self.artifacts, request.task_versions or {})
        tx.after_commit(self._wake_workers)
        tx.after_commit(self._traffic.collecting.wake)
        return run

    def _wake_workers(self) -> None:
        self._dispatcher.offers.wake()

    def _add_routes(self) -> None:
        placement = self._dispatcher.placement
        task_sets = TaskSets(self.database, self.artifacts)
        routers = [
            controller_router(partial(call_method, self.bus)),
            run_routes.router(self._runs, self._retention, self._catalog),
            environments.router(self.bus, task_sets, self._rollouts.count_runners_of),
            rollout_routes.router(self.database, self._rollouts, self.redactor),
            openai_attempts.router(self, self._rollouts),
            openai_runs.router(self, self._traffic.recorder),
            traffic.router(self._traffic),
            events.router(self.bus, self.mailbox),
            trajectories.router(self._catalog, self.settings, self._supabase),
            publications.router(self.bus, self.database),
            dashboard.router(self, self._catalog, placement, self._rollouts.count_runners),
        ]
        for router in routers:
            self.api.include_router(router)
        serve_files(self.api)

    def _add_metrics(self) -> None:
        run_counts = self.metrics.gauge("runs", "Runs in each state.", status=get_args(RunState))
        queue_age = self.metrics.gauge("queue_age_seconds", "How long the oldest pending run has waited.")

        async def count_runs() -> None:
            counts = await self.database.run(lifecycle.counts)
            for status, count in counts.items():
                run_counts.labels(status).set(count)
            oldest_pending = select(runs.c.created_at).filter_by(status="pending").order_by(runs.c.number).limit(1)
            waiting_since = await self.database.run(lambda sql: sql.scalar(oldest_pending))
            queue_age.set(age(waiting_since))

        self.metrics.before_scrape.append(count_runs)
        self.metrics.callback_gauge("workers", "Workers heard from lately.", self._dispatcher.placement.count)

    async def prepare(self, client: Client) -> Sequence[AsyncFunction]:
        jobs = list(await super().prepare(client))
        jobs += await self._webhook.prepare(client)
        jobs += await self._pmoves.prepare(client)
        return jobs

    async def stop(self) -> None:
        with suppress(Unavailable):
            await self._traffic.recorder.flush()

    async def health(self) -> dict[str, Any]:
        workers = self._dispatcher.placement.count()
        health = await super().health()
        return degraded(
            health | {"workers": workers, "supabase": self._pmoves.supabase_state, "huggingface": self._hub_state},
            None if workers else "No worker is connected, so runs wait.",
            self._pmoves.problem,
            self._webhook.outages.problem,
            *(tracker.problem for tracker in self._trackers),
            self._rollouts.queue.problem,
            self._dispatcher.store.problem,
            self._retention.problem,
            self._champion_push.problem,
            self._traffic.judge.problem,
            f"The Hub is out of reach: see the {PUBLISHER}'s /healthz." if self._hub_state == "disconnected" else None,
        )

    async def _refresh_hub_state(self) -> None:
        self._hub_state = await call_method(self.bus, GET_HUB_STATE, StrictModel(), timeout=2)
