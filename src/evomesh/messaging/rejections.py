"""Listing the messages that a service rejected, and sending one again."""

from typing import Any

from pydantic import Field
from sqlalchemy import func, select, update

from evomesh.errors import Conflict, Invalid, NotFound
from evomesh.events.topics import find_topic
from evomesh.events.wire import Origin, decode
from evomesh.messaging.mailbox import SHOWN_BODY, Mailbox, Transaction
from evomesh.validation import Strict, shorten, validate


class Listing(Strict):
    limit: int = Field(default=50, ge=1, le=100)


class Replay(Strict):
    id: str
    topic: str | None = None  # these two mend the message
    payload: dict[str, Any] | None = None


async def list_rejected(mailbox: Mailbox, listing: Listing) -> list[dict[str, Any]]:
    table = mailbox.tables.rejected
    start = func.substr(table.c.body, 1, 4 * SHOWN_BODY, type_=table.c.body.type).label("body")
    columns = [start if column is table.c.body else column for column in table.c]
    query = select(*columns).order_by(table.c.rejected_at.desc()).limit(listing.limit)
    rows = await mailbox.database.run(lambda sql: sql.execute(query).mappings().all())
    return [
        dict(row) | {"service": mailbox.service, "body": shorten((row["body"] or b"").decode(errors="replace"), 1000)}
        for row in rows
    ]


async def replay(mailbox: Mailbox, request: Replay) -> dict[str, str]:
    """Send it as a new event, once. One that is still invalid stays where it is."""
    table = mailbox.tables.rejected

    def run(tx: Transaction) -> dict[str, str]:
        row = tx.sql.execute(select(table).where(table.c.id == request.id)).first()
        if row is None:
            raise NotFound(f"There is no rejected message {request.id!r}.")
        if row.replayed_as:
            raise Conflict(f"That message was replayed already, as event {row.replayed_as}.")
        subject, origin = request.topic or row.subject, Origin()
        try:
            if request.payload is not None:
                payload = validate(find_topic(subject).model, request.payload)
            else:
                envelope, payload = decode(subject, row.body)
                if envelope:
                    origin = Origin(envelope.correlation_id, str(envelope.id))
        except Invalid as error:
            raise Invalid(
                f"The message is still invalid ({error}). Replay it with a mended payload or topic."
            ) from error
        event_id = str(tx.send(payload, origin))
        tx.sql.execute(update(table).where(table.c.id == row.id).values(replayed_as=event_id))
        return {"published": subject, "id": event_id}

    return await mailbox.transact(run)
