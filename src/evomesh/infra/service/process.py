"""The shell of every process: its HTTP server, its health, its metrics, and how it starts and stops."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from nats.aio.client import Client
from prometheus_client import CONTENT_TYPE_LATEST

from evomesh.contracts.service import Health
from evomesh.core.concurrency import AsyncFunction, race
from evomesh.core.errors import EvomeshError, Superseded
from evomesh.core.logs import start_logging
from evomesh.core.operator_secrets import redactor_for
from evomesh.core.redaction import Redactor
from evomesh.core.settings import PORTS, Role, Settings, load_settings
from evomesh.core.text import storable
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.metrics import Metrics
from evomesh.infra.service.access import AccessMiddleware, require_token_off_loopback
from evomesh.infra.service.ports import listen

log = logging.getLogger(__name__)

_STATUSES = "ok", "degraded", "unhealthy"


class Process:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.bus = Bus(settings, name)
        self.redactor = redactor_for(settings)
        self.jobs: list[AsyncFunction] = []  # each runs for the life of the process

        self.metrics = Metrics()
        self.metrics.callback_gauge("nats_connected", "1 while the broker is usable.", lambda: self.bus.problem is None)
        self._status = self.metrics.gauge("health", "1 for the status that /healthz gives.", status=_STATUSES)
        self.metrics.before_scrape.append(self._update_status_metric)

        # FastAPI's documentation pages load their scripts from the internet.
        self.api = FastAPI(title=name, version=version("evomesh"), docs_url=None, redoc_url=None)
        self.api.add_middleware(AccessMiddleware, settings=settings)
        self.api.add_exception_handler(EvomeshError, self._error_response)
        self.api.add_exception_handler(RequestValidationError, self._error_response)
        self.api.get("/healthz", response_model=Health)(self._healthz)
        self.api.get("/metrics", response_class=Response)(self._metrics)

    async def prepare(self, client: Client) -> Sequence[AsyncFunction]:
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

        await race(serve_http, self.work)

    async def work(self) -> None:
        """Everything that the process does beside serving HTTP."""
        await race(partial(self.bus.run, self.prepare), *self.jobs)

    async def public_health(self) -> dict[str, Any]:
        return dict(self.redactor.clean(await self.health()))

    async def _healthz(self) -> JSONResponse:
        health = await self.public_health()
        return JSONResponse(health, 503 if health["status"] == "unhealthy" else 200)

    def _error_response(self, _: Request, error: Exception) -> JSONResponse:
        detail = str(error)
        status = getattr(error, "status", 500)
        if isinstance(error, RequestValidationError):
            detail = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
            status = 422
        return JSONResponse({"detail": storable(self.redactor.clean(detail))}, status)

    async def _metrics(self) -> Response:
        return Response(await self.metrics.scrape(), media_type=CONTENT_TYPE_LATEST)

    async def _update_status_metric(self) -> None:
        found = "unhealthy"  # if the check times out
        try:
            found = (await self.health())["status"]
        finally:
            for status in _STATUSES:
                self._status.labels(status).set(status == found)


def degraded(health: dict[str, Any], *problems: str | None) -> dict[str, Any]:
    """Add the problems with which a process can go on."""
    if health["status"] == "unhealthy" or health.get("standby") or not any(problems):
        return health
    return health | {"status": "degraded", "reason": " ".join(filter(None, (health.get("reason"), *problems)))}


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process stops the server, not the other way round


def run(role: Role, build: Callable[[Settings], Process]) -> None:
    """The whole life of a process."""

    async def serve(process: Process, listener: socket.socket) -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        gc.freeze()  # or each full collection would go through all imported modules, and pause the process
        gc.enable()
        await process.serve(listener, stopping)

    try:
        settings = load_settings()
        start_logging(role, settings.log_level, settings.log_format, redactor_for(settings).clean)
        require_token_off_loopback(settings)
        port = settings.port or PORTS[role]
        listener = listen(settings.host, port, f"the {role}", "Stop what uses it, or choose another with --port.")
        log.info("Serving on http://%s:%d", settings.host, port)
        gc.disable()  # a worker imports torch now, and collections would take a quarter of that time
        asyncio.run(serve(build(settings), listener))
    except Superseded as error:
        log.warning("%s This one starts again, as a standby.", error)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    except (EvomeshError, OSError) as error:
        sys.exit(f"evomesh: {Redactor(os.environ).clean(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
