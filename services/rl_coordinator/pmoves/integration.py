"""Connects the coordinator to PMOVES: its events, its Supabase, its metrics and its route."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

from nats.aio.client import Client

from evomesh.contracts.events.payloads import GeometryEvent, ModelDownloaded, TokenismGeometryEvent
from evomesh.contracts.trajectories import CoordinatorStats
from evomesh.core.concurrency import AsyncFunction
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.messaging.mailbox import Event, Transaction
from evomesh.infra.service.service import Service
from evomesh.infra.storage.database import Database
from evomesh.infra.storage.supabase import TRAJECTORIES, Supabase
from rl_coordinator.pmoves import sessions, supabase_rows
from rl_coordinator.pmoves.supabase_recorder import SupabaseRecorder
from rl_coordinator.trajectories.catalog import Entry, TrajectoryCatalog

log = logging.getLogger(__name__)


class PmovesTrajectories:
    """The catalog's `ExternalTrajectories`: sessions, and the rows that only Supabase holds."""

    def __init__(self, database: Database, supabase: Supabase | None) -> None:
        self._database = database
        self._supabase = supabase

    def session_id(self, name: str) -> str:
        return sessions.session_uuid(name)

    def load_session(self, entry: Entry) -> Trajectory:
        events = self._database.wait(partial(sessions.events_of, trajectory_number=entry.number))
        return sessions.as_trajectory(
            entry.id,
            entry.session_id,
            events,
            task_type=entry.task_type,
            environment=entry.environment,
            created_at=entry.created_at,
        )

    def find_remote(self, column: str, values: Sequence[str]) -> Iterator[tuple[str, Trajectory]]:
        if self._supabase:
            for row in self._supabase.find(TRAJECTORIES, column, values):
                yield row["id"], supabase_rows.read_trajectory(row)


class Pmoves:
    def __init__(
        self, service: Service, catalog: TrajectoryCatalog, supabase: Supabase | None, hub_enabled: Callable[[], bool]
    ) -> None:
        self._bus = service.bus
        self._catalog = catalog
        self._recorder = SupabaseRecorder(service, catalog, supabase) if supabase else None

        service.on(GeometryEvent, sessions.add_event)
        service.on(TokenismGeometryEvent, sessions.add_event)
        service.on(ModelDownloaded, _log_download)
        service.api.get("/agentgym/stats")(self.stats)

        metric = partial(service.metrics.callback_gauge, prefix="agentgym")
        metric("up", "1 while the coordinator runs.", lambda: 1)
        metric("nats_connected", "1 while the broker is usable.", lambda: self._bus.problem is None)
        metric("supabase_connected", "1 while Supabase takes the record.", lambda: self.supabase_state == "connected")
        metric("hf_configured", "1 if publications go to the Hub.", hub_enabled)

    async def prepare(self, client: Client) -> list[AsyncFunction]:
        return await self._recorder.prepare(client) if self._recorder else []

    @property
    def problem(self) -> str | None:
        return self._recorder.outages.problem if self._recorder else None

    @property
    def supabase_state(self) -> Literal["disabled", "disconnected", "connected"]:
        if self._recorder is None:
            return "disabled"
        return "disconnected" if self.problem else "connected"

    def stats(self) -> CoordinatorStats:
        return CoordinatorStats(
            nats_connected=not self._bus.problem,
            supabase_connected=self.supabase_state == "connected",
            **self._catalog.stats().model_dump(),
        )


def _log_download(_: Transaction, event: Event[ModelDownloaded]) -> None:
    log.info("Model %r was downloaded elsewhere", event.payload.model_id)
