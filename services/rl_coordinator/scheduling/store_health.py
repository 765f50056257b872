"""Whether the artifact store works. During an outage no run is leased, and no failed attempt counts as lost."""

import asyncio
import time

from evomesh.contracts.workers import STORE_PROBE_KEY
from evomesh.infra.storage.artifacts import Artifacts, StoreDown

_CHECK_INTERVAL_SECONDS = 30  # while the store is healthy


class StoreHealth:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._next_check = 0.0
        self.is_healthy = False  # until the first check
        self.problem: str | None = None

    async def check_if_due(self) -> None:
        if not self.is_healthy or time.monotonic() >= self._next_check:
            await self.check()

    async def check(self) -> bool:
        """Write a small file, and return whether that worked."""
        try:
            await asyncio.to_thread(
                self._artifacts.write, STORE_PROBE_KEY, b"The coordinator writes this to try the store.\n"
            )
        except (StoreDown, FileNotFoundError) as error:
            self.problem = f"{str(error).rstrip('.')}."
        else:
            self.problem = None
            self._next_check = time.monotonic() + _CHECK_INTERVAL_SECONDS
        self.is_healthy = self.problem is None
        return self.is_healthy
