"""The worker's calls to the coordinator. They are idempotent, and are repeated until answered."""

import logging

from tenacity import RetryCallState, retry, retry_if_exception_type, wait_fixed

from evomesh.contracts.method import Method, Reply, Request
from evomesh.core.errors import Unavailable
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
