"""Requests between processes, as JSON under `evomesh.rpc.`, outside streams and transactions."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic_core import from_json, to_json

from evomesh.contracts.method import Method, Reply, Request
from evomesh.core.errors import Conflict, EvomeshError, Full, Invalid, NotFound, Unavailable
from evomesh.core.validation import parse_json, validate
from evomesh.infra.messaging.bus import NATS_ERRORS, Bus, max_body_bytes

log = logging.getLogger(__name__)

_ERROR_CODE = "Nats-Service-Error-Code"  # the convention of NATS services
_ERROR = "Nats-Service-Error"
_ANSWERED_BY = "Evomesh-Service"  # a stream that captures a request replies too, but without this
_ERRORS = {str(kind.status): kind for kind in (Invalid, NotFound, Conflict, Full, Unavailable)}


def rpc_subject(service: str, method: str) -> str:
    return f"evomesh.rpc.{service.partition('-')[2]}.{method}"


def is_answer(reply: Msg) -> bool:
    return _ANSWERED_BY in (reply.headers or {})


async def call_method(
    bus: Bus, method: Method[Request, Reply], request: Request, timeout: float = 5, *, service: str | None = None
) -> Reply:
    """Send a request, and raise the server's error if it replies with one.

    No reply raises `Unavailable`, although the request may have had its effect.
    `service` names the process to ask, for a method that several serve.
    """
    service = service or method.service
    body = request.model_dump_json(exclude_unset=True).encode()
    limit = max_body_bytes(bus.client)
    if len(body) > limit:
        raise Invalid(f"The request has {len(body):,} bytes, and the limit is {limit:,}.")
    try:
        reply = await bus.client.request(rpc_subject(service, method.name), body, timeout=timeout)
    except NATS_ERRORS as error:
        raise Unavailable(f"The {service} does not answer.") from error
    if not is_answer(reply):
        raise Unavailable(f"Something other than the {service} answered. No stream may capture evomesh.rpc.>.")
    error_code = (reply.headers or {}).get(_ERROR_CODE)
    if error_code:
        raise _ERRORS.get(error_code, EvomeshError)(from_json(reply.data)["detail"])
    return method.reply_adapter.validate_json(reply.data)


class RpcServer:
    def __init__(self, service: str, clean: Callable[[str], str]) -> None:
        """`clean` takes secrets out of an error."""
        self._service = service
        self._clean = clean
        self._methods: dict[str, Callable[[object], Awaitable[object]]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    def handle(self, method: Method[Request, Reply], handler: Callable[[Request], Awaitable[Reply]]) -> None:
        self._methods[method.name] = lambda document: handler(validate(method.request_model, document))

    async def subscribe(self, client: Client) -> None:
        async def dispatch(message: Msg) -> None:
            task = asyncio.create_task(self._answer(client, message))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

        await client.subscribe(rpc_subject(self._service, "*"), queue=self._service, cb=dispatch)

    async def _answer(self, client: Client, message: Msg) -> None:
        headers: dict[str, str] = {_ANSWERED_BY: self._service}
        try:
            body = await self._result(message, max_body_bytes(client))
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
