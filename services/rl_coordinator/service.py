"""The coordinator: what users ask of it, whether by event, by NATS request or over HTTP."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from prometheus_client import Gauge
from sqlalchemy import func, select

from evomesh.errors import Unavailable
from evomesh.events.payloads import TrainRequested, TrainStarted
from evomesh.events.topics import COORDINATOR, PUBLISHER
from evomesh.events.wire import Origin
from evomesh.messaging.mailbox import Event, Transaction
from evomesh.messaging.rpc import call
from evomesh.runs import JobsQuery, RunRecord, RunRef, RunState
from evomesh.runtime.service import Service
from evomesh.settings import Settings
from evomesh.validation import validate
from rl_coordinator import event_routes, run_routes, runs, views
from rl_coordinator.dispatcher import Dispatcher
from rl_coordinator.tables import Run
from rl_coordinator.tables import runs as table


class Coordinator(Service):
    def __init__(self, settings: Settings) -> None:
        super().__init__(COORDINATOR, settings, Path(__file__).parent / "migrations")
        self._dispatcher = Dispatcher(self)

        self.on(TrainRequested, self._on_requested)
        self.on(TrainStarted, self._on_started)
        self.responder.add("start", TrainRequested, self.start_run)
        self.responder.add("status", RunRef, self.status)
        self.responder.add("jobs", JobsQuery, self.list_runs)
        self.responder.add("cancel", RunRef, self.cancel)
        self.responder.add("record", RunRef, self._record)
        self.api.include_router(run_routes.router(self))
        self.api.include_router(event_routes.router(self))

        self._runs = Gauge("evomesh_runs", "Runs in each state.", ["status"], registry=self.metrics)
        self.before_scrape.append(self._count_runs)
        self.gauge("evomesh_workers", "Workers heard from lately.", self._dispatcher.workers)
        self.gauge("agentgym_up", "1 while the coordinator runs.", lambda: 1)
        self.gauge("agentgym_nats_connected", "1 while the broker is usable.", lambda: self.bus.problem is None)
        self.gauge("agentgym_supabase_connected", "0: nothing is recorded in Supabase.", lambda: 0)
        self.gauge("agentgym_hf_configured", "0: publications go to a local folder.", lambda: 0)

    def _on_requested(self, tx: Transaction, event: Event[TrainRequested]) -> None:
        self._accept(tx, event.payload, event.origin)

    def _on_started(self, tx: Transaction, event: Event[TrainStarted]) -> None:
        started = event.payload
        if self.settings.started_is_request and runs.find(tx.sql, started.training_run_id) is None:
            known = {key: value for key, value in started.as_sent().items() if key in TrainRequested.model_fields}
            self._accept(tx, validate(TrainRequested, known), event.origin)

    def _accept(self, tx: Transaction, request: TrainRequested, origin: Origin, notes: Sequence[str] = ()) -> Run:
        tx.after_commit(self._dispatcher.offers.wake)
        return runs.accept(tx, request, origin, self.settings.base_model, notes)

    async def start_run(self, request: TrainRequested, notes: Sequence[str] = ()) -> dict[str, Any]:
        return views.accepted(await self.mailbox.transact(lambda tx: self._accept(tx, request, Origin(), notes)))

    async def status(self, ref: RunRef) -> dict[str, Any]:
        run = await self.database.run(lambda sql: runs.get(sql, ref.run_id))
        publication = None
        if run.status == "completed" and run.config["publish"] != "none":
            publication = {"status": "unknown", "reason": f"The {PUBLISHER} does not answer.", "event": None}
            with suppress(Unavailable):
                publication = await call(self.bus, PUBLISHER, "publication", ref, timeout=2)
        return views.row(run) | {"result": run.result, "publication": publication}

    async def list_runs(self, query: JobsQuery) -> dict[str, Any]:
        newest = select(table).order_by(table.c.number.desc()).limit(query.limit)
        wanted = newest.where(table.c.status == query.status) if query.status else newest
        jobs = await self.database.run(lambda sql: [views.row(run) for run in sql.execute(wanted)])
        return {"jobs": jobs, "count": len(jobs)}

    async def cancel(self, ref: RunRef) -> dict[str, Any]:
        run = await self.mailbox.transact(lambda tx: runs.cancel(tx, ref.run_id))
        self._dispatcher.janitor.wake()
        return {"run_id": run.run_id, "status": run.status}

    async def _record(self, ref: RunRef) -> RunRecord:
        return views.record(await self.database.run(lambda sql: runs.get(sql, ref.run_id)))

    async def health(self) -> dict[str, Any]:
        workers = self._dispatcher.workers()
        health = await super().health() | {"workers": workers, "supabase": "disabled", "huggingface": "disabled"}
        if health["status"] == "ok" and not workers:
            return health | {"status": "degraded", "reason": "No worker is connected, so runs wait."}
        return health

    async def _count_runs(self) -> None:
        counts = select(table.c.status, func.count()).group_by(table.c.status)
        found = dict(await self.database.run(lambda sql: sql.execute(counts).all()))
        for status in get_args(RunState):
            self._runs.labels(status).set(found.get(status, 0))
