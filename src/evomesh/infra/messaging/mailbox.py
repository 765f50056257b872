"""A transactional inbox and outbox, which make a handler idempotent.

One transaction marks the event as seen, changes the service's state, and stores the outgoing events.
"""

import hashlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar
from uuid import UUID, uuid4

from sqlalchemy import Connection, insert, select
from tenacity import retry, retry_if_exception_type, wait_fixed

from evomesh.contracts.events.fields import Payload
from evomesh.contracts.events.payloads import EventRejected, TrainProgress
from evomesh.contracts.events.topics import TOPICS, ServiceName, find_topic
from evomesh.contracts.events.wire import Envelope, Origin, decode, encode, peek_origin, unwrap
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid, Unavailable
from evomesh.core.logs import log_context
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.infra.messaging.streams import RETENTION
from evomesh.infra.messaging.tables import MailboxTables
from evomesh.infra.storage.database import Database, is_outage

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Payload)
T = TypeVar("T")
Outcome = Literal["handled", "duplicate", "rejected"]

# An event may be sent again on its last day in an outbox, and then lie in the stream for as long again.
INBOX_RETENTION = 4 * RETENTION
SHOWN_BODY = 2000


@dataclass(frozen=True)
class Delivery:
    subject: str
    body: bytes
    position: str  # the stream, the sequence and the time of storing, which tells a stream from its namesake
    stored_at: datetime
    header_id: str | None = None  # the id of a bare event that one of our services sent


@dataclass(frozen=True)
class Event(Generic[P]):
    payload: P
    origin: Origin  # for the events that follow from this one
    stored_at: datetime


class Transaction:
    def __init__(self, mailbox: "Mailbox", sql: Connection) -> None:
        self.sql = sql
        self.callbacks: list[Callable[[], None]] = []
        self._mailbox = mailbox
        self._gathered: dict[Callable[[Transaction, list[Any]], None], list[Any]] = {}

    def gather(self, handle: Callable[["Transaction", list[T]], None], item: T) -> None:
        """From a handler: have the items of a whole fetch handled in one call, which is many times as fast."""
        self._gathered.setdefault(handle, []).append(item)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Run handlers in a savepoint, and then handle the items that they gathered."""
        callbacks = len(self.callbacks)
        try:
            with self.sql.begin_nested():
                yield
                for handle, items in self._gathered.items():
                    handle(self, items)
        except Exception:
            del self.callbacks[callbacks:]
            raise
        finally:
            self._gathered = {}

    def send(self, payload: Payload, origin: Origin) -> UUID:
        """The event goes out if, and only if, this transaction commits."""
        event_id = uuid4()
        body = encode(payload, event_id, self._mailbox.service, origin, bare=self._mailbox.bare)
        self._store(event_id, payload.subject, body)
        self.after_commit(partial(_log_sent, payload, event_id, origin))
        return event_id

    def forward(self, envelope: Envelope) -> None:
        """Send someone else's event under its own id. The second time, nothing more goes out."""
        payload = validate(find_topic(envelope.topic).model, envelope.payload, "payload")
        origin = Origin(envelope.correlation_id, envelope.parent_id)
        given = envelope.model_dump(include={"ts", "actor", "labels"})
        body = encode(payload, envelope.id, envelope.source, origin, bare=self._mailbox.bare, **given)
        outbox = self._mailbox.tables.outbox
        known = self.sql.execute(select(outbox).where(outbox.c.id == str(envelope.id))).first()
        if known is None:
            self._store(envelope.id, envelope.topic, body)
        elif known.subject != envelope.topic or unwrap(known.subject, known.body)[1] != unwrap(known.subject, body)[1]:
            raise Conflict(f"id: {envelope.id} was sent already, with another topic or payload")

    def _store(self, event_id: UUID, subject: str, body: bytes) -> None:
        row = {"id": str(event_id), "subject": subject, "body": body, "created_at": now()}
        self.sql.execute(insert(self._mailbox.tables.outbox), row)
        self.after_commit(self._mailbox.on_outgoing)

    def after_commit(self, callback: Callable[[], None]) -> None:
        """For waking a loop or counting. A crash may skip it."""
        self.callbacks.append(callback)


def _log_sent(payload: Payload, event_id: UUID, origin: Origin) -> None:
    with log_context(getattr(payload, "training_run_id", None), origin.correlation_id or str(event_id)) as fields:
        level = logging.DEBUG if isinstance(payload, TrainProgress | EventRejected) else logging.INFO
        log.log(level, "Sending %s%s", payload.subject, f" for {fields['run_id']}" if "run_id" in fields else "")


Handler = Callable[[Transaction, Event[Any]], None]


@dataclass(frozen=True)
class _Decoded:
    event: Event[Any]
    key: str
    rejection_key: str


def _decode(delivery: Delivery) -> _Decoded:
    envelope, payload = decode(delivery.subject, delivery.body)
    event_id = str(envelope.id) if envelope else delivery.header_id
    origin = Origin((envelope and envelope.correlation_id) or event_id, event_id)
    event = Event(payload, origin, delivery.stored_at)
    return _Decoded(event, key=event_id or delivery.position, rejection_key=_rejection_key(delivery, origin))


class Mailbox:
    def __init__(
        self,
        service: ServiceName,
        home: Path,
        *,
        bare: bool,
        on_outgoing: Callable[[], None],
        url: str | None = None,
        schema: str | None = None,
        clean: Callable[[str], str] = str,
    ) -> None:
        self.service = service
        self.bare = bare  # whether events are sent without an envelope
        self.on_outgoing = on_outgoing
        self.clean = clean  # takes secrets out of a text
        self._prefix = service.partition("-")[2]
        self.database = Database(home / "databases" / f"{self._prefix}.sqlite3", url, schema)
        self.tables = MailboxTables(self._prefix)

    def migrate(self, own_migrations: Path) -> None:
        self.database.migrate(Path(__file__).parent / "migrations", self._prefix, f"{self._prefix}_mailbox_version")
        self.database.migrate(own_migrations, self._prefix, f"{self._prefix}_version")

    async def transact(self, work: Callable[[Transaction], T]) -> T:
        def run(sql: Connection) -> tuple[T, Transaction]:
            transaction = Transaction(self, sql)
            return work(transaction), transaction

        result, transaction = await self.database.run(run)
        for callback in transaction.callbacks:
            callback()
        return result

    async def receive(self, subject: str, deliveries: Sequence[Delivery], handler: Handler) -> list[Outcome]:
        """Handle a fetch under one commit. Only after this returns may its messages be acknowledged."""

        def receive(tx: Transaction) -> list[Outcome]:
            if len(deliveries) > 1:
                try:
                    return self._handle(tx, [_decode(delivery) for delivery in deliveries], handler)
                except Exception as error:  # a message is bad, and handling them one by one finds it
                    if is_outage(error):
                        raise
            return [self._receive_one(tx, subject, delivery, handler) for delivery in deliveries]

        return await self.transact(receive)

    async def prune(self, moment: datetime) -> None:
        inbox = self.tables.inbox.c
        outbox = self.tables.outbox.c
        rejected = self.tables.rejected.c
        await self.database.purge(inbox.key, inbox.seen_at < moment - INBOX_RETENTION)
        await self.database.purge(outbox.number, outbox.sent_to.is_not(None), outbox.created_at < moment - RETENTION)
        await self.database.purge(rejected.id, rejected.rejected_at < moment - INBOX_RETENTION)

    def redacted_excerpt(self, body: bytes, limit: int) -> str:
        """Cut only after cleaning, or the start of a secret would stay."""
        return shorten(self.clean(body[: 4 * SHOWN_BODY].decode(errors="replace")), limit)

    def _handle(self, tx: Transaction, messages: list[_Decoded], handler: Handler) -> list[Outcome]:
        """Handle all of the messages, or none."""
        seen = self._seen(tx, *(key for message in messages for key in (message.key, message.rejection_key)))
        outcomes: list[Outcome] = []
        new_keys = []
        with tx.all_or_nothing():
            for message in messages:
                if message.key in seen or message.rejection_key in seen:
                    outcomes.append("duplicate")
                    continue
                handler(tx, message.event)
                seen.add(message.key)
                new_keys.append(message.key)
                outcomes.append("handled")
            self._mark_seen(tx, *new_keys)
        return outcomes

    def _receive_one(self, tx: Transaction, subject: str, delivery: Delivery, handler: Handler) -> Outcome:
        try:
            message = _decode(delivery)
        except Invalid as error:
            if TOPICS[subject].consumers[0] != self.service:
                return "rejected"
            return self._reject(tx, delivery, peek_origin(delivery.body, delivery.header_id), str(error))
        try:
            return self._handle(tx, [message], handler)[0]
        except Exception as error:  # whatever is wrong with one message, it must not hold up the rest
            if is_outage(error):
                raise
            if isinstance(error, Invalid | Conflict):
                return self._reject(tx, delivery, message.event.origin, str(error))
            with log_context(None, message.event.origin.correlation_id):
                log.exception("Handling %s failed", subject)
            reason = f"the {self.service} failed with {type(error).__name__}"
            return self._reject(tx, delivery, message.event.origin, reason)

    def _reject(self, tx: Transaction, delivery: Delivery, origin: Origin, reason: str) -> Outcome:
        key = _rejection_key(delivery, origin)
        if self._seen(tx, key):
            return "duplicate"
        self._mark_seen(tx, key)
        reason = self.clean(reason)
        row = {"id": uuid4().hex[:12], "subject": delivery.subject, "reason": reason}
        tx.sql.execute(insert(self.tables.rejected), row | {"body": delivery.body, "rejected_at": now()})
        body = self.redacted_excerpt(delivery.body, SHOWN_BODY)
        event = EventRejected(
            rejection_id=row["id"], subject=delivery.subject, reason=reason, body=body, timestamp=now()
        )
        tx.send(event, origin)
        with log_context(None, origin.correlation_id):
            log.warning("Rejected a message on %r as %s: %r", delivery.subject, row["id"], reason)
        return "rejected"

    def _seen(self, tx: Transaction, *keys: str) -> set[str]:
        inbox = self.tables.inbox
        return set(tx.sql.scalars(select(inbox.c.key).where(inbox.c.key.in_(keys))))

    def _mark_seen(self, tx: Transaction, *keys: str) -> None:
        if keys:
            tx.sql.execute(insert(self.tables.inbox).values(seen_at=now()), [{"key": key} for key in keys])


@retry(
    retry=retry_if_exception_type(Unavailable),
    wait=wait_fixed(1),
    before_sleep=lambda state: log.warning("%s. Trying again.", state.outcome and state.outcome.exception()),
)
async def retry_during_outage(transaction: Callable[[], Awaitable[T]]) -> T:
    """A database outage is not the messages' fault, so they wait and keep their order."""
    return await transaction()


def _rejection_key(delivery: Delivery, origin: Origin) -> str:
    """It differs from the event's own key, so that the sender can correct it and send it again under the same id."""
    digest = hashlib.sha256(delivery.subject.encode() + delivery.body).hexdigest()[:16]
    return f"rejected:{origin.parent_id or delivery.position}:{digest}"
