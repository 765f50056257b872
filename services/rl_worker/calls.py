"""Calls between the worker and the coordinator. Both directions are idempotent, and are repeated until answered."""

import asyncio
import logging

from tenacity import RetryCallState, retry, retry_if_exception_type, wait_fixed

from evomesh.contracts.method import Method, Reply, Request
from evomesh.contracts.workers import POLL_SECONDS, ChatReply
from evomesh.core.completions import ChatError, ChatRequestError, Completion
from evomesh.core.errors import Conflict, EvomeshError, Unavailable
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.messaging.rpc import call_method

log = logging.getLogger(__name__)

ROLLOUT_OVER = "The rollout is over."


def _log_retry(state: RetryCallState) -> None:
    assert state.outcome
    log.warning("%s Trying again.", state.outcome.exception())


@retry(retry=retry_if_exception_type(Unavailable), wait=wait_fixed(1), before_sleep=_log_retry)
async def call_until_answered(bus: Bus, method: Method[Request, Reply], request: Request) -> Reply:
    return await call_method(bus, method, request)


async def poll_completion(completion: asyncio.Future[Completion]) -> ChatReply:
    """A long poll. While the reply is empty, the coordinator asks again under the same id."""
    await asyncio.wait([completion], timeout=POLL_SECONDS)
    if not completion.done():
        return ChatReply()
    if completion.cancelled():
        raise Conflict(ROLLOUT_OVER)
    error = completion.exception()
    if error is None:
        return ChatReply(answer=completion.result())
    if isinstance(error, ChatRequestError):
        return ChatReply(refusal=error.refusal)
    if isinstance(error, EvomeshError):
        return ChatReply(refusal=ChatError(message=str(error), status=503 if isinstance(error, Unavailable) else 400))
    log.error("A call to the model failed", exc_info=error)
    message = f"The worker failed with {type(error).__name__}. See its log."
    return ChatReply(refusal=ChatError(message=message, status=502))
