"""A process that owns a database, and takes and sends events."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from nats.aio.client import Client
from sqlalchemy import func, select

from evomesh.contracts.events.topics import ServiceName
from evomesh.contracts.service import GET_HEALTH, GET_REJECTED_BODY, LIST_REJECTIONS, REPLAY_REJECTION, Health
from evomesh.core.clock import now
from evomesh.core.concurrency import AsyncFunction, race
from evomesh.core.errors import Unavailable
from evomesh.core.settings import Settings
from evomesh.infra.messaging.bus import replicas
from evomesh.infra.messaging.consumer import EventConsumer
from evomesh.infra.messaging.mailbox import Event, Mailbox, P, Transaction
from evomesh.infra.messaging.rejections import (
    list_rejected,
    rejected_body,
    replay,
)
from evomesh.infra.messaging.rpc import RpcServer
from evomesh.infra.metrics import age
from evomesh.infra.service.periodic import PeriodicTask
from evomesh.infra.service.process import Process, degraded
from evomesh.infra.storage.lease import STANDBY, Lease, Timers


class Service(Process):
    def __init__(self, name: ServiceName, settings: Settings, migrations: Path, timers: Timers) -> None:
        super().__init__(name, settings)
        self._migrations = migrations
        outgoing = asyncio.Event()
        url = settings.database_url.get_secret_value() if settings.database_url else None
        self.mailbox = Mailbox(
            name,
            settings.home,
            bare=settings.wire == "bare",
            on_outgoing=outgoing.set,
            url=url,
            schema=settings.database_schema,
            clean=self.redactor.clean,
        )
        self.database = self.mailbox.database
        locks = settings.home / "leases" / name
        self._lease = Lease(self.database, self.mailbox.tables.lease, locks, settings.lease_seconds, timers)
        self._consumer = EventConsumer(self.mailbox, outgoing, self.metrics)

        self.rpc = RpcServer(name, self.redactor.clean)
        self.rpc.handle(GET_HEALTH, lambda _: self._health_reply())
        self.rpc.handle(LIST_REJECTIONS, partial(list_rejected, self.mailbox))
        self.rpc.handle(GET_REJECTED_BODY, partial(rejected_body, self.mailbox))
        self.rpc.handle(REPLAY_REJECTION, partial(replay, self.mailbox, self._consumer.handlers))
        self.periodic(lambda: self.mailbox.prune(now()), every=3600)

        self._unsent = self.metrics.gauge("outbox_events", "Events that wait for the broker.")
        self._unsent_age = self.metrics.gauge("outbox_age_seconds", "How long the oldest of them has waited.")

    def on(self, model: type[P], handler: Callable[[Transaction, Event[P]], None]) -> None:
        """A handler runs in the database's thread. It refuses an event by raising `Invalid` or `Conflict`."""
        self._consumer.register(model.subject, handler)

    def periodic(self, work: Callable[[], Awaitable[None]], every: float) -> PeriodicTask:
        task = PeriodicTask(work, every)
        self.jobs.append(task.run)
        return task

    async def serve(self, listener: socket.socket, stopping: asyncio.Event) -> None:
        with closing(self.database):
            await super().serve(listener, stopping)

    async def work(self) -> None:
        migrate = partial(self.mailbox.migrate, self._migrations)
        if self.settings.database_url:  # a server may start after us, but a broken file stays broken
            await self.database.await_server(migrate, is_shared=self.settings.database_is_shared)
        else:
            migrate()
        try:
            await self._lease.acquire()
            await race(super().work, self._lease.keep)
        finally:
            await self._lease.release()

    async def prepare(self, client: Client) -> Sequence[AsyncFunction]:
        jobs = await self._consumer.prepare(client, replicas(client, self.settings))
        await self.rpc.subscribe(client)
        return jobs

    async def health(self) -> dict[str, Any]:
        if self._lease.is_standby:
            return {"status": "degraded", "reason": STANDBY, "service": self.name, "standby": True}
        health = await super().health()
        try:
            await asyncio.wait_for(self._count_unsent(), 3)
        except (Unavailable, TimeoutError) as error:
            reason = str(error) or "The database does not answer"
            return health | {"status": "unhealthy", "reason": reason, "database": "disconnected"}
        return degraded(health | {"database": "connected"}, self._consumer.relay.problem)

    async def _health_reply(self) -> Health:
        return Health.model_validate(await self.public_health())

    async def _count_unsent(self) -> None:
        """This also shows whether the database answers."""
        outbox = self.mailbox.tables.outbox.c
        unsent = select(func.count(), func.min(outbox.created_at)).where(outbox.sent_to.is_(None))
        count, oldest = await self.database.run(lambda sql: sql.execute(unsent).one())
        self._unsent.set(count)
        self._unsent_age.set(age(oldest))
