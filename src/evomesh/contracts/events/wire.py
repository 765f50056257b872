"""Events as bytes. We send an envelope or the bare payload, and accept both."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import Field, TypeAdapter
from pydantic_core import to_json

from evomesh.contracts.events.fields import Label, Observation, Payload
from evomesh.contracts.events.topics import TOPICS, find_topic
from evomesh.core.clock import Time, now
from evomesh.core.errors import Invalid
from evomesh.core.text import shorten
from evomesh.core.validation import StrictModel, parse_json, validate

# The broker's limit is 1 MiB, and a client whose headers take a message over it is disconnected.
MAX_BODY_BYTES = 900 * 1024
_LABEL = TypeAdapter[str](Label)


class Envelope(StrictModel):
    """Wraps a payload. Two envelopes with one id are one event."""

    id: Annotated[UUID, Field(strict=False)]
    topic: str
    ts: Time
    version: Literal["v1"]
    source: Label
    payload: dict[str, Any]
    correlation_id: Label | None = None
    parent_id: Label | None = None
    actor: str | None = None
    labels: dict[str, str] | list[str] | None = None


@dataclass(frozen=True)
class Origin:
    """What led to an event: the chain that it belongs to, and the event before it."""

    correlation_id: str | None = None
    parent_id: str | None = None


def encode(payload: Payload, event_id: UUID, source: str, origin: Origin, *, bare: bool, **given: Any) -> bytes:
    """`given` are further fields of the envelope."""
    document = payload.as_sent()
    validate(type(payload), document)
    if not bare:
        given.setdefault("ts", now())
        envelope = Envelope(
            id=event_id,
            topic=payload.subject,
            version="v1",
            source=source,
            payload={},
            correlation_id=origin.correlation_id or str(event_id),
            parent_id=origin.parent_id,
            **given,
        )
        document = envelope.model_dump(mode="json", exclude_none=True) | {"payload": document}
    body = to_json(document, inf_nan_mode="null")
    if len(body) > MAX_BODY_BYTES:
        raise Invalid(f"the event has {len(body):,} bytes, and the limit is {MAX_BODY_BYTES:,}")
    return body


def is_enveloped(document: Any) -> bool:
    """Whether it is meant as an envelope, valid or not."""
    return isinstance(document, dict) and "payload" in document and bool(document.keys() & {"topic", "version", "ts"})


def _is_free_form(subject: str) -> bool:
    """Its payload may have keys such as `payload` and `ts` of its own."""
    return subject in TOPICS and issubclass(TOPICS[subject].model, Observation)


def unwrap(subject: str, body: bytes) -> tuple[Envelope | None, Any]:
    """The envelope, if there is one, and the payload, not yet validated."""
    document = parse_json(body)
    if not is_enveloped(document) or (_is_free_form(subject) and document.get("topic") != subject):
        return None, document
    envelope = validate(Envelope, document)
    if envelope.topic != subject:
        raise Invalid(f"topic: {shorten(envelope.topic, 100)!r} is not the subject that it was sent on")
    return envelope, envelope.payload


def decode(subject: str, body: bytes) -> tuple[Envelope | None, Payload]:
    model = find_topic(subject).model
    envelope, document = unwrap(subject, body)
    return envelope, validate(model, document, "payload" if envelope else "")


def peek_origin(body: bytes, event_id: str | None = None) -> Origin:
    """The correlation id and the id of an invalid message, as far as they can be read."""
    try:
        document = parse_json(body)
    except Invalid:
        document = None
    fields = document if isinstance(document, dict) else {}
    correlation_id = None
    with suppress(ValueError):
        event_id = str(UUID(str(fields.get("id"))))
    with suppress(ValueError):
        correlation_id = _LABEL.validate_python(fields.get("correlation_id"))
    return Origin(correlation_id or event_id, event_id)
