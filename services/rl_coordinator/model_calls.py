"""Asking a worker or an inference server for a completion."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pydantic import BaseModel
from pydantic_core import to_json

from evomesh.contracts.events.topics import INFERENCE, inference_at
from evomesh.contracts.method import Method
from evomesh.contracts.serving import ANSWER_CHAT, CANCEL_CHAT_SUBJECT, ChatCall
from evomesh.contracts.workers import POLL_SECONDS, ChatReply
from evomesh.core.completions import CONTEXT_FULL, ChatRequestError, Completion
from evomesh.core.errors import Conflict, Unavailable
from evomesh.infra.messaging.bus import NATS_ERRORS, Bus, max_body_bytes
from evomesh.infra.messaging.rpc import call_method

Call = TypeVar("Call", bound=BaseModel)
Reply = TypeVar("Reply", bound=ChatReply)

_WAIT_FOR_SERVER_SECONDS = 10  # long enough for one to restart
_RETRY_SECONDS = 0.2


async def ask_model(bus: Bus, method: Method[Call, Reply], call: Call, service: str) -> Reply:
    """A long poll. The reply has no answer while the model is still sampling."""
    limit = max_body_bytes(bus.client)
    if len(to_json(call)) > limit:
        message = f"The messages are over the limit of {limit:,} bytes."
        raise ChatRequestError(message, code=CONTEXT_FULL, param="messages")
    reply = await call_method(bus, method, call, timeout=POLL_SECONDS + 5, service=service)
    if reply.refusal:
        raise ChatRequestError(**reply.refusal.model_dump())
    return reply


async def ask_inference_server(bus: Bus, call: ChatCall) -> Completion:
    """If the server goes away, another samples the reply again, from the same seed."""
    ask = partial(ask_model, bus, ANSWER_CHAT, call)
    server = INFERENCE
    failing_since: float | None = None
    try:
        while True:
            try:
                reply = await ask(server)
            except (Conflict, Unavailable) as error:
                server = INFERENCE
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _WAIT_FOR_SERVER_SECONDS:
                    advice = "Start one with `evomesh serve inference`."
                    raise Unavailable(bus.problem or f"No inference server answers. {advice}") from error
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if reply.answer:
                return reply.answer
            server = inference_at(reply.address)
            failing_since = None
    except asyncio.CancelledError:
        with suppress(Unavailable, *NATS_ERRORS):
            await bus.client.publish(CANCEL_CHAT_SUBJECT, call.id.encode())
        raise
