"""Listing the messages that a service rejected, and sending one again."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from sqlalchemy import func, insert, select, update

from evomesh.contracts.events.fields import Payload
from evomesh.contracts.events.topics import find_topic
from evomesh.contracts.events.wire import Envelope, Origin, decode, is_enveloped, peek_origin
from evomesh.core.clock import Time, now
from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.validation import StrictModel, parse_json, sniff_encoding, validate
from evomesh.infra.messaging.mailbox import SHOWN_BODY, Event, Handler, Mailbox, Transaction


class RejectionsQuery(StrictModel):
    limit: int = Field(default=50, ge=1, le=100)
    before: Time | None = None


class RejectionRef(StrictModel):
    id: str


class ReplayRequest(RejectionRef):
    topic: str | None = None  # these two mend the message
    payload: dict[str, Any] | None = None  # bare, or in an envelope


async def list_rejected(mailbox: Mailbox, listing: RejectionsQuery) -> list[dict[str, Any]]:
    table = mailbox.tables.rejected
    start = func.substr(table.c.body, 1, 4 * SHOWN_BODY, type_=table.c.body.type).label("body")
    columns = [start if column is table.c.body else column for column in table.c]
    query = select(*columns).order_by(table.c.rejected_at.desc()).limit(listing.limit)
    query = query.where(table.c.rejected_at < listing.before) if listing.before else query
    rows = await mailbox.database.run(lambda sql: sql.execute(query).mappings().all())
    return [dict(row) | {"service": mailbox.service, "body": mailbox.shown(row["body"] or b"", 1000)} for row in rows]


async def rejected_body(mailbox: Mailbox, ref: RejectionRef) -> dict[str, str]:
    """Whole and with its secrets, since what is mended takes its place."""
    table = mailbox.tables.rejected
    body = await mailbox.database.run(lambda sql: sql.scalar(select(table.c.body).where(table.c.id == ref.id)))
    if body is None:
        raise NotFound(f"There is no rejected message {ref.id!r}.")
    return {"body": body.decode(sniff_encoding(body), errors="replace")}


async def replay(mailbox: Mailbox, handlers: Mapping[str, Handler], request: ReplayRequest) -> dict[str, str]:
    """Send it as a new event, once. One that would be rejected again stays where it is."""
    table = mailbox.tables.rejected

    def run(tx: Transaction) -> dict[str, str]:
        row = tx.sql.execute(select(table).where(table.c.id == request.id)).first()
        if row is None:
            raise NotFound(f"There is no rejected message {request.id!r}.")
        if row.replayed_as:
            raise Conflict(f"That message was replayed already, as event {row.replayed_as}.")
        _claim_event_id(mailbox, tx, row.body)
        try:
            payload, origin = _mend(row.subject, row.body, request)
            if handler := handlers.get(payload.subject):
                with tx.sql.begin_nested() as rehearsal:
                    with (trial := Transaction(mailbox, tx.sql)).all_or_nothing():
                        handler(trial, Event(payload, origin, now()))
                    rehearsal.rollback()
        except (Invalid, Conflict) as error:
            raise type(error)(
                f"The message is still invalid ({error}). Replay it with a mended payload or topic."
            ) from error
        event_id = str(tx.send(payload, origin))
        tx.sql.execute(update(table).where(table.c.id == row.id).values(replayed_as=event_id))
        return {"published": payload.subject, "id": event_id}

    return await mailbox.transact(run)


def _claim_event_id(mailbox: Mailbox, tx: Transaction, body: bytes) -> None:
    """Its sender may mend it too, and send it under the same id. Only the first of the two counts."""
    event_id = peek_origin(body).parent_id
    if event_id is None or not is_enveloped(parse_json(body)):
        return
    inbox = mailbox.tables.inbox
    if tx.sql.scalar(select(inbox.c.key).filter_by(key=event_id)):
        raise Conflict(f"Event {event_id} was handled already: it was mended, and came again.")
    tx.sql.execute(insert(inbox).values(key=event_id, seen_at=now()))


def _mend(subject: str, body: bytes, request: ReplayRequest) -> tuple[Payload, Origin]:
    origin = peek_origin(body)
    if request.topic is None and request.payload is None:
        return decode(subject, body)[1], origin
    document = parse_json(body) if request.payload is None else request.payload
    if is_enveloped(document):
        if request.payload is not None:
            # A topic given beside the envelope mends its version too.
            envelope = validate(
                Envelope, document | ({"topic": request.topic, "version": "v1"} if request.topic else {})
            )
            subject, origin = envelope.topic, Origin(envelope.correlation_id or origin.correlation_id, origin.parent_id)
        document = document["payload"]
    return validate(find_topic(request.topic or subject).model, document), origin
