"""A background loop that works from the database, so that a missed wake-up only delays it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from evomesh.core.concurrency import wait_at_most
from evomesh.core.errors import Unavailable

log = logging.getLogger(__name__)


class PeriodicTask:
    def __init__(self, work: Callable[[], Awaitable[None]], every: float) -> None:
        self._work = work
        self._interval = every
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> NoReturn:
        while True:
            self._woken.clear()
            try:
                await self._work()
            except Unavailable as error:
                log.debug("Waiting: %s", error)  # /healthz reports it
            except Exception:
                log.exception("Background work failed, and will be tried again")
            await wait_at_most(self._woken, self._interval)
