"""Silence counts against someone only while we could have heard them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from evomesh.core.errors import Unavailable
from evomesh.infra.messaging.bus import Bus

TICK_SECONDS = 0.5


class GracePeriod:
    def __init__(self, bus: Bus, lease: float) -> None:
        self._bus, self._lease = bus, lease
        self.since = self._last_tick = time.monotonic()

    def long_enough(self) -> bool:
        """Whether we have listened for a whole lease. Call it at each tick: a gap means that we were frozen."""
        tick, previous = time.monotonic(), self._last_tick
        self._last_tick = tick
        if self._bus.problem or tick - previous > TICK_SECONDS + self._lease / 2:
            self.since = tick
        return tick - self.since >= self._lease

    @contextmanager
    def deaf_in_outages(self) -> Iterator[None]:
        try:
            yield
        except Unavailable:
            self.since = time.monotonic()
