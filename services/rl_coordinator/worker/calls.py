"""How a call to the model stands. The coordinator asks again, under the call's id, until there is an answer."""

import asyncio
import logging

from evomesh.completions.forms import Answer, Refusal, Refused
from evomesh.errors import Conflict, EvomeshError, Unavailable
from rl_coordinator.protocol import POLL_SECONDS, Relayed

log = logging.getLogger(__name__)


async def relayed(call: asyncio.Future[Answer]) -> Relayed:
    await asyncio.wait([call], timeout=POLL_SECONDS)
    if not call.done():
        return Relayed()
    if call.cancelled():
        raise Conflict("The rollout is over.")
    match error := call.exception():
        case None:
            return Relayed(answer=call.result())
        case Refused():
            return Relayed(refusal=error.refusal)
        case EvomeshError():
            return Relayed(refusal=Refusal(message=str(error), status=503 if isinstance(error, Unavailable) else 400))
    log.error("A call to the model failed", exc_info=error)
    return Relayed(refusal=Refusal(message=f"The worker failed with {type(error).__name__}. See its log.", status=502))
