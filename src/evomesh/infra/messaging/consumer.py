"""Fetches events from JetStream for a mailbox, and runs its outbox relay, for as long as one connection lasts."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NoReturn, get_args
from uuid import UUID

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from sqlalchemy import Connection, insert, select, update

from evomesh.core.clock import now
from evomesh.core.concurrency import AsyncFunction
from evomesh.core.errors import Unavailable
from evomesh.infra.messaging.bus import NATS_ERRORS
from evomesh.infra.messaging.mailbox import Delivery, Handler, Mailbox, Outcome, retry_during_outage
from evomesh.infra.messaging.pull import Puller
from evomesh.infra.messaging.relay import ID_HEADER, OutboxRelay
from evomesh.infra.messaging.streams import Route, consumer_name, ensure_consumers, ensure_streams
from evomesh.infra.metrics import Metrics

_WATCH_SECONDS = 3
_LATENCY_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600)


class EventConsumer:
    def __init__(self, mailbox: Mailbox, outgoing: asyncio.Event, metrics: Metrics) -> None:
        self.handlers: dict[str, Handler] = {}
        self.relay = OutboxRelay(mailbox, outgoing, metrics)
        self._mailbox = mailbox
        self._connection: tuple[JetStreamContext, Mapping[str, Route]] | None = None
        self._received = metrics.counter("events_received", "Events taken.", subject=(), outcome=())
        self._redelivered = metrics.counter("events_redelivered", "Events that the broker gave again.", subject=())
        self._latency = metrics.histogram(
            "event_latency_seconds", "From the broker's storing an event to our commit.", _LATENCY_BUCKETS, subject=()
        )
        self._lag = metrics.gauge("consumer_lag_events", "Events that we have yet to acknowledge.", subject=())
        metrics.before_scrape.append(self._measure_lag)

    def register(self, subject: str, handler: Handler) -> None:
        self.handlers[subject] = handler
        for outcome in get_args(Outcome):
            self._received.labels(subject, outcome)
        for metric in (self._redelivered, self._latency, self._lag):
            metric.labels(subject)

    async def prepare(self, client: Client, replicas: int) -> list[AsyncFunction]:
        jetstream = client.jetstream(timeout=5)
        routes = await ensure_streams(jetstream, replicas)
        since = await self._mailbox.database.run(self._consumed_since)
        created = await ensure_consumers(jetstream, routes, since)
        await self._mailbox.database.run(partial(self._store_routes, routes, created))
        self._connection = (jetstream, routes)
        return [
            partial(self._watch_streams, jetstream, replicas, routes, created | since),
            partial(self.relay.run, client, routes),
            *(partial(self._consume, client, subject, routes[subject]) for subject in self.handlers),
        ]

    def _consumed_since(self, sql: Connection) -> dict[str, datetime]:
        return {row.subject: row.consumed_since for row in sql.execute(select(self._mailbox.tables.subjects))}

    def _store_routes(self, routes: Mapping[str, Route], created: Mapping[str, datetime], sql: Connection) -> None:
        tables = self._mailbox.tables
        for subject in created.keys() - self._consumed_since(sql).keys():
            sql.execute(insert(tables.subjects), {"subject": subject, "consumed_since": created[subject]})
        # What went to a stream that is gone is sent again, under its old id.
        alive = {route.identity for route in routes.values()}
        sql.execute(update(tables.outbox).where(tables.outbox.c.sent_to.not_in(alive)).values(sent_to=None))

    async def _watch_streams(
        self, jetstream: JetStreamContext, replicas: int, routes: Mapping[str, Route], since: Mapping[str, datetime]
    ) -> NoReturn:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if await ensure_streams(jetstream, replicas) != routes:
                raise Unavailable("A stream was recreated")
            await ensure_consumers(jetstream, routes, since)

    async def _consume(self, client: Client, subject: str, route: Route) -> NoReturn:
        puller = Puller(client, route.stream, consumer_name(self._mailbox.service, subject))
        await puller.subscribe()
        while True:
            messages = await puller.fetch()
            deliveries = [delivery_of(message) for message in messages]
            outcomes = await retry_during_outage(
                partial(self._mailbox.receive, subject, deliveries, self.handlers[subject])
            )
            self._update_metrics(subject, messages, outcomes)
            for message in messages:
                await message.ack()

    def _update_metrics(self, subject: str, messages: list[Msg], outcomes: list[Outcome]) -> None:
        for outcome in set(outcomes):
            self._received.labels(subject, outcome).inc(outcomes.count(outcome))
        self._redelivered.labels(subject).inc(sum(message.metadata.num_delivered > 1 for message in messages))
        latency = self._latency.labels(subject)
        moment = now()
        for message in messages:
            latency.observe(max((moment - message.metadata.timestamp).total_seconds(), 0))  # the clocks may differ

    async def _measure_lag(self) -> None:
        if self._connection is None:
            return
        jetstream, routes = self._connection
        with suppress(*NATS_ERRORS):
            for subject in self.handlers:
                name = consumer_name(self._mailbox.service, subject)
                info = await jetstream.consumer_info(routes[subject].stream, name)
                self._lag.labels(subject).set((info.num_pending or 0) + (info.num_ack_pending or 0))


def delivery_of(message: Msg) -> Delivery:
    stored = message.metadata
    try:
        header_id = str(UUID((message.headers or {}).get(ID_HEADER, "")))
    except ValueError:
        header_id = None
    position = f"{stored.stream}:{stored.sequence.stream}:{stored.timestamp.isoformat()}"
    return Delivery(message.subject, message.data, position, stored.timestamp, header_id)
