"""A proxy on loopback, through which an agent's calls to the model lose the runner's own secrets."""

import asyncio
import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from evomesh.contracts.rollouts import endpoint_path
from evomesh.core.hosts import is_local_url
from evomesh.core.redaction import Redactor
from evomesh.core.secret_patterns import MARK

_OF_ONE_HOP = ("host", "connection", "content-length", "transfer-encoding", "expect", "accept-encoding")
_PASSED_BACK = ("content-type", "cache-control")


@contextmanager
def proxy_for(url: str, redactor: Redactor) -> Iterator[str]:
    """Gives the address to use in place of the coordinator's."""
    if not redactor.known:
        yield url
        return
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=2)
    http = httpx2.AsyncClient(timeout=httpx2.Timeout(None, connect=15), limits=limits, trust_env=not is_local_url(url))

    async def forward(request: Request) -> Response:
        headers = {name: value for name, value in request.headers.items() if name not in _OF_ONE_HOP}
        body = _cleaned(await request.body(), redactor)
        asking = asyncio.create_task(
            http.request(request.method, url + request.url.path, headers=headers, content=body)
        )
        hanging_up = asyncio.ensure_future(request.receive())
        await asyncio.wait([asking, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        hanging_up.cancel()
        if asking.cancel():  # so the coordinator counts no turn for an answer that the agent gave up on
            return Response(status_code=499)
        try:
            answer = asking.result()
        except httpx2.HTTPError as error:
            words = f"The coordinator does not answer ({type(error).__name__})."
            return JSONResponse({"error": {"message": words, "type": "server_error"}}, 503)
        passed_back = {name: answer.headers[name] for name in _PASSED_BACK if name in answer.headers}
        return Response(answer.content, answer.status_code, passed_back)

    route = Route(endpoint_path("{rollout}", "{attempt}") + "/{rest:path}", forward, methods=["GET", "POST"])
    config = uvicorn.Config(
        Starlette(routes=[route]), log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    # In a thread of its own, since an agent may block the runner's event loop while it waits for the model.
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(2)


def _cleaned(body: bytes, redactor: Redactor) -> bytes:
    for secret in sorted(redactor.known, key=len, reverse=True):
        once = {json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
        twice = {json.dumps(form)[1:-1] for form in once}  # as in the JSON that a tool returned
        for form in sorted(once | twice, key=len, reverse=True):
            body = body.replace(form.encode(errors="replace"), MARK.encode())
    return body
