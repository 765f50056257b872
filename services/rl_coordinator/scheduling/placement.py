"""Which worker gets which run: one that it fits, and a GPU first. Workers say all this again after a restart."""

import time
from dataclasses import dataclass
from datetime import datetime, timedelta

from evomesh.contracts.workers import ClaimRun, Unfit
from evomesh.core.clock import now
from evomesh.infra.messaging.mailbox import Transaction
from rl_coordinator.runs import lifecycle

_ABSENT_SECONDS, _IDLE_SECONDS, _CHECKING_SECONDS = 10, 3, 30
_NEW = timedelta(seconds=30)

Verdicts = dict[str, list[Unfit]]  # by run


@dataclass
class _Worker:
    heard: float = 0
    idle_until: float = 0
    device: str = ""
    address: str = ""


class Placement:
    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}
        self._declined: dict[str, dict[str, tuple[Unfit, float]]] = {}  # by run and worker
        self.steady_since = now()  # when a worker last came or left

    def count(self) -> int:
        moment = time.monotonic()
        for name, one in list(self._workers.items()):
            if moment - one.heard >= _ABSENT_SECONDS and one.idle_until <= moment:
                del self._workers[name]
                self.steady_since = now()
        return len(self._workers)

    def devices(self) -> dict[str, str]:
        """By worker. That of one which has been busy since before our start is not known here."""
        self.count()
        return {name: one.device for name, one in self._workers.items()}

    def hear(self, name: str) -> None:
        self._worker(name).heard = time.monotonic()

    def hear_claim(self, claim: ClaimRun) -> None:
        moment, worker = time.monotonic(), self._worker(claim.worker)
        worker.heard, worker.idle_until = moment, moment + _IDLE_SECONDS
        worker.device, worker.address = claim.device, claim.address
        if claim.unfit:
            self._declined.setdefault(claim.unfit.run_id, {})[claim.worker] = claim.unfit, moment
        for run_id in claim.fits or ():
            self._declined.get(run_id, {}).pop(claim.worker, None)

    def engage(self, name: str, *, checking: bool) -> None:
        """It has been given a run: to check, or to train."""
        self._worker(name).idle_until = time.monotonic() + _CHECKING_SECONDS * checking

    def idle_addresses(self) -> list[str]:
        """In a steady order, since the first may have a model loaded."""
        return [one.address for one in self._workers.values() if one.idle_until > time.monotonic()]

    def barred(self, claim: ClaimRun) -> tuple[set[str], set[str] | None]:
        """The runs that this worker has lately declined; and, while a GPU is idle, the only ones that it may take."""
        moment = time.monotonic()
        own = {
            run
            for run, by in self._declined.items()
            if claim.worker in by and moment - by[claim.worker][1] < by[claim.worker][0].holds_for
        }
        ahead = {
            name
            for name, one in self._workers.items()
            if one.device == "cuda" != claim.device and one.idle_until > moment
        }
        return own, {run for run, by in self._declined.items() if ahead <= by.keys()} if ahead else None

    def verdicts(self) -> Verdicts:
        """For each run that has been declined: why, or nothing while a worker that is there has yet to be asked."""
        self.count()
        return {
            run: [unfit for name, (unfit, _) in by.items() if name in self._workers]
            if self._workers.keys() <= by.keys()
            else []
            for run, by in self._declined.items()
        }

    def forget(self, run_ids: list[str]) -> None:
        for run_id in run_ids:
            self._declined.pop(run_id, None)

    def _worker(self, name: str) -> _Worker:
        if name not in self._workers:
            self._workers[name], self.steady_since = _Worker(), now()
        return self._workers[name]


def review(tx: Transaction, verdicts: Verdicts, steady_since: datetime, wait: float) -> list[str]:
    """Fail the runs that no worker fits in time. Returns those that wait no longer."""
    settled = []
    for run_id, reasons in verdicts.items():
        run = lifecycle.find(tx.sql, run_id)
        if run is None or run.worker or run.completed_at:
            settled.append(run_id)
            continue
        reason = min(reasons, key=lambda unfit: unfit.unknown).reason if reasons else None
        if reason != run.unfit:
            run = lifecycle.change(tx, run, unfit=reason, unfit_since=(run.unfit_since or now()) if reason else None)
        # A name that no worker knows is a slip. But if workers have come or left since, the one that knows it may too.
        same_workers = run.created_at > min(steady_since, now() - _NEW)
        if reason and run.status == "pending" and same_workers and all(unfit.unknown for unfit in reasons):
            lifecycle.fail(tx, run, reason)
        elif reason and now() - run.unfit_since >= timedelta(seconds=wait):
            lifecycle.fail(tx, run, f"No worker that fits came within {wait:g} s. {reason}" if wait else reason)
    return settled
