"""Carries events between a mailbox and JetStream, for as long as one connection lasts."""

import asyncio
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import NoReturn, get_args
from uuid import UUID

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from prometheus_client import CollectorRegistry, Counter
from sqlalchemy import Connection, insert, select, update

from evomesh.errors import Unavailable
from evomesh.messaging.mailbox import Delivery, Handler, Mailbox, Outcome, patiently
from evomesh.messaging.pull import Puller
from evomesh.messaging.relay import ID_HEADER, Relay
from evomesh.messaging.streams import Route, consumer_name, ensure_consumers, ensure_streams
from evomesh.tasks import Job

_WATCH_SECONDS = 3


class Courier:
    def __init__(self, mailbox: Mailbox, outgoing: asyncio.Event, metrics: CollectorRegistry) -> None:
        self.handlers: dict[str, Handler] = {}
        self.relay = Relay(mailbox, outgoing, metrics)
        self._mailbox = mailbox
        self._received = Counter("evomesh_events_received", "Events taken.", ["subject", "outcome"], registry=metrics)

    async def prepare(self, client: Client, replicas: int) -> list[Job]:
        jetstream = client.jetstream(timeout=5)
        routes = await ensure_streams(jetstream, replicas)
        since = await self._mailbox.database.run(self._consumed_since)
        created = await ensure_consumers(jetstream, routes, since)
        await self._mailbox.database.run(partial(self._note_routes, routes, created))
        return [
            partial(self._watch, jetstream, replicas, routes, created | since),
            partial(self.relay.run, client, routes),
            *(partial(self._consume, client, subject, routes[subject]) for subject in self.handlers),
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
        self, jetstream: JetStreamContext, replicas: int, routes: Mapping[str, Route], since: Mapping[str, datetime]
    ) -> NoReturn:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if await ensure_streams(jetstream, replicas) != routes:
                raise Unavailable("A stream was made anew")
            await ensure_consumers(jetstream, routes, since)

    async def _consume(self, client: Client, subject: str, route: Route) -> NoReturn:
        for outcome in get_args(Outcome):
            self._received.labels(subject, outcome)
        puller = Puller(client, route.stream, consumer_name(self._mailbox.service, subject))
        await puller.subscribe()
        while True:
            messages = await puller.fetch()
            deliveries = [delivery_of(message) for message in messages]
            outcomes = await patiently(partial(self._mailbox.receive, subject, deliveries, self.handlers[subject]))
            for outcome in set(outcomes):
                self._received.labels(subject, outcome).inc(outcomes.count(outcome))
            for message in messages:
                await message.ack()


def delivery_of(message: Msg) -> Delivery:
    stored = message.metadata
    try:
        header_id = str(UUID((message.headers or {}).get(ID_HEADER, "")))
    except ValueError:
        header_id = None
    position = f"{stored.stream}:{stored.sequence.stream}:{stored.timestamp.isoformat()}"
    return Delivery(message.subject, message.data, position, stored.timestamp, header_id)
