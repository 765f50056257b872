"""Reading PMOVES's geometry packets from Supabase, once in each cycle."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import select

from evo_controller import store
from evo_controller.monitoring.monitor import FitnessMonitor
from evo_controller.pmoves import packets
from evo_controller.tables import fitness
from evomesh.contracts.events.wire import Origin
from evomesh.core.clock import as_utc
from evomesh.core.env_servers import PMOVES
from evomesh.core.errors import Unavailable
from evomesh.core.hashing import digest
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.service.service import Service
from evomesh.infra.storage.supabase import Supabase, connect_supabase


class Poller:
    def __init__(self, service: Service, watcher: FitnessMonitor) -> None:
        self._settings, self._transact, self._watcher = service.settings, service.mailbox.transact, watcher
        self.problem: str | None = None
        if supabase := connect_supabase(service.settings):
            service.periodic(partial(self._poll, supabase), every=service.settings.poll_seconds)

    async def _poll(self, supabase: Supabase) -> None:
        try:
            rows = await asyncio.to_thread(
                supabase.newest_packets, self._settings.sample_limit, self._settings.namespace
            )
        except Unavailable as error:
            self.problem = str(error)
        else:
            self.problem = None
            await self._transact(partial(self._take, rows))

    def _take(self, rows: Sequence[dict[str, Any]], tx: Transaction) -> None:
        agent = None
        for row in rows:
            if row["created_at"] and tx.sql.scalar(select(fitness.c.number).filter_by(key=digest(row))) is None:
                agent = store.enrol(tx.sql, PMOVES, self._settings.base_model)
                at = as_utc(datetime.fromisoformat(row["created_at"]))
                self._watcher.record(tx.sql, agent, packets.fitness_in(row["payload"]), "packet", at, digest(row))
                self._watcher.sight(tx.sql, agent, packets.constellations_in(row["payload"]))
        if agent:
            self._watcher.consider(tx, agent, Origin())
