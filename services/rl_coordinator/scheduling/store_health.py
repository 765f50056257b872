"""Whether the artifact store works. While it does not, no run is granted, and none is blamed for a setback."""

import asyncio
import time

from evomesh.contracts.workers import PROBE
from evomesh.infra.storage.artifacts import Artifacts, StoreDown

_WHILE_WELL_SECONDS = 30


class StoreHealth:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts, self._due = artifacts, 0.0
        self.problem: str | None = None

    @property
    def is_well(self) -> bool:
        return bool(self._due) and self.problem is None

    async def tick(self) -> None:
        if self.problem or time.monotonic() >= self._due:
            await self.works()

    async def works(self) -> bool:
        try:
            await asyncio.to_thread(self._artifacts.write, PROBE, b"The coordinator writes this to try the store.\n")
        except (StoreDown, FileNotFoundError) as error:
            self.problem = f"{str(error).rstrip('.')}."
        else:
            self.problem, self._due = None, time.monotonic() + _WHILE_WELL_SECONDS
        return self.problem is None
