"""A proxy on loopback that removes the runner's own secrets from an agent's calls to the model."""

import asyncio
import json
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial

import httpx2
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from evomesh.contracts.rollouts import endpoint_path
from evomesh.core.hosts import is_local_url
from evomesh.core.redaction import Redactor
from evomesh.core.secret_patterns import REDACTED

_HOP_BY_HOP_HEADERS = ("host", "connection", "content-length", "transfer-encoding", "expect", "accept-encoding")
_RESPONSE_HEADERS = ("content-type", "cache-control")
_CLIENT_CLOSED_REQUEST = 499


@contextmanager
def redacting_proxy(coordinator_url: str, redactor: Redactor) -> Iterator[str]:
    """Yields the URL that agents call in place of the coordinator's."""
    if not redactor.known:
        yield coordinator_url
        return

    http = httpx2.AsyncClient(
        timeout=httpx2.Timeout(None, connect=15),
        limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
        trust_env=not is_local_url(coordinator_url),
    )
    path = endpoint_path("{rollout}", "{attempt}") + "/{rest:path}"
    route = Route(path, partial(_forward, http, coordinator_url, redactor), methods=["GET", "POST"])
    config = uvicorn.Config(
        Starlette(routes=[route]), log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    port = listener.getsockname()[1]
    # In a thread of its own, since an agent may block the runner's event loop while it waits for the model.
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join(2)


async def _forward(http: httpx2.AsyncClient, coordinator_url: str, redactor: Redactor, request: Request) -> Response:
    url = coordinator_url + request.url.path
    headers = {name: value for name, value in request.headers.items() if name not in _HOP_BY_HOP_HEADERS}
    body = _redact(await request.body(), redactor)
    outgoing = http.build_request(request.method, url, headers=headers, content=body)

    upstream = asyncio.create_task(http.send(outgoing, stream=True))
    disconnect = asyncio.ensure_future(request.receive())
    await asyncio.wait([upstream, disconnect], return_when=asyncio.FIRST_COMPLETED)
    disconnect.cancel()
    if not upstream.done():
        upstream.cancel()  # so that the coordinator counts no turn for a reply that the agent gave up on
        return Response(status_code=_CLIENT_CLOSED_REQUEST)

    try:
        response = upstream.result()
    except httpx2.HTTPError as error:
        message = f"The coordinator does not answer ({type(error).__name__})."
        return JSONResponse({"error": {"message": message, "type": "server_error"}}, 503)
    response_headers = {name: response.headers[name] for name in _RESPONSE_HEADERS if name in response.headers}
    return StreamingResponse(_body_of(response), response.status_code, response_headers)


async def _body_of(response: httpx2.Response) -> AsyncIterator[bytes]:
    try:
        async for chunk in response.aiter_bytes():
            yield chunk
    finally:
        await response.aclose()


def _redact(body: bytes, redactor: Redactor) -> bytes:
    """Replace each known secret, however JSON has escaped it."""
    for secret in sorted(redactor.known, key=len, reverse=True):
        escaped = {json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
        escaped_twice = {json.dumps(form)[1:-1] for form in escaped}  # as in the JSON that a tool returned
        for form in sorted(escaped | escaped_twice, key=len, reverse=True):
            body = body.replace(form.encode(errors="replace"), REDACTED.encode())
    return body
