"""The coordinator's side of the workers: it answers their requests, and notices when one falls silent."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

from evomesh.contracts.runs import Manifest
from evomesh.contracts.workers import (
    OFFERS,
    ClaimRun,
    Heartbeat,
    Planned,
    Progress,
    RunAttempt,
    RunLease,
    RunProposal,
    Stop,
    attempt_folder,
)
from evomesh.core.errors import Conflict, Invalid
from evomesh.infra.messaging.bus import NATS_ERRORS
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.service.grace_period import TICK_SECONDS, GracePeriod
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from rl_coordinator.runs import deadlines, garbage_collector, lifecycle
from rl_coordinator.scheduling import attempts, placement
from rl_coordinator.scheduling.placement import Placement
from rl_coordinator.scheduling.store_health import StoreHealth

A = TypeVar("A", bound=RunAttempt)

_ROLL_CALL_SECONDS = 1.5  # in which every worker speaks


class Dispatcher:
    def __init__(self, service: Service, artifacts: Artifacts, present: Callable[[], Collection[str]]) -> None:
        """`present` gives the agents that have a runner."""
        self._service, self._transact = service, service.mailbox.transact
        self._artifacts, self._present = artifacts, present
        self._lease = service.settings.lease_seconds
        self._hearing, self._last_tick = GracePeriod(service.bus, self._lease), time.monotonic()
        self.placement, self.store = Placement(), StoreHealth(artifacts)

        self.offers = service.periodic(self._offer, every=60)
        self.janitor = service.periodic(partial(garbage_collector.tidy, service.database, artifacts), every=30)
        self._watchdog = service.periodic(self._watch, every=TICK_SECONDS)
        service.periodic(self._keep_time, every=1)
        service.periodic(self.store.tick, every=1)
        service.rpc.add("claim", ClaimRun, self._claim)
        service.rpc.add("heartbeat", Heartbeat, self._heartbeat)
        service.rpc.add("planned", Planned, partial(self._report, attempts.adopt_plan))
        service.rpc.add("progress", Progress, self._progress)
        service.rpc.add("complete", Progress, self._complete)
        service.rpc.add("fail", Stop, partial(self._report, attempts.fail))
        service.rpc.add("diverge", Stop, partial(self._report, attempts.diverge))
        service.rpc.add("stumble", Stop, self._stumble)
        service.rpc.add("fall_back", Stop, self._fall_back)
        service.rpc.add("wait_for_store", Stop, self._wait_for_store)
        service.rpc.add("hand_back", RunAttempt, self._hand_back)

    async def _offer(self) -> None:
        with suppress(*NATS_ERRORS):  # idle workers also ask by themselves
            await self._service.bus.client.publish(OFFERS)

    async def _claim(self, claim: ClaimRun) -> RunLease | RunProposal | None:
        self.placement.hear_claim(claim)
        present, (declined, only) = set(self._present()), self.placement.barred(claim)

        def may_take(run_id: str, agents: list[str]) -> bool:
            return present.issuperset(agents) and run_id not in declined and (only is None or run_id in only)

        if not self.store.is_well:
            return None
        if given := await self._transact(lambda tx: attempts.claim(tx, claim, self._lease, may_take)):
            self.placement.engage(claim.worker, checking=isinstance(given, RunProposal))
        if claim.unfit:
            self._watchdog.wake()
        if claim.device == "cuda" and (claim.unfit or isinstance(given, RunLease)):  # others have waited for it
            self.offers.wake()
        return given

    async def _heartbeat(self, heartbeat: Heartbeat) -> None:
        self.placement.hear(heartbeat.worker)
        await self._transact(lambda tx: attempts.heartbeat(tx, heartbeat))

    async def _report(self, apply: Callable[[Transaction, A], object], report: A) -> None:
        try:
            await self._transact(lambda tx: apply(tx, report))
        except Conflict:  # an old attempt may have written files before it heard so
            await self._transact(lambda tx: lifecycle.change(tx, lifecycle.get(tx.sql, report.run_id), untidy=True))
            raise
        finally:
            self.janitor.wake()

    async def _progress(self, report: Progress) -> None:
        await self._require_files(report)
        await self._report(attempts.record, report)

    async def _require_files(self, report: Progress) -> None:
        if not await asyncio.to_thread(self._artifacts.exists, report.batch.key):
            await self._report(attempts.current, report)  # an old attempt's are deleted
            raise Invalid(
                "The coordinator can't see the worker's files. Give both the same EVOMESH_HOME or EVOMESH_ARTIFACTS."
            )

    async def _complete(self, report: Progress) -> None:
        def so_far(tx: Transaction) -> tuple[str, Manifest]:
            run = lifecycle.get(tx.sql, report.run_id)
            earlier = [batch for batch in lifecycle.batches_of(tx.sql, run) if batch.kind != "final"]
            return f"{attempt_folder(run.id, report.attempt)}/trajectories.json", Manifest(
                batches=[*earlier, report.batch]
            )

        await self._require_files(report)
        key, manifest = await self._transact(so_far)
        await asyncio.to_thread(self._artifacts.write, key, manifest.model_dump_json().encode())
        await self._report(lambda tx, report: attempts.complete(tx, report, key), report)

    async def _stumble(self, report: Stop) -> None:
        await self._report(attempts.stumble if await self.store.works() else attempts.hand_back, report)

    async def _fall_back(self, report: Stop) -> None:
        """If the run's other files are missing too, its volume is away, and a step back would only lose work."""
        recorded = await self._transact(lambda tx: lifecycle.batches_of(tx.sql, lifecycle.get(tx.sql, report.run_id)))
        is_there = not recorded or await asyncio.to_thread(self._artifacts.exists, recorded[-1].key)
        await self._report(attempts.fall_back if is_there else attempts.stumble, report)
        self.offers.wake()

    async def _wait_for_store(self, report: Stop) -> None:
        await self.store.works()
        await self._report(attempts.wait_for_store, report)

    async def _hand_back(self, report: RunAttempt) -> None:
        await self._report(attempts.hand_back, report)
        self.offers.wake()

    async def _watch(self) -> None:
        with self._hearing.deaf_in_outages():
            if self._hearing.long_enough() and await self._transact(lambda tx: attempts.expire(tx, self._lease) > 0):
                self.offers.wake()
                self.janitor.wake()
            if time.monotonic() - self._hearing.since > _ROLL_CALL_SECONDS and (verdicts := self.placement.verdicts()):
                since, wait = self.placement.steady_since, self._service.settings.worker_wait
                review = partial(placement.review, verdicts=verdicts, steady_since=since, wait=wait)
                # Without the store no worker can take anything, which says nothing of what fits.
                self.placement.forget(await self._transact(review) if self.store.is_well else list(verdicts))

    async def _keep_time(self) -> None:
        """A long gap is a machine that slept, or a process that was frozen."""
        passed, self._last_tick = min(time.monotonic() - self._last_tick, 5), time.monotonic()
        if not self._service.bus.problem and await self._transact(lambda tx: deadlines.advance(tx, passed)):
            self.janitor.wake()
