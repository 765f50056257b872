"""Listing the messages that a service rejected, and sending one again."""

from collections.abc import Mapping

from sqlalchemy import func, insert, select, update

from evomesh.contracts.events.fields import Payload
from evomesh.contracts.events.topics import find_topic
from evomesh.contracts.events.wire import Envelope, Origin, decode, is_enveloped, peek_origin
from evomesh.contracts.service import RejectedBody, Rejection, RejectionRef, RejectionsQuery, ReplayRequest, SentEvent
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.validation import parse_json, sniff_encoding, validate
from evomesh.infra.messaging.mailbox import SHOWN_BODY, Event, Handler, Mailbox, Transaction

_LISTED_BODY_CHARACTERS = 1000


async def list_rejected(mailbox: Mailbox, query: RejectionsQuery) -> list[Rejection]:
    table = mailbox.tables.rejected
    body_start = func.substr(table.c.body, 1, 4 * SHOWN_BODY, type_=table.c.body.type).label("body")
    columns = [body_start if column is table.c.body else column for column in table.c]
    statement = select(*columns).order_by(table.c.rejected_at.desc()).limit(query.limit)
    if query.before:
        statement = statement.where(table.c.rejected_at < query.before)
    rows = await mailbox.database.run(lambda sql: sql.execute(statement).mappings().all())

    rejections = []
    for row in rows:
        body = mailbox.redacted_excerpt(row["body"] or b"", _LISTED_BODY_CHARACTERS)
        rejections.append(Rejection.model_validate({**row, "service": mailbox.service, "body": body}))
    return rejections


async def rejected_body(mailbox: Mailbox, ref: RejectionRef) -> RejectedBody:
    """The body is neither cut nor redacted, since a corrected copy of it will be replayed."""
    table = mailbox.tables.rejected
    row = await mailbox.database.run(lambda sql: sql.execute(select(table).where(table.c.id == ref.id)).first())
    if row is None:
        raise NotFound(f"There is no rejected message {ref.id!r}.")
    return RejectedBody(
        body=row.body.decode(sniff_encoding(row.body), errors="replace"),
        correlation_id=peek_origin(row.body).correlation_id or row.replayed_as,
    )


async def replay(mailbox: Mailbox, handlers: Mapping[str, Handler], request: ReplayRequest) -> SentEvent:
    """Send the message as a new event, once. A message that would be rejected again is not sent."""
    table = mailbox.tables.rejected

    def run(tx: Transaction) -> SentEvent:
        row = tx.sql.execute(select(table).where(table.c.id == request.id)).first()
        if row is None:
            raise NotFound(f"There is no rejected message {request.id!r}.")
        if row.replayed_as:
            raise Conflict(f"That message was replayed already, as event {row.replayed_as}.")
        _claim_event_id(mailbox, tx, row.body)
        try:
            payload, origin = _corrected(row.subject, row.body, request)
            if payload.subject in handlers:
                _dry_run(mailbox, tx, handlers[payload.subject], Event(payload, origin, now()))
        except (Invalid, Conflict) as error:
            message = f"The message is still invalid ({error}). Replay it with a corrected payload or topic."
            raise type(error)(message) from error
        event_id = str(tx.send(payload, origin))
        tx.sql.execute(update(table).where(table.c.id == row.id).values(replayed_as=event_id))
        return SentEvent(published=payload.subject, id=event_id)

    return await mailbox.transact(run)


def _dry_run(mailbox: Mailbox, tx: Transaction, handler: Handler, event: Event[Payload]) -> None:
    """Raise what the handler would raise, and undo its changes."""
    with tx.sql.begin_nested() as savepoint:
        inner = Transaction(mailbox, tx.sql)
        with inner.all_or_nothing():
            handler(inner, event)
        savepoint.rollback()


def _claim_event_id(mailbox: Mailbox, tx: Transaction, body: bytes) -> None:
    """Its sender may correct it too, and send it under the same id. Only the first of the two counts."""
    event_id = peek_origin(body).parent_id
    if event_id is None or not is_enveloped(parse_json(body)):
        return
    inbox = mailbox.tables.inbox
    if tx.sql.scalar(select(inbox.c.key).filter_by(key=event_id)):
        raise Conflict(f"Event {event_id} was handled already: its sender corrected it and sent it again.")
    tx.sql.execute(insert(inbox).values(key=event_id, seen_at=now()))


def _corrected(subject: str, body: bytes, request: ReplayRequest) -> tuple[Payload, Origin]:
    origin = peek_origin(body)
    if request.topic is None and request.payload is None:
        _, payload = decode(subject, body)
        return payload, origin

    document = parse_json(body) if request.payload is None else request.payload
    if is_enveloped(document):
        if request.payload is not None:
            if request.topic:  # it corrects the envelope's version too
                document = document | {"topic": request.topic, "version": "v1"}
            envelope = validate(Envelope, document)
            subject = envelope.topic
            origin = Origin(envelope.correlation_id or origin.correlation_id, origin.parent_id)
        document = document["payload"]
    return validate(find_topic(request.topic or subject).model, document), origin
