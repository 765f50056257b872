"""The coordinator's side of the workers: it answers their requests, and notices when one falls silent."""

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

from evomesh.errors import Conflict, Invalid
from evomesh.messaging.bus import NATS_ERRORS
from evomesh.messaging.mailbox import Transaction
from evomesh.runs import Manifest
from evomesh.runtime.hearing import TICK_SECONDS, Hearing
from evomesh.runtime.service import Service
from evomesh.storage.artifacts import Artifacts
from rl_coordinator import attempts, janitor, runs
from rl_coordinator.protocol import OFFERS, Attempt, Claim, Grant, Heartbeat, Progress, Stop, attempt_folder

A = TypeVar("A", bound=Attempt)

_ABSENT_SECONDS, _IDLE_SECONDS = 10, 3


class Dispatcher:
    def __init__(self, service: Service, present: Callable[[], Collection[str]]) -> None:
        self._present = present
        self._service, self._transact = service, service.mailbox.transact
        self._artifacts = Artifacts(service.settings.home)
        self._lease = service.settings.lease_seconds
        self._heard: dict[str, float] = {}
        self._idle: dict[str, float] = {}  # by address
        self._hearing = Hearing(service.bus, self._lease)

        self.offers = service.chore(self._offer, every=60)
        self.janitor = service.chore(partial(janitor.tidy, service.database, self._artifacts), every=30)
        service.chore(self._watch, every=TICK_SECONDS)
        service.responder.add("claim", Claim, self._claim)
        service.responder.add("heartbeat", Heartbeat, self._heartbeat)
        service.responder.add("progress", Progress, partial(self._report, self._record))
        service.responder.add("complete", Progress, self._complete)
        service.responder.add("fail", Stop, partial(self._report, attempts.fail))
        service.responder.add("diverge", Stop, partial(self._report, attempts.diverge))
        service.responder.add("stumble", Stop, partial(self._report, attempts.stumble))
        service.responder.add("hand_back", Attempt, partial(self._report, attempts.hand_back))

    def workers(self) -> int:
        self._heard = {name: at for name, at in self._heard.items() if time.monotonic() - at < _ABSENT_SECONDS}
        return len(self._heard)

    def idle_worker(self) -> str | None:
        """The same one for as long as it is idle, since it may have the model loaded."""
        self._idle = {address: at for address, at in self._idle.items() if time.monotonic() - at < _IDLE_SECONDS}
        return next(iter(self._idle), None)

    async def _offer(self) -> None:
        with suppress(*NATS_ERRORS):  # idle workers also ask by themselves
            await self._service.bus.client.publish(OFFERS)

    async def _claim(self, claim: Claim) -> Grant | None:
        self._heard[claim.worker] = time.monotonic()
        present = self._present()
        grant = await self._transact(lambda tx: attempts.claim(tx, claim, self._lease, present))
        self._idle[claim.address] = -math.inf if grant else time.monotonic()
        return grant

    async def _heartbeat(self, heartbeat: Heartbeat) -> None:
        self._heard[heartbeat.worker] = time.monotonic()
        await self._transact(lambda tx: attempts.heartbeat(tx, heartbeat))

    async def _report(self, apply: Callable[[Transaction, A], object], report: A) -> None:
        try:
            await self._transact(lambda tx: apply(tx, report))
        except Conflict:  # an old attempt may have written files before it heard so
            await self._transact(lambda tx: runs.change(tx, runs.get(tx.sql, report.run_id), untidy=True))
            raise
        finally:
            self.janitor.wake()

    def _record(self, tx: Transaction, report: Progress) -> None:
        attempts.record(tx, report)
        if not self._artifacts.exists(report.batch.key):
            raise Invalid("The coordinator can't see the worker's files. Give both the same EVOMESH_HOME.")

    async def _complete(self, report: Progress) -> None:
        run = await self._service.database.run(lambda sql: runs.get(sql, report.run_id))
        key = f"{attempt_folder(run.id, report.attempt)}/trajectories.json"

        # In the transaction, so that a repeated request can't rewrite the file under a reader.
        def complete(tx: Transaction, report: Progress) -> None:
            self._record(tx, report)
            attempts.complete(tx, report, key)
            manifest = Manifest(batches=runs.batches_of(tx.sql, run))
            self._artifacts.write(key, manifest.model_dump_json().encode())

        await self._report(complete, report)

    async def _watch(self) -> None:
        with self._hearing.deaf_in_outages():
            if self._hearing.long_enough() and await self._transact(lambda tx: attempts.expire(tx, self._lease) > 0):
                self.offers.wake()
                self.janitor.wake()
