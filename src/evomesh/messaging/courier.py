"""Carries events between a mailbox and JetStream, for as long as one connection lasts."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Literal, NoReturn, get_args
from uuid import UUID

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from prometheus_client import CollectorRegistry, Counter
from sqlalchemy import Connection, insert, select, update

from evomesh.errors import Unavailable
from evomesh.messaging.mailbox import Delivery, Handler, Mailbox, Outcome, T
from evomesh.messaging.streams import Route, consumer_name, ensure_consumers, ensure_streams
from evomesh.tasks import Job

log = logging.getLogger(__name__)

_ID_HEADER: Literal["Evomesh-Id"] = "Evomesh-Id"
_BATCH = 100
_WATCH_SECONDS = 3


class Courier:
    def __init__(self, mailbox: Mailbox, outgoing: asyncio.Event, metrics: CollectorRegistry) -> None:
        self.handlers: dict[str, Handler] = {}
        self._mailbox, self._outgoing = mailbox, outgoing
        self._received = Counter("evomesh_events_received", "Events taken.", ["subject", "outcome"], registry=metrics)
        self._sent = Counter("evomesh_events_sent", "Events stored by the broker.", ["subject"], registry=metrics)

    async def prepare(self, client: Client) -> list[Job]:
        jetstream = client.jetstream(timeout=5)
        routes = await ensure_streams(jetstream)
        since = await self._mailbox.database.run(self._consumed_since)
        created = await ensure_consumers(jetstream, routes, since)
        await self._mailbox.database.run(partial(self._note_routes, routes, created))
        return [
            partial(self._watch, jetstream, routes, created | since),
            partial(self._relay, jetstream, routes),
            *(partial(self._consume, jetstream, subject, routes[subject]) for subject in self.handlers),
        ]

    def _consumed_since(self, sql: Connection) -> dict[str, datetime]:
        return {row.subject: row.consumed_since for row in sql.execute(select(self._mailbox.tables.subjects))}

    def _note_routes(self, routes: Mapping[str, Route], created: Mapping[str, datetime], sql: Connection) -> None:
        tables = self._mailbox.tables
        for subject in created.keys() - self._consumed_since(sql).keys():
            sql.execute(insert(tables.subjects), {"subject": subject, "consumed_since": created[subject]})
        # What went to a stream that is gone is sent again, under its old id.
        alive = {route.identity for route in routes.values()}
        sql.execute(update(tables.outbox).where(tables.outbox.c.sent_to.not_in(alive)).values(sent_to=None))

    async def _watch(
        self, jetstream: JetStreamContext, routes: Mapping[str, Route], since: Mapping[str, datetime]
    ) -> NoReturn:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if await ensure_streams(jetstream) != routes:
                raise Unavailable("A stream was made anew")
            await ensure_consumers(jetstream, routes, since)
            self._outgoing.set()  # in case a cancelled request committed an event and woke nobody

    async def _relay(self, jetstream: JetStreamContext, routes: Mapping[str, Route]) -> NoReturn:
        outbox, database = self._mailbox.tables.outbox, self._mailbox.database
        unsent = select(outbox).where(outbox.c.sent_to.is_(None)).order_by(outbox.c.number).limit(_BATCH)

        def mark(sent: dict[int, str], sql: Connection) -> None:
            for identity in set(sent.values()):
                numbers = [number for number in sent if sent[number] == identity]
                sql.execute(update(outbox).where(outbox.c.number.in_(numbers)).values(sent_to=identity))

        while True:
            self._outgoing.clear()
            rows = await _patiently(partial(database.run, lambda sql: sql.execute(unsent).all()))
            for row in rows:  # one after the other, which keeps their order whatever fails
                await jetstream.publish(row.subject, row.body, headers={"Nats-Msg-Id": row.id, _ID_HEADER: row.id})
                self._sent.labels(row.subject).inc()
            if rows:
                sent = {row.number: routes[row.subject].identity for row in rows}
                await _patiently(partial(database.run, partial(mark, sent)))
            else:
                await self._outgoing.wait()

    async def _consume(self, jetstream: JetStreamContext, subject: str, route: Route) -> NoReturn:
        for outcome in get_args(Outcome):
            self._received.labels(subject, outcome)
        consumer = await jetstream.pull_subscribe_bind(consumer_name(self._mailbox.service, subject), route.stream)
        while True:
            try:
                # A fetch of many can wait for the batch to fill, so the first message is awaited alone.
                messages = await consumer.fetch(1, timeout=5)
                if backlog := messages[0].metadata.num_pending:
                    messages += await _some(consumer, min(backlog, _BATCH - 1))
            except TimeoutError:
                continue
            deliveries = [_delivery(message) for message in messages]
            outcomes = await _patiently(partial(self._mailbox.receive, subject, deliveries, self.handlers[subject]))
            for message, outcome in zip(messages, outcomes, strict=True):
                self._received.labels(subject, outcome).inc()
                await message.ack()


async def _some(consumer: JetStreamContext.PullSubscription, count: int) -> list[Msg]:
    try:
        return await consumer.fetch(count, timeout=0.5)
    except TimeoutError:
        return []


async def _patiently(transaction: Callable[[], Awaitable[T]]) -> T:
    """Sit out a database outage. It is no fault of the messages, which keep their order."""
    while True:
        try:
            return await transaction()
        except Unavailable as error:
            log.warning("%s. Trying again.", error)
            await asyncio.sleep(1)


def _delivery(message: Msg) -> Delivery:
    stored = message.metadata
    try:
        header_id = str(UUID((message.headers or {}).get(_ID_HEADER, "")))
    except ValueError:
        header_id = None
    position = f"{stored.stream}:{stored.sequence.stream}:{stored.timestamp.isoformat()}"
    return Delivery(message.subject, message.data, position, stored.timestamp, header_id)
