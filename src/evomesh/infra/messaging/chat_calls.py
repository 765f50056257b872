"""Answering a call to a model, which may take longer than any request should."""

import asyncio
import logging

from evomesh.contracts.workers import POLL_SECONDS, ChatReply
from evomesh.core.completions import ChatError, ChatRequestError, Completion
from evomesh.core.errors import Conflict, EvomeshError, Unavailable

log = logging.getLogger(__name__)


async def poll_completion(completion: asyncio.Future[Completion]) -> ChatReply:
    """A long poll. While the reply is empty, the coordinator asks again under the same id."""
    await asyncio.wait([completion], timeout=POLL_SECONDS)
    if not completion.done():
        return ChatReply()
    if completion.cancelled():
        raise Conflict("The call was cancelled.")
    error = completion.exception()
    if error is None:
        return ChatReply(answer=completion.result())
    if isinstance(error, ChatRequestError):
        return ChatReply(refusal=error.refusal)
    if isinstance(error, EvomeshError):
        return ChatReply(refusal=ChatError(message=str(error), status=503 if isinstance(error, Unavailable) else 400))
    log.error("A call to the model failed", exc_info=error)
    message = f"The model's process failed with {type(error).__name__}. See its log."
    return ChatReply(refusal=ChatError(message=message, status=502))
