"""The shell of every process: its HTTP server, its health, its metrics, and how it starts and stops."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from nats.aio.client import Client
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest

from evomesh import __version__
from evomesh.errors import EvomeshError, Unavailable
from evomesh.messaging.bus import Bus
from evomesh.redaction import Redactor
from evomesh.runtime.access import Guard, refuse_open_door
from evomesh.runtime.ports import listen
from evomesh.secrecy import redactor_for
from evomesh.settings import PORTS, Role, Settings, load_settings
from evomesh.tasks import Job, race
from evomesh.text import storable

log = logging.getLogger(__name__)


class Process:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.bus = Bus(settings, name)
        self.redactor = redactor_for(settings)
        self.jobs: list[Job] = []  # each runs for the life of the process
        self.before_scrape: list[Callable[[], Awaitable[None]]] = []

        self.metrics = CollectorRegistry()
        ProcessCollector(registry=self.metrics)
        self.gauge("evomesh_nats_connected", "1 while the broker is usable.", lambda: self.bus.problem is None)

        # FastAPI's documentation pages load their scripts from the internet.
        self.api = FastAPI(title=name, version=__version__, docs_url=None, redoc_url=None)
        self.api.add_middleware(Guard, settings=settings)
        self.api.add_exception_handler(EvomeshError, self._error_response)
        self.api.add_exception_handler(RequestValidationError, self._error_response)
        self.api.get("/healthz")(self._healthz)
        self.api.get("/metrics", response_class=Response)(self._metrics)

    def gauge(self, name: str, description: str, value: Callable[[], float]) -> None:
        Gauge(name, description, registry=self.metrics).set_function(value)

    async def prepare(self, client: Client) -> Sequence[Job]:
        """Runs on each new connection. The jobs that it returns run while that lasts."""
        return []

    async def stop(self) -> None:
        """Runs on SIGTERM or Ctrl-C, while the connection is still up."""

    async def health(self) -> dict[str, Any]:
        """`status` is `ok`, `degraded` or `unhealthy`; the last two come with a `reason`."""
        if self.bus.problem:
            return {"status": "unhealthy", "reason": self.bus.problem, "service": self.name, "nats": "disconnected"}
        return {"status": "ok", "service": self.name, "nats": "connected"}

    async def serve(self, listener: socket.socket, stopping: asyncio.Event) -> None:
        server = _Server(uvicorn.Config(self.api, log_config=None, lifespan="off", timeout_graceful_shutdown=2))

        async def serve_http() -> None:
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await stopping.wait()
                await self.stop()
            finally:
                server.should_exit = True
                await serving

        await race(serve_http, partial(self.bus.run, self.prepare), *self.jobs)

    async def _healthz(self) -> JSONResponse:
        health = await self.health()
        return JSONResponse(self.redactor.clean(health), 503 if health["status"] == "unhealthy" else 200)

    def _error_response(self, _: Request, error: Exception) -> JSONResponse:
        detail, status = str(error), getattr(error, "status", 500)
        if isinstance(error, RequestValidationError):
            detail, status = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()), 422
        return JSONResponse({"detail": storable(self.redactor.clean(detail))}, status)

    async def _metrics(self) -> Response:
        with suppress(Unavailable, TimeoutError):  # during an outage the other metrics matter most
            async with asyncio.timeout(2):
                for refresh in self.before_scrape:
                    await refresh()
        return Response(generate_latest(self.metrics), media_type=CONTENT_TYPE_LATEST)


def degraded(health: dict[str, Any], *problems: str | None) -> dict[str, Any]:
    """Add the problems with which a process can go on."""
    if health["status"] == "unhealthy" or not any(problems):
        return health
    return health | {"status": "degraded", "reason": " ".join(filter(None, (health.get("reason"), *problems)))}


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process stops the server, not the other way round


class _Discreet(logging.Formatter):
    converter = staticmethod(time.gmtime)

    def __init__(self, role: Role, redactor: Redactor) -> None:
        super().__init__(f"%(asctime)s {role} %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
        self._clean = redactor.clean

    def format(self, record: logging.LogRecord) -> str:
        return str(self._clean(super().format(record)))


def run(role: Role, build: Callable[[Settings], Process]) -> None:
    """The whole life of a process."""

    async def serve(process: Process, listener: socket.socket) -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        await process.serve(listener, stopping)

    try:
        settings = load_settings()
        _start_logging(role, settings)
        refuse_open_door(settings)
        port = settings.port or PORTS[role]
        listener = listen(settings.host, port, f"the {role}", "Stop what uses it, or choose another with --port.")
        log.info("Serving on http://%s:%d", settings.host, port)
        asyncio.run(serve(build(settings), listener))
    except (EvomeshError, OSError) as error:
        sys.exit(f"evomesh: {Redactor(os.environ).clean(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)


def _start_logging(role: Role, settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Discreet(role, redactor_for(settings)))
    logging.basicConfig(level=settings.log_level, handlers=[handler])
    for chatty in (
        "uvicorn",
        "alembic",
        "httpx2",
        "httpcore2",
        "httpx",
        "httpcore",
        "botocore",
        "boto3",
        "s3transfer",
        "urllib3",
    ):
        logging.getLogger(chatty).setLevel(logging.WARNING)
