"""The routes for events: sending an event, and the rejected messages (dead letters) of all three services."""

import asyncio
from uuid import uuid4

from fastapi import APIRouter

from evomesh.contracts.events.topics import SERVICES, ServiceName
from evomesh.contracts.events.wire import Envelope
from evomesh.contracts.method import Method, Reply, Request
from evomesh.contracts.service import (
    GET_REJECTED_BODY,
    LIST_REJECTIONS,
    REPLAY_REJECTION,
    RejectedBody,
    Rejection,
    RejectionList,
    RejectionRef,
    RejectionsQuery,
    ReplayRequest,
    SentEvent,
)
from evomesh.core.clock import now
from evomesh.core.errors import NotFound, Unavailable
from evomesh.core.validation import validate
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.messaging.mailbox import Mailbox
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.bodies import Body, openapi_body


def router(bus: Bus, mailbox: Mailbox) -> APIRouter:
    routes = APIRouter(prefix="/events")

    @routes.post("/publish", openapi_extra=openapi_body(Envelope))
    async def publish(body: Body) -> SentEvent:
        """Send an envelope, of which only `topic` and `payload` are required.

        Once this answers, the event goes out even if the broker is down now. With an `id`, sending is idempotent.
        """
        defaults = {"id": uuid4(), "ts": now(), "version": "v1", "source": mailbox.service}
        missing = {name: value for name, value in defaults.items() if body.get(name) is None}
        envelope = validate(Envelope, body | missing)
        await mailbox.transact(lambda tx: tx.forward(envelope))
        return SentEvent(published=envelope.topic, id=str(envelope.id))

    @routes.get("/rejected")
    async def rejected(limit: int = 50, before: str | None = None) -> RejectionList:
        """The newest first. `unavailable` names the services that did not answer."""
        query = validate(RejectionsQuery, {"limit": limit, "before": before})
        unavailable: list[str] = []

        async def ask(service: ServiceName) -> list[Rejection]:
            try:
                return await call_method(bus, LIST_REJECTIONS, query, service=service)
            except Unavailable:
                unavailable.append(service)
                return []

        replies = await asyncio.gather(*map(ask, SERVICES))
        rejections = [rejection for reply in replies for rejection in reply]
        newest = sorted(rejections, key=lambda rejection: rejection.rejected_at, reverse=True)[:limit]
        return RejectionList(rejected=newest, count=len(newest), unavailable=unavailable)

    @routes.post("/rejected/{rejection_id}/replay")
    async def replay(rejection_id: str, body: Body) -> SentEvent:
        """Send a rejected message again, as a new event. `payload` or `topic` in the body replace its own."""
        request = validate(ReplayRequest, body | {"id": rejection_id})
        return await _ask_each_service(bus, REPLAY_REJECTION, request)

    @routes.get("/rejected/{rejection_id}")
    async def rejected_body(rejection_id: str) -> RejectedBody:
        """The message as it came, so that it can be corrected. It is neither cut nor redacted."""
        return await _ask_each_service(bus, GET_REJECTED_BODY, RejectionRef(id=rejection_id))

    return routes


async def _ask_each_service(bus: Bus, method: Method[Request, Reply], request: Request) -> Reply:
    """The reply of the service that holds the rejected message."""
    errors: list[NotFound | Unavailable] = []
    for service in SERVICES:
        try:
            return await call_method(bus, method, request, service=service)
        except (NotFound, Unavailable) as error:
            errors.append(error)
    raise max(errors, key=lambda error: error.status)  # `Unavailable` wins: a silent service may hold the message
