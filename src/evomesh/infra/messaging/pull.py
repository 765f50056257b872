"""Pulling from a durable consumer. nats-py's `fetch` takes any message with a `Status` header for the server's own."""

import asyncio
from contextlib import suppress
from itertools import count

from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic_core import to_json

FETCH_SIZE = 500
_BATCH_BYTES = 8 * 2**20
_WAIT_SECONDS = 5
_NO_MESSAGES = ("404", "408")


class Puller:
    def __init__(self, client: Client, stream: str, consumer: str) -> None:
        self._client = client
        self._inbox = client.new_inbox()
        self._request_subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        self._arrived: asyncio.Queue[Msg] = asyncio.Queue()
        self._numbers = count()

    async def subscribe(self) -> None:
        await self._client.subscribe(f"{self._inbox}.*", cb=self._arrived.put)

    async def fetch(self, max_messages: int = FETCH_SIZE) -> list[Msg]:
        """Wait for one message, and also return those that are already pending."""
        messages: list[Msg] = []
        while not messages:
            messages, status = await self._pull(1, expires=_WAIT_SECONDS * 10**9)
            if not messages and status not in _NO_MESSAGES:
                await asyncio.sleep(0.5)  # the consumer is gone or moving, and its owner will recreate it
        backlog = min(messages[0].metadata.num_pending, max_messages - 1)
        if backlog:
            more, _ = await self._pull(backlog, no_wait=True, max_bytes=_BATCH_BYTES)
            messages += more
        return messages

    async def _pull(self, batch: int, **options: int) -> tuple[list[Msg], str | None]:
        """The messages, and the status with which the server ended the request, if it did."""
        reply = f"{self._inbox}.{next(self._numbers)}"  # tells this request's status from a late one
        await self._client.publish(self._request_subject, to_json({"batch": batch, **options}), reply=reply)
        messages: list[Msg] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(1 if options.get("no_wait") else _WAIT_SECONDS + 1):
                while len(messages) < batch:
                    message = await self._arrived.get()
                    if message.reply.startswith("$JS.ACK."):
                        messages.append(message)
                    elif message.subject == reply:
                        return messages, (message.headers or {}).get("Status")
        return messages, None
