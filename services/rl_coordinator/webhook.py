"""Posting failures, publications and new champions to the operator's webhook. Its outage holds up nothing else."""

import asyncio
import html
import logging
from datetime import datetime
from functools import partial
from typing import Any, NoReturn
from uuid import NAMESPACE_URL, uuid5

import httpx2
from nats.aio.client import Client
from sqlalchemy import Connection, delete, insert, select

from evomesh.contracts.events.evolution import ChampionChanged, EvolutionCompleted
from evomesh.contracts.events.fields import Payload
from evomesh.contracts.events.payloads import ModelPublished, PublishFailed, TrainFailed
from evomesh.contracts.events.wire import decode
from evomesh.core.clock import now
from evomesh.core.concurrency import Job
from evomesh.core.errors import Invalid
from evomesh.core.hosts import is_local_url
from evomesh.core.logs import about
from evomesh.core.text import shorten
from evomesh.infra.messaging.consumer import delivery_of
from evomesh.infra.messaging.mailbox import Delivery, retry_during_outage
from evomesh.infra.messaging.pull import Puller
from evomesh.infra.messaging.streams import Route, consumer_name, ensure_consumer, ensure_streams
from evomesh.infra.service.service import Service

log = logging.getLogger(__name__)

_READER = "webhook"
_MODELS = TrainFailed, PublishFailed, ModelPublished, ChampionChanged, EvolutionCompleted
_NOT_THIS_ONE = 400, 413, 422  # it would refuse the same body for ever
_LONGEST_PAUSE = 60


def news(event: Payload) -> str | None:
    """One line for people, if the event is worth telling."""
    match event:
        case TrainFailed():
            return f"Run {event.training_run_id} has failed. {event.reason}"
        case PublishFailed():
            return f"Run {event.training_run_id} is not published. {event.reason}"
        case ModelPublished():
            what, where = ("its model", event.model_url) if event.model_url else ("only its dataset", event.repo_url)
            what += f" at {where}" * bool(where)
            return f"Run {event.training_run_id} has published {what}. {event.gate.reason if event.gate else ''}"
        case ChampionChanged(reason="promoted" | "rolled_back"):
            how = "has a new champion:" if event.reason == "promoted" else "is rolled back to"
            return f"{event.environment} {how} {event.training_run_id or 'its base model'}, at {event.model_url}"
        case EvolutionCompleted(status="failed"):
            return f"Population {event.population_id} has failed. {event.reason}"
    return None


class Webhook:
    def __init__(self, service: Service) -> None:
        self._database, self._tables, self._clean = service.database, service.mailbox.tables, service.redactor.clean
        self._url = service.settings.webhook_url.get_secret_value() if service.settings.webhook_url else ""
        self._problems: dict[str, str] = {}
        outcomes = "delivered", "failed", "dropped"
        self._posts = service.metrics.counter("webhook_posts", "Tries to post to the webhook.", outcome=outcomes)

    @property
    def problem(self) -> str | None:
        return next(iter(self._problems.values()), None)

    async def prepare(self, client: Client) -> list[Job]:
        self._problems = {}
        if (since := await self._database.run(self._switch)) is None:
            return []
        jetstream = client.jetstream(timeout=5)
        routes = await ensure_streams(jetstream, 1)
        for model in _MODELS:
            await ensure_consumer(jetstream, consumer_name(_READER, model.subject), routes[model.subject], since)
        return [partial(self._consume, client, model.subject, routes[model.subject], since) for model in _MODELS]

    def _switch(self, sql: Connection) -> datetime | None:
        """Since when there has been a webhook. What came before is no news."""
        subjects = self._tables.subjects
        if not self._url:
            sql.execute(delete(subjects).filter_by(subject=_READER))
            return None
        since: datetime | None = sql.scalar(select(subjects.c.consumed_since).filter_by(subject=_READER))
        if since is None:
            sql.execute(insert(subjects), {"subject": _READER, "consumed_since": (since := now())})
        return since

    async def _consume(self, client: Client, subject: str, route: Route, since: datetime) -> NoReturn:
        puller = Puller(client, route.stream, consumer_name(_READER, subject))
        await puller.subscribe()
        while True:
            for message in await puller.fetch(1):
                if body := self._body(delivery_of(message), since):
                    with about(body["payload"].get("training_run_id"), body["correlation_id"]):
                        await self._post_once(subject, body)
                await message.ack()

    def _body(self, delivery: Delivery, since: datetime) -> dict[str, Any] | None:
        try:
            envelope, event = decode(delivery.subject, delivery.body)
        except Invalid:
            return None
        # By its own time too: a stream that is made anew is sent the last days' events again.
        times = delivery.stored_at, envelope.ts if envelope else None, getattr(event, "timestamp", None)
        if min(filter(None, times)) < since or not (text := news(event)):
            return None
        return {
            # Chat services read `<…>` as a link or a mention.
            "text": html.escape(shorten(self._clean(text).strip(), 1500), quote=False),
            "id": str(envelope.id if envelope else delivery.header_id or uuid5(NAMESPACE_URL, delivery.position)),
            "topic": delivery.subject,
            "correlation_id": envelope and envelope.correlation_id,
            "payload": self._clean(event.as_sent()),
        }

    async def _post_once(self, subject: str, body: dict[str, Any]) -> None:
        inbox, key, pause = self._tables.inbox, f"{_READER}:{body['id']}", 0.5
        if await retry_during_outage(
            lambda: self._database.run(lambda sql: sql.scalar(select(inbox.c.key).filter_by(key=key)))
        ):
            return
        while problem := await self._post(body):
            self._posts.labels("failed").inc()
            if problem not in self._problems.values():
                log.warning("%s Trying again.", problem)
            self._problems[subject] = problem
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        self._problems.pop(subject, None)
        noted = insert(inbox).values(key=key, seen_at=now())
        await retry_during_outage(lambda: self._database.run(lambda sql: sql.execute(noted)))

    async def _post(self, body: dict[str, Any]) -> str | None:
        """What went wrong, if another try may help. It never quotes the URL, which is a secret."""
        try:
            async with (
                httpx2.AsyncClient(timeout=10, trust_env=not is_local_url(self._url)) as http,
                http.stream("POST", self._url, json=body) as response,
            ):
                status = response.status_code
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            return f"The webhook does not answer ({type(error).__name__}). Check EVOMESH_WEBHOOK_URL."
        if status in _NOT_THIS_ONE:
            log.warning("The webhook refuses event %s with HTTP %d, so it is left out.", body["id"], status)
        elif not response.is_success:
            return f"The webhook answers with HTTP {status}. Check EVOMESH_WEBHOOK_URL."
        self._posts.labels("delivered" if response.is_success else "dropped").inc()
        return None
