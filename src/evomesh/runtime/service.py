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

from evomesh.clock import now
from evomesh.concurrency import Job, race
from evomesh.errors import Unavailable
from evomesh.events.topics import ServiceName
from evomesh.messaging.bus import replicas
from evomesh.messaging.courier import Courier
from evomesh.messaging.mailbox import Event, Mailbox, P, Transaction
from evomesh.messaging.rejections import Listing, RejectionRef, Replay, list_rejected, rejected_body, replay
from evomesh.messaging.rpc import Responder
from evomesh.metrics import age
from evomesh.runtime.chore import Chore
from evomesh.runtime.process import Process, degraded
from evomesh.settings import Settings
from evomesh.storage.lease import STANDBY, Lease, Timers
from evomesh.validation import Strict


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
        self._courier = Courier(self.mailbox, outgoing, self.metrics)

        self.responder = Responder(name, self.redactor.clean)
        self.responder.add("rejected", Listing, partial(list_rejected, self.mailbox))
        self.responder.add("rejected_body", RejectionRef, partial(rejected_body, self.mailbox))
        self.responder.add("replay", Replay, partial(replay, self.mailbox, self._courier.handlers))
        self.chore(lambda: self.mailbox.prune(now()), every=3600)
        self.responder.add("health", Strict, lambda _: self.public_health())

        self._unsent = self.metrics.gauge("outbox_events", "Events that wait for the broker.")
        self._unsent_age = self.metrics.gauge("outbox_age_seconds", "How long the oldest of them has waited.")

    def on(self, model: type[P], handler: Callable[[Transaction, Event[P]], None]) -> None:
        """A handler runs in the database's thread. It refuses an event by raising `Invalid` or `Conflict`."""
        self._courier.take(model.subject, handler)

    def chore(self, work: Callable[[], Awaitable[None]], every: float) -> Chore:
        chore = Chore(work, every)
        self.jobs.append(chore.run)
        return chore

    async def serve(self, listener: socket.socket, stopping: asyncio.Event) -> None:
        with closing(self.database):
            await super().serve(listener, stopping)

    async def work(self) -> None:
        migrate = partial(self.mailbox.migrate, self._migrations)
        if self.settings.database_url:  # a server may start after us, but a file won't mend itself
            await self.database.await_server(migrate, is_shared=self.settings.database_is_shared)
        else:
            migrate()
        try:
            await self._lease.acquire()
            await race(super().work, self._lease.keep)
        finally:
            await self._lease.release()

    async def prepare(self, client: Client) -> Sequence[Job]:
        jobs = await self._courier.prepare(client, replicas(client, self.settings))
        await self.responder.subscribe(client)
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
        return degraded(health | {"database": "connected"}, self._courier.relay.problem)

    async def _count_unsent(self) -> None:
        """It shows whether the database answers, too."""
        outbox = self.mailbox.tables.outbox.c
        unsent = select(func.count(), func.min(outbox.created_at)).where(outbox.sent_to.is_(None))
        count, oldest = await self.database.run(lambda sql: sql.execute(unsent).one())
        self._unsent.set(count)
        self._unsent_age.set(age(oldest))
