"""A lease expires only if this process was able to receive heartbeats for all of its length."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from evomesh.core.errors import Unavailable
from evomesh.infra.messaging.bus import Bus

TICK_SECONDS = 0.5


class GracePeriod:
    def __init__(self, bus: Bus, lease: float) -> None:
        self._bus = bus
        self._lease = lease
        self.since = time.monotonic()  # heartbeats could be received from then on
        self._last_tick = self.since

    def has_passed(self) -> bool:
        """Whether we have listened for a whole lease. Call it at each tick: a gap means that we were frozen."""
        tick = time.monotonic()
        previous = self._last_tick
        self._last_tick = tick
        if self._bus.problem or tick - previous > TICK_SECONDS + self._lease / 2:
            self.since = tick
        return tick - self.since >= self._lease

    @contextmanager
    def restart_on_outage(self) -> Iterator[None]:
        try:
            yield
        except Unavailable:
            self.since = time.monotonic()
