"""The connection to NATS. After any failure it is dropped, opened again and set up from scratch."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from evomesh.contracts.events.wire import MAX_BODY_BYTES
from evomesh.core.concurrency import AsyncFunction, race
from evomesh.core.errors import EvomeshError, Unavailable
from evomesh.core.hosts import without_secrets
from evomesh.core.settings import Settings
from evomesh.infra.messaging.credentials import connect_options

log = logging.getLogger(__name__)

NATS_ERRORS = (nats.errors.Error, OSError)  # asyncio's TimeoutError is an OSError

_RETRY_SECONDS = 0.5
_HEADER_BYTES = 160  # more than any headers of ours


class _TolerantClient(Client):
    """nats-py stops reading for good at a header or subject that it can't decode, and a stream delivers that again."""

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        try:
            return await super()._process_headers(headers)
        except (ValueError, IndexError):
            return None

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Msg:
        subject, reply = (name.decode(errors="replace").encode() for name in (subject, reply))
        message: Msg = super()._build_message(sid, subject, reply, data, headers)
        return message


def max_body_bytes(client: Client) -> int:
    """The server counts headers too, and hangs up on a client that goes over its limit."""
    return min(MAX_BODY_BYTES, client.max_payload - _HEADER_BYTES)


def replicas(client: Client, settings: Settings) -> int:
    """The number of replicas for the streams that evomesh creates."""
    return settings.replicas or (3 if client._server_info.get("cluster") else 1)


async def connect(settings: Settings, name: str, closed: asyncio.Event | None = None) -> Client:
    """Try once, for a bounded time. The client never reconnects by itself."""
    url = settings.broker_url
    causes: list[Exception] = []

    async def on_error(error: Exception) -> None:
        causes[:] = [error]

    async def on_close() -> None:
        if closed:
            closed.set()

    client = _TolerantClient()
    try:
        await client.connect(
            [server.strip() for server in url.split(",")] if "," in url else url,
            name=name,
            error_cb=on_error,
            closed_cb=on_close,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            connect_timeout=3,
            ping_interval=5,
            max_outstanding_pings=2,
            **connect_options(settings),
        )
    except (*NATS_ERRORS, ValueError) as error:
        cause = causes[0] if causes else error
        raise Unavailable(f"Can't reach NATS at {without_secrets(url)}: {str(cause) or 'no answer'}") from error
    return client


async def disconnect(client: Client) -> None:
    with suppress(*NATS_ERRORS):
        await asyncio.wait_for(client.close(), 2)


class Bus:
    def __init__(self, settings: Settings, name: str) -> None:
        self._settings = settings
        self._url = settings.broker_url
        self._name = name
        self._client: Client | None = None
        self.problem: str | None = f"Connecting to NATS at {without_secrets(self._url)}"

    @property
    def client(self) -> Client:
        if self._client is None:
            raise Unavailable(self.problem)
        return self._client

    async def run(self, prepare: Callable[[Client], Awaitable[Sequence[AsyncFunction]]]) -> NoReturn:
        """Stay connected for ever. `prepare` sets up each connection, and returns the jobs to run while it lasts."""
        while True:
            try:
                await self._session(prepare)
            except (EvomeshError, *NATS_ERRORS) as error:
                problem = str(error) if isinstance(error, EvomeshError) else f"NATS failed: {error!r}"
                if problem != self.problem:
                    log.warning("%s. Trying again.", problem.rstrip("."))
                self.problem = problem
            except Exception as error:
                log.exception("The connection's work failed. Connecting again.")
                self.problem = f"The {self._name} failed with {type(error).__name__}. See its log."
            await asyncio.sleep(_RETRY_SECONDS)

    async def _session(self, prepare: Callable[[Client], Awaitable[Sequence[AsyncFunction]]]) -> None:
        closed = asyncio.Event()
        client = await connect(self._settings, self._name, closed)
        try:
            jobs = await prepare(client)
            await client.flush()
            self._client = client
            self.problem = None
            log.info("Connected to NATS at %s", without_secrets(self._url))
            await race(closed.wait, *jobs)
            raise Unavailable("The connection to NATS was lost")
        finally:
            self._client = None
            self.problem = self.problem or "The connection to NATS was closed"
            await disconnect(client)
