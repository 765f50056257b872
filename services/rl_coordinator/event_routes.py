"""The routes for events: sending one, and the rejected messages of all three services."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Depends

from evomesh.errors import NotFound, Unavailable
from evomesh.events.fields import Label
from evomesh.events.topics import SERVICES, ServiceName, find_topic
from evomesh.events.wire import Origin
from evomesh.messaging.rejections import Listing, Replay
from evomesh.messaging.rpc import call
from evomesh.runtime.service import Service
from evomesh.validation import Strict, validate
from rl_coordinator.bodies import json_object

_Body = Annotated[dict[str, Any], Depends(json_object)]


class _Outgoing(Strict):
    topic: str
    payload: dict[str, Any]
    source: Label | None = None
    correlation_id: Label | None = None
    parent_id: Label | None = None


def router(coordinator: Service) -> APIRouter:
    routes = APIRouter(prefix="/events")

    @routes.post("/publish")
    async def publish(body: _Body) -> Any:
        """Send `payload` on `topic`. Once this answers, the event goes out even if the broker is down now."""
        event = validate(_Outgoing, body)
        payload = validate(find_topic(event.topic).model, event.payload, "payload")
        origin = Origin(event.correlation_id, event.parent_id)
        event_id = await coordinator.mailbox.transact(lambda tx: tx.send(payload, origin, event.source))
        return {"published": event.topic, "id": event_id}

    @routes.get("/rejected")
    async def rejected(limit: int = 50) -> Any:
        """The newest first. `unavailable` names the services that did not answer."""
        listing, unavailable = validate(Listing, {"limit": limit}), []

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
    async def replay(rejection_id: str, body: _Body) -> Any:
        """Send a rejected message again, as a new event. `payload` or `topic` in the body mend it."""
        request = validate(Replay, body | {"id": rejection_id})
        errors: list[NotFound | Unavailable] = []
        for service in SERVICES:
            try:
                return await call(coordinator.bus, service, "replay", request)
            except (NotFound, Unavailable) as error:
                errors.append(error)
        raise max(errors, key=lambda error: error.status)  # a silent service may be the one that has it

    return routes
