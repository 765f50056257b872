"""The requests that every service answers: its health, and its rejected messages (dead letters).

They are declared for the coordinator. Pass `service` to ask another.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from evomesh.contracts.events.topics import COORDINATOR
from evomesh.contracts.method import Method
from evomesh.contracts.omitted import OmittedIfNone
from evomesh.core.clock import Time
from evomesh.core.validation import StrictModel


class Health(BaseModel):
    """Each process adds the states of its dependencies as further keys."""

    model_config = ConfigDict(extra="allow")

    status: Literal["ok", "degraded", "unhealthy"]
    service: str
    reason: OmittedIfNone[str] = None


class RejectionsQuery(StrictModel):
    limit: int = Field(default=50, ge=1, le=100)
    before: Time | None = None


class RejectionRef(StrictModel):
    id: str


class ReplayRequest(RejectionRef):
    """`topic` and `payload` replace those of the rejected message."""

    topic: str | None = None
    payload: dict[str, Any] | None = None  # bare, or in an envelope


class Rejection(BaseModel):
    id: str
    service: str
    subject: str
    reason: str
    body: str  # redacted, and cut if long
    rejected_at: Time
    replayed_as: str | None


class RejectionList(BaseModel):
    rejected: list[Rejection]
    count: int
    unavailable: list[str] = Field(description="The services that did not answer.")


class RejectedBody(BaseModel):
    correlation_id: str | None  # of the message, or else of its replay
    body: str


class SentEvent(BaseModel):
    published: str  # its subject
    id: str


GET_HEALTH = Method[StrictModel, Health](COORDINATOR, "health")
LIST_REJECTIONS = Method[RejectionsQuery, list[Rejection]](COORDINATOR, "rejected")
GET_REJECTED_BODY = Method[RejectionRef, RejectedBody](COORDINATOR, "rejected_body")
REPLAY_REJECTION = Method[ReplayRequest, SentEvent](COORDINATOR, "replay")
