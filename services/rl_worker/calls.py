"""How a call to the model stands. The coordinator asks again, under the call's id, until there is an answer."""

import asyncio
import logging

from evomesh.contracts.workers import POLL_SECONDS, Relayed
from evomesh.core.completions import ChatError, ChatRequestError, Completion
from evomesh.core.errors import Conflict, EvomeshError, Unavailable

log = logging.getLogger(__name__)


async def relayed(call: asyncio.Future[Completion]) -> Relayed:
    await asyncio.wait([call], timeout=POLL_SECONDS)
    if not call.done():
        return Relayed()
    if call.cancelled():
        raise Conflict("The rollout is over.")
    match error := call.exception():
        case None:
            return Relayed(answer=call.result())
        case ChatRequestError():
            return Relayed(refusal=error.refusal)
        case EvomeshError():
            return Relayed(refusal=ChatError(message=str(error), status=503 if isinstance(error, Unavailable) else 400))
    log.error("A call to the model failed", exc_info=error)
    return Relayed(
        refusal=ChatError(message=f"The worker failed with {type(error).__name__}. See its log.", status=502)
    )
