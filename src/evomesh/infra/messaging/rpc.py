"""Requests between processes, as JSON under `evomesh.rpc.`, outside streams and transactions."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import BaseModel
from pydantic_core import from_json, to_json

from evomesh.contracts.method import Method, Reply, Request
from evomesh.core.errors import Conflict, EvomeshError, Full, Invalid, NotFound, Unavailable
from evomesh.core.validation import M, parse_json, validate
from evomesh.infra.messaging.bus import NATS_ERRORS, Bus, largest_body

log = logging.getLogger(__name__)

_ERROR_CODE, _ERROR = "Nats-Service-Error-Code", "Nats-Service-Error"  # the convention of NATS services
_ANSWERED_BY = "Evomesh-Service"  # a stream that captures a request replies too, but without this
_ERRORS = {str(kind.status): kind for kind in (Invalid, NotFound, Conflict, Full, Unavailable)}


def rpc_subject(service: str, method: str) -> str:
    return f"evomesh.rpc.{service.partition('-')[2]}.{method}"


def is_answer(reply: Msg) -> bool:
    return _ANSWERED_BY in (reply.headers or {})


async def call_method(
    bus: Bus, method: Method[Request, Reply], request: Request, timeout: float = 5, *, service: str | None = None
) -> Reply:
    """`service` names the process to ask, for a method that several have."""
    document = await call(bus, service or method.service, method.name, request, timeout)
    return method.reply_adapter.validate_json(to_json(document))


async def call(bus: Bus, service: str, method: str, request: BaseModel, timeout: float = 5) -> Any:
    """Ask a service. Its error is raised here; no answer is `Unavailable`, and the request may have had its effect."""
    body = request.model_dump_json(exclude_unset=True).encode()
    if len(body) > (limit := largest_body(bus.client)):
        raise Invalid(f"The request has {len(body):,} bytes, and the limit is {limit:,}.")
    try:
        reply = await bus.client.request(rpc_subject(service, method), body, timeout=timeout)
    except NATS_ERRORS as error:
        raise Unavailable(f"The {service} does not answer.") from error
    if not is_answer(reply):
        raise Unavailable(f"Something other than the {service} answered. No stream may capture evomesh.rpc.>.")
    document = from_json(reply.data)
    if code := (reply.headers or {}).get(_ERROR_CODE):
        raise _ERRORS.get(code, EvomeshError)(document["detail"])
    return document


class RpcServer:
    def __init__(self, service: str, clean: Callable[[str], str]) -> None:
        """`clean` takes secrets out of an error."""
        self._service, self._clean = service, clean
        self._methods: dict[str, Callable[[object], Awaitable[object]]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    def add(self, method: str, model: type[M], answer: Callable[[M], Awaitable[object]]) -> None:
        self._methods[method] = lambda document: answer(validate(model, document))

    def handle(self, method: Method[Request, Reply], handler: Callable[[Request], Awaitable[Reply]]) -> None:
        self.add(method.name, method.request_model, handler)

    async def answer(self, method: str, request: BaseModel) -> object:
        """The same as a call, from inside the process."""
        return await self._methods[method](request.model_dump(exclude_unset=True))

    async def subscribe(self, client: Client) -> None:
        async def dispatch(message: Msg) -> None:
            task = asyncio.create_task(self._answer(client, message))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

        await client.subscribe(rpc_subject(self._service, "*"), queue=self._service, cb=dispatch)

    async def _answer(self, client: Client, message: Msg) -> None:
        headers: dict[str, str] = {_ANSWERED_BY: self._service}
        try:
            body = await self._result(message, largest_body(client))
        except EvomeshError as error:
            body = to_json({"detail": self._clean(str(error)), "status": error.status})
            headers |= {_ERROR_CODE: str(error.status), _ERROR: type(error).__name__}
        if message.reply:
            with suppress(*NATS_ERRORS):  # the caller times out, and asks again
                await client.publish(message.reply, body, headers=headers)

    async def _result(self, message: Msg, limit: int) -> bytes:
        method = self._methods.get(message.subject.rpartition(".")[2])
        if method is None:
            raise NotFound(f"The {self._service} has no such method.")
        try:
            body = to_json(await method(parse_json(message.data or b"{}")))
        except EvomeshError:
            raise
        except Exception as error:
            log.exception("Answering %s failed", message.subject)
            raise EvomeshError(f"The {self._service} failed with {type(error).__name__}. See its log.") from error
        if len(body) > limit:
            raise Invalid("The answer is too large for a NATS message. Ask for less, or use HTTP.")
        return body
