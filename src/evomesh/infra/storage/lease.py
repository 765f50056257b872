"""One copy of a service is active, and any other waits as a standby.

No wall clock decides: a standby counts the seconds for which the holder has not renewed.
"""

import asyncio
import fcntl
import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn
from uuid import uuid4

from sqlalchemy import Column, Connection, Table, select, update

from evomesh.core.clock import now
from evomesh.core.errors import Superseded, Unavailable
from evomesh.infra.storage.database import Database

log = logging.getLogger(__name__)

STANDBY = "Another copy of this service is active. This one is a standby, and takes over if that one stops."

_POLL_SECONDS = 0.5
_CLOCK_SLACK = timedelta(seconds=2)
_JUMP_AHEAD = timedelta(seconds=10)


@dataclass(frozen=True)
class Timers:
    """A service's stored times that a jump of the clock would upset."""

    due: Sequence[Column[Any]] = ()  # reset if the clock is set back before them
    waiting_since: Sequence[Column[Any]] = ()  # also if it jumps ahead, since something fails when they run out


class Lease:
    def __init__(self, database: Database, table: Table, folder: Path, seconds: float, timers: Timers) -> None:
        self._database = database
        self._table = table
        self._folder = folder
        self._seconds = seconds
        self._timers = timers
        self._id = uuid4().hex
        self._read = select(table)
        self._lock: IO[bytes] | None = None
        self.is_standby = False

    async def acquire(self) -> None:
        """From its return on, every transaction of the database is fenced."""
        self._database.pause("The service is starting.")
        self._lock_own_file()
        seen = None
        since = time.monotonic()
        while True:
            expired = seen if time.monotonic() - since > self._seconds else None
            try:
                holder_state = await self._database.run_unfenced(partial(self._try_to_take, expired))
            except Unavailable as error:  # the holder can't renew either
                self._database.pause(str(error))
                since = time.monotonic()
            else:
                if holder_state is None:
                    break
                if holder_state != seen:
                    seen = holder_state
                    since = time.monotonic()
                if not self.is_standby:
                    log.warning(STANDBY)
                self.is_standby = True
                self._database.pause(STANDBY)
            await asyncio.sleep(_POLL_SECONDS)
        if self.is_standby:
            log.info("This copy takes over.")
        self.is_standby = False
        self._database.resume(self._fence)
        for file in self._folder.glob("*"):
            if self._has_died(file.name):
                file.unlink(missing_ok=True)

    async def keep(self) -> NoReturn:
        """Raises `Superseded`."""
        renewal = update(self._table).values(renewals=self._table.c.renewals + 1)
        while True:
            await asyncio.sleep(self._seconds / 5)
            try:
                await self._database.run(lambda sql: sql.execute(renewal.values(renewed_at=now())))
            except Superseded:
                raise
            except Unavailable as error:
                log.debug("The lease is not renewed: %s", error)

    async def release(self) -> None:
        own = update(self._table).filter_by(holder=self._id).values(holder=None)
        with self._lock or nullcontext(), suppress(Unavailable):
            await self._database.run_unfenced(lambda sql: sql.execute(own))
            (self._folder / self._id).unlink(missing_ok=True)

    def _try_to_take(self, expired: tuple[str, int] | None, sql: Connection) -> tuple[str, int] | None:
        """Returns the other holder and its renewals, or None if the lease is ours now."""
        lease = sql.execute(self._read).one()
        holder_state = (lease.holder, lease.renewals)
        if lease.holder not in (None, self._id) and holder_state != expired and not self._has_died(lease.holder):
            return holder_state
        sql.execute(update(self._table).values(holder=self._id, renewed_at=lease.renewed_at or now()))
        return None

    def _fence(self, sql: Connection) -> None:
        """A service's transactions run one at a time, also across processes, so the lease holds until this one ends."""
        lease = sql.execute(self._read).one()
        if lease.holder != self._id:
            raise Superseded("Another copy of this service has taken over.")
        moment = now()
        if moment < lease.renewed_at - _CLOCK_SLACK:
            log.warning("The clock was set back by %s.", lease.renewed_at - moment)
            for timer in (*self._timers.due, *self._timers.waiting_since):
                sql.execute(update(timer.table).where(timer > moment).values({timer: moment}))
        elif moment > lease.renewed_at + timedelta(seconds=self._seconds) + _JUMP_AHEAD:  # or the service was away
            for timer in self._timers.waiting_since:
                sql.execute(update(timer.table).where(timer.is_not(None)).values({timer: moment}))
        else:
            return
        sql.execute(update(self._table).values(renewed_at=moment))

    def _lock_own_file(self) -> None:
        """The system drops the lock when we die. So a successor with the same folder need not wait."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock = (self._folder / self._id).open("wb")
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def _has_died(self, holder: str) -> bool:
        try:
            with (self._folder / holder).open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # it lives, or on another machine
            return False
        return True
