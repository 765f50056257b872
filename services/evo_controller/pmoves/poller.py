"""Reads PMOVES's newest geometry packets from Supabase, once in each cycle."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from evo_controller import store
from evo_controller.monitoring.monitor import FitnessMonitor, add_constellation
from evo_controller.pmoves import packets
from evo_controller.tables import Fitness
from evomesh.contracts.events.wire import Origin
from evomesh.core.clock import as_utc
from evomesh.core.env_servers import PMOVES
from evomesh.core.errors import Unavailable
from evomesh.core.hashing import digest
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.service.service import Service
from evomesh.infra.storage.supabase import Supabase, connect_supabase


class PacketPoller:
    def __init__(self, service: Service, monitor: FitnessMonitor) -> None:
        self._settings = service.settings
        self._mailbox = service.mailbox
        self._monitor = monitor
        self.problem: str | None = None
        supabase = connect_supabase(service.settings)
        if supabase:
            service.periodic(partial(self._poll, supabase), every=service.settings.poll_seconds)

    async def _poll(self, supabase: Supabase) -> None:
        settings = self._settings
        try:
            rows = await asyncio.to_thread(supabase.newest_packets, settings.sample_limit, settings.namespace)
        except Unavailable as error:
            self.problem = str(error)
            return
        self.problem = None
        await self._mailbox.transact(partial(self._add_new_packets, rows))

    def _add_new_packets(self, rows: Sequence[dict[str, Any]], tx: Transaction) -> None:
        agent = None
        for row in rows:
            key = digest(row)
            if not row["created_at"] or store.find(tx.sql, Fitness, key=key):
                continue
            agent = store.get_or_add_agent(tx.sql, PMOVES, self._settings.base_model)
            created_at = as_utc(datetime.fromisoformat(row["created_at"]))
            value = packets.fitness_in(row["payload"])
            store.add(
                tx.sql, Fitness, agent=agent.number, fitness=value, source="packet", reported_at=created_at, key=key
            )
            for constellation_id in packets.constellations_in(row["payload"]):
                add_constellation(tx.sql, agent, constellation_id)
        if agent:
            self._monitor.consider(tx, agent, Origin())
