"""Posting failures, publications and new champions to the operator's webhook. Its outage holds up nothing else."""

import html
import logging
from datetime import datetime
from functools import partial
from typing import TypedDict

import httpx2
from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import JsonValue
from sqlalchemy import Connection, delete, insert, select

from evomesh.contracts.events.evolution import ChampionChanged, EvolutionCompleted
from evomesh.contracts.events.feedback import ChallengerChanged
from evomesh.contracts.events.fields import Payload
from evomesh.contracts.events.payloads import ModelPublished, PublishFailed, TrainFailed
from evomesh.contracts.events.wire import decode
from evomesh.core.clock import now
from evomesh.core.concurrency import AsyncFunction
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.hosts import is_local_url
from evomesh.core.logs import log_context
from evomesh.core.text import shorten
from evomesh.infra.messaging.consumer import delivery_of
from evomesh.infra.messaging.mailbox import Delivery, retry_during_outage
from evomesh.infra.service.service import Service
from rl_coordinator.forwarding import Outages, consumer_jobs, event_id

log = logging.getLogger(__name__)

_CONSUMER = "webhook"
_EVENTS = (TrainFailed, PublishFailed, ModelPublished, ChampionChanged, ChallengerChanged, EvolutionCompleted)
_SUBJECTS = [event.subject for event in _EVENTS]
_PERMANENT_REFUSALS = (400, 413, 422)  # a retry with the same body would be refused too


class Notification(TypedDict):
    """The body of a post."""

    text: str
    id: str
    topic: str
    correlation_id: str | None
    payload: dict[str, JsonValue]


def describe(event: Payload) -> str | None:
    """One line for people, or None if the event is not worth a notification."""
    match event:
        case TrainFailed():
            return f"Run {event.training_run_id} has failed. {event.reason}"
        case PublishFailed():
            return f"Run {event.training_run_id} is not published. {event.reason}"
        case ModelPublished():
            published = "its model" if event.model_url else "only its dataset"
            url = event.model_url or event.repo_url
            if url:
                published += f" at {url}"
            verdict = event.gate.reason if event.gate else ""
            return f"Run {event.training_run_id} has published {published}. {verdict}"
        case ChampionChanged(reason="promoted" | "rolled_back"):
            change = "has a new champion:" if event.reason == "promoted" else "is rolled back to"
            return f"{event.environment} {change} {event.training_run_id or 'its base model'}, at {event.model_url}"
        case ChallengerChanged(status="awaiting_approval" | "withdrawn"):
            change = "is withdrawn" if event.status == "withdrawn" else "needs your approval"
            return f"The canary {event.training_run_id} of {event.environment} {change}. {event.explanation}"
        case EvolutionCompleted(status="failed"):
            return f"Population {event.population_id} has failed. {event.reason}"
    return None


class Webhook:
    def __init__(self, service: Service) -> None:
        url = service.settings.webhook_url
        self._url = url.get_secret_value() if url else ""
        self._database = service.database
        self._tables = service.mailbox.tables
        self._redactor = service.redactor
        self.outages = Outages(max_backoff_seconds=60, log_suffix="Trying again.")
        outcomes = ("delivered", "failed", "dropped")
        self._posts = service.metrics.counter("webhook_posts", "Tries to post to the webhook.", outcome=outcomes)

    async def prepare(self, client: Client) -> list[AsyncFunction]:
        self.outages.problems.clear()
        since = await self._database.run(self._enabled_since)
        if since is None:
            return []
        return await consumer_jobs(client, _CONSUMER, _SUBJECTS, partial(self._consume, since), since, fetch_size=1)

    def _enabled_since(self, sql: Connection) -> datetime | None:
        """Store and return since when a webhook has been configured. Earlier events are not posted."""
        subjects = self._tables.subjects
        if not self._url:
            sql.execute(delete(subjects).filter_by(subject=_CONSUMER))
            return None
        since: datetime | None = sql.scalar(select(subjects.c.consumed_since).filter_by(subject=_CONSUMER))
        if since is None:
            since = now()
            sql.execute(insert(subjects).values(subject=_CONSUMER, consumed_since=since))
        return since

    async def _consume(self, since: datetime, subject: str, messages: list[Msg]) -> None:
        for message in messages:
            await self._handle(subject, delivery_of(message), since)
            await message.ack()

    async def _handle(self, subject: str, delivery: Delivery, since: datetime) -> None:
        try:
            envelope, event = decode(delivery.subject, delivery.body)
        except Invalid:
            return
        # The event's own times count too, because a recreated stream is sent the last days' events again.
        times = [delivery.stored_at, envelope.ts if envelope else None, getattr(event, "timestamp", None)]
        text = describe(event)
        if not text or any(time and time < since for time in times):
            return
        text = shorten(self._redactor.clean(text).strip(), 1500)
        notification = Notification(
            text=html.escape(text, quote=False),  # chat services read `<…>` as a link or a mention
            id=event_id(delivery, envelope),
            topic=delivery.subject,
            correlation_id=envelope.correlation_id if envelope else None,
            payload=self._redactor.clean(event.as_sent()),
        )
        with log_context(getattr(event, "training_run_id", None), notification["correlation_id"]):
            await self._post_unless_posted(subject, notification)

    async def _post_unless_posted(self, subject: str, notification: Notification) -> None:
        inbox = self._tables.inbox
        key = f"{_CONSUMER}:{notification['id']}"
        was_posted = select(inbox.c.key).filter_by(key=key)
        if await retry_during_outage(lambda: self._database.run(lambda sql: sql.scalar(was_posted))):
            return
        await self.outages.retry(subject, partial(self._post, notification))
        mark_posted = insert(inbox).values(key=key, seen_at=now())
        await retry_during_outage(lambda: self._database.run(lambda sql: sql.execute(mark_posted)))

    async def _post(self, notification: Notification) -> None:
        """Raises `Unavailable` if a retry may help. No error quotes the URL, which is a secret."""
        try:
            async with (
                httpx2.AsyncClient(timeout=10, trust_env=not is_local_url(self._url)) as http,
                http.stream("POST", self._url, json=notification) as response,
            ):
                status = response.status_code
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            self._posts.labels("failed").inc()
            kind = type(error).__name__
            raise Unavailable(f"The webhook does not answer ({kind}). Check EVOMESH_WEBHOOK_URL.") from None
        if response.is_success:
            self._posts.labels("delivered").inc()
        elif status in _PERMANENT_REFUSALS:
            log.warning("The webhook refuses event %s with HTTP %d, so it is left out.", notification["id"], status)
            self._posts.labels("dropped").inc()
        else:
            self._posts.labels("failed").inc()
            raise Unavailable(f"The webhook answers with HTTP {status}. Check EVOMESH_WEBHOOK_URL.")
