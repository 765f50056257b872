"""Sends a mailbox's outbox to JetStream. What the broker refuses is kept, and tried again later."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn

from nats.aio.client import Client
from nats.js.errors import APIError
from sqlalchemy import Connection, Row, func, or_, select, update

from evomesh.contracts.events.topics import TOPICS
from evomesh.core.concurrency import wait_at_most
from evomesh.infra.messaging.bus import max_body_bytes
from evomesh.infra.messaging.mailbox import Mailbox, retry_during_outage
from evomesh.infra.messaging.streams import Route
from evomesh.infra.metrics import Metrics

log = logging.getLogger(__name__)

ID_HEADER: Literal["Evomesh-Id"] = "Evomesh-Id"

_BATCH_SIZE = 100
_MAX_BACKOFF_SECONDS = 30
_OVER_MAX_MSG_SIZE = 10054  # JetStream's error code

_OutboxRow = Row[*tuple[Any, ...]]


@dataclass(frozen=True)
class _Hold:
    """Keeps back one subject's events of `size` bytes and more."""

    reason: str
    size: int
    pause: float
    until: float


class OutboxRelay:
    def __init__(self, mailbox: Mailbox, outgoing: asyncio.Event, metrics: Metrics) -> None:
        self._database = mailbox.database
        self._outbox = mailbox.tables.outbox
        self._outgoing = outgoing
        own = (subject for subject, topic in TOPICS.items() if mailbox.service in topic.senders)
        self._sent = metrics.counter("events_sent", "Events stored by the broker.", subject=own)
        self._holds: dict[str, _Hold] = {}

    @property
    def problem(self) -> str | None:
        return " ".join(hold.reason for hold in self._holds.values()) or None

    async def run(self, client: Client, routes: Mapping[str, Route]) -> NoReturn:
        self._holds = {}  # the broker may have come back with other limits
        while True:
            self._outgoing.clear()
            holds = {subject: hold for subject, hold in self._holds.items() if hold.until > time.monotonic()}
            rows = await retry_during_outage(partial(self._database.run, partial(self._unsent, holds)))
            if not rows:
                self._holds = holds  # the others have expired
                # Poll too: a hold expires, and a cancelled request may commit an event and wake nobody.
                await wait_at_most(self._outgoing, 1 if holds else 3)
                continue
            sent = {}
            for row in rows:  # one after the other, which keeps their order whatever fails
                if not await self._send(client, row, routes[row.subject].stream):
                    break
                sent[row.number] = routes[row.subject].identity
            await retry_during_outage(partial(self._database.run, partial(self._mark_sent, sent)))

    def _unsent(self, holds: Mapping[str, _Hold], sql: Connection) -> list[_OutboxRow]:
        outbox = self._outbox.c
        free = (or_(outbox.subject != subject, func.length(outbox.body) < hold.size) for subject, hold in holds.items())
        unsent = select(self._outbox).where(outbox.sent_to.is_(None), *free)
        return list(sql.execute(unsent.order_by(outbox.number).limit(_BATCH_SIZE)))

    def _mark_sent(self, sent: Mapping[int, str], sql: Connection) -> None:
        for identity in set(sent.values()):
            numbers = [number for number in sent if sent[number] == identity]
            sql.execute(update(self._outbox).where(self._outbox.c.number.in_(numbers)).values(sent_to=identity))

    async def _send(self, client: Client, row: _OutboxRow, stream: str) -> bool:
        if len(row.body) > max_body_bytes(client):
            cause = f"an event is too large for the server's max_payload of {client.max_payload:,}"
            self._hold(row, stream, cause, too_large=True)
            return False
        headers = {"Nats-Msg-Id": row.id, ID_HEADER: row.id}
        try:
            await client.jetstream(timeout=5).publish(row.subject, row.body, headers=headers)
        except APIError as error:
            self._hold(row, stream, str(error.description), too_large=error.err_code == _OVER_MAX_MSG_SIZE)
            return False
        except TimeoutError:  # as without the permission to publish; a dead connection shows in its pings
            self._hold(row, stream, "no acknowledgement came", too_large=False)
            return False
        self._sent.labels(row.subject).inc()
        return True

    def _hold(self, row: _OutboxRow, stream: str, cause: str, *, too_large: bool) -> None:
        """An event that is too large may wait for ever, so smaller ones pass it. Otherwise its subject keeps order."""
        reason = f"The stream {stream} refuses {row.subject}: {cause}."
        last = self._holds.get(row.subject)
        if last is None or last.reason != reason:
            log.warning("%s Event %s is kept, and will be tried again.", reason, row.id)
        pause = min(2 * last.pause, _MAX_BACKOFF_SECONDS) if last else 1
        self._holds[row.subject] = _Hold(reason, len(row.body) if too_large else 0, pause, time.monotonic() + pause)
