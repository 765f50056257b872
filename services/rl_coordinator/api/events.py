"""The routes for events: sending one, and the rejected messages of all three services."""

import asyncio
from typing import Any
from uuid import uuid4

from fastapi import APIRouter

from evomesh.contracts.events.topics import SERVICES, ServiceName
from evomesh.contracts.events.wire import Envelope
from evomesh.core.clock import now
from evomesh.core.errors import NotFound, Unavailable
from evomesh.core.validation import validate
from evomesh.infra.messaging.rejections import RejectionRef, RejectionsQuery, ReplayRequest
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.bodies import Body, described
from evomesh.infra.service.service import Service


def router(coordinator: Service) -> APIRouter:
    routes = APIRouter(prefix="/events")

    @routes.post("/publish", openapi_extra=described(Envelope))
    async def publish(body: Body) -> Any:
        """Send an envelope, of which only `topic` and `payload` are required.

        Once this answers, the event goes out even if the broker is down now. With an `id`, sending twice is harmless.
        """
        defaults = {"id": uuid4(), "ts": now(), "version": "v1", "source": coordinator.name}
        envelope = validate(Envelope, body | {key: defaults[key] for key in defaults if body.get(key) is None})
        await coordinator.mailbox.transact(lambda tx: tx.forward(envelope))
        return {"published": envelope.topic, "id": envelope.id}

    @routes.get("/rejected")
    async def rejected(limit: int = 50, before: str | None = None) -> Any:
        """The newest first. `unavailable` names the services that did not answer."""
        listing, unavailable = validate(RejectionsQuery, {"limit": limit, "before": before}), []

        async def ask(service: ServiceName) -> Any:
            try:
                return await call(coordinator.bus, service, "rejected", listing)
            except Unavailable:
                unavailable.append(service)
                return []

        found = [row for rows in await asyncio.gather(*map(ask, SERVICES)) for row in rows]
        newest = sorted(found, key=lambda row: row["rejected_at"], reverse=True)[:limit]
        return {"rejected": newest, "count": len(newest), "unavailable": unavailable}

    @routes.post("/rejected/{rejection_id}/replay")
    async def replay(rejection_id: str, body: Body) -> Any:
        """Send a rejected message again, as a new event. `payload` or `topic` in the body mend it."""
        return await ask_its_holder("replay", validate(ReplayRequest, body | {"id": rejection_id}))

    @routes.get("/rejected/{rejection_id}")
    async def rejected_body(rejection_id: str) -> Any:
        """The message as it came, for mending it. It is neither cut nor redacted."""
        return await ask_its_holder("rejected_body", RejectionRef(id=rejection_id))

    async def ask_its_holder(method: str, request: RejectionRef) -> Any:
        errors: list[NotFound | Unavailable] = []
        for service in SERVICES:
            try:
                return await call(coordinator.bus, service, method, request)
            except (NotFound, Unavailable) as error:
                errors.append(error)
        raise max(errors, key=lambda error: error.status)  # a silent service may be the one that has it

    return routes
