"""What the webhook and the copy in Supabase share: reading events from the broker, and waiting through outages."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from functools import partial
from typing import NoReturn, TypeVar
from uuid import NAMESPACE_URL, uuid5

from nats.aio.client import Client
from nats.aio.msg import Msg
from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from evomesh.contracts.events.wire import Envelope
from evomesh.core.concurrency import AsyncFunction
from evomesh.core.errors import Unavailable
from evomesh.infra.messaging.mailbox import Delivery
from evomesh.infra.messaging.pull import FETCH_SIZE, Puller
from evomesh.infra.messaging.streams import consumer_name, ensure_consumer, ensure_streams

log = logging.getLogger(__name__)

T = TypeVar("T")


async def consumer_jobs(
    client: Client,
    name: str,
    subjects: Iterable[str],
    handle: Callable[[str, list[Msg]], Awaitable[None]],
    since: datetime | None = None,
    fetch_size: int = FETCH_SIZE,
) -> list[AsyncFunction]:
    """A job for each subject. `handle` gets the subject and each fetch, and acknowledges the messages."""
    jetstream = client.jetstream(timeout=5)
    routes = await ensure_streams(jetstream, 1)

    async def consume(subject: str) -> NoReturn:
        puller = Puller(client, routes[subject].stream, consumer_name(name, subject))
        await puller.subscribe()
        while True:
            await handle(subject, await puller.fetch(fetch_size))

    jobs: list[AsyncFunction] = []
    for subject in subjects:
        await ensure_consumer(jetstream, consumer_name(name, subject), routes[subject], since)
        jobs.append(partial(consume, subject))
    return jobs


def event_id(delivery: Delivery, envelope: Envelope | None) -> str:
    """A bare event from another system has no id, so its place in the stream gives it one."""
    if envelope:
        return str(envelope.id)
    return delivery.header_id or str(uuid5(NAMESPACE_URL, delivery.position))


class Outages:
    """Retries with exponential backoff. Meanwhile the error is the problem that /healthz reports."""

    def __init__(self, max_backoff_seconds: float, log_suffix: str) -> None:
        self._backoff = wait_exponential(max=max_backoff_seconds)
        self._log_suffix = log_suffix
        self.problems: dict[str, str] = {}  # by the source of what waits, such as a subject

    @property
    def problem(self) -> str | None:
        return next(iter(self.problems.values()), None)

    async def retry(self, source: str, work: Callable[[], Awaitable[T]]) -> T:
        """Call `work` until it no longer raises `Unavailable`."""

        async def try_once() -> T:
            try:
                result = await work()
            except Unavailable as error:
                if str(error) not in self.problems.values():
                    log.warning("%s %s", error, self._log_suffix)
                self.problems[source] = str(error)
                raise
            self.problems.pop(source, None)
            return result

        return await AsyncRetrying(retry=retry_if_exception_type(Unavailable), wait=self._backoff)(try_once)
