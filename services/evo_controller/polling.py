"""Reading PMOVES's geometry packets from Supabase, once in each cycle."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import select

from evo_controller import ledger, packets
from evo_controller.tables import fitness
from evo_controller.watching import Watcher
from evomesh.clock import as_utc
from evomesh.environments.servers.config import PMOVES
from evomesh.errors import Unavailable
from evomesh.events.wire import Origin
from evomesh.messaging.mailbox import Transaction
from evomesh.runtime.service import Service
from evomesh.storage.supabase import Supabase, connect_supabase
from evomesh.trajectories.record import digest


class Poller:
    def __init__(self, service: Service, watcher: Watcher) -> None:
        self._settings, self._transact, self._watcher = service.settings, service.mailbox.transact, watcher
        self.problem: str | None = None
        if supabase := connect_supabase(service.settings):
            service.chore(partial(self._poll, supabase), every=service.settings.poll_seconds)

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
                agent = ledger.enrol(tx.sql, PMOVES, self._settings.base_model)
                at = as_utc(datetime.fromisoformat(row["created_at"]))
                self._watcher.record(tx.sql, agent, packets.fitness_in(row["payload"]), "packet", at, digest(row))
                self._watcher.sight(tx.sql, agent, packets.constellations_in(row["payload"]))
        if agent:
            self._watcher.consider(tx, agent, Origin())
