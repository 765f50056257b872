"""Which worker gets which run: a worker that fits the run, and a GPU first.

This is kept only in memory, since workers repeat all of it after the coordinator has restarted.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from evomesh.contracts.workers import ClaimRun, RunLease, RunProposal, Unfit
from evomesh.core.clock import now

_ABSENT_AFTER_SECONDS = 10
_IDLE_AFTER_CLAIM_SECONDS = 3
_IDLE_AFTER_PROPOSAL_SECONDS = 30  # the worker is silent while it checks the run

UnfitReasons = dict[str, list[Unfit]]  # by run id


@dataclass
class _Worker:
    heard_at: float = 0
    idle_until: float = 0
    device: str = ""  # unknown for a worker that has been busy since before the coordinator started

    @property
    def is_idle(self) -> bool:
        return time.monotonic() < self.idle_until

    @property
    def is_absent(self) -> bool:
        return not self.is_idle and time.monotonic() - self.heard_at >= _ABSENT_AFTER_SECONDS


@dataclass(frozen=True)
class _Refusal:
    unfit: Unfit
    expires_at: float  # when the worker may be asked again


class Placement:
    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}
        self._refusals: dict[str, dict[str, _Refusal]] = {}  # by run id, then by worker
        self.stable_since = now()  # when a worker last came or left

    def count(self) -> int:
        return len(self.devices())

    def devices(self) -> dict[str, str]:
        """Each worker's device."""
        self._drop_absent_workers()
        return {name: worker.device for name, worker in self._workers.items()}

    def note_heartbeat(self, name: str) -> None:
        self._worker(name).heard_at = time.monotonic()

    def note_claim(self, claim: ClaimRun) -> None:
        moment = time.monotonic()
        worker = self._worker(claim.worker)
        worker.heard_at = moment
        worker.idle_until = moment + _IDLE_AFTER_CLAIM_SECONDS
        worker.device = claim.device
        if claim.unfit:
            refusals = self._refusals.setdefault(claim.unfit.run_id, {})
            refusals[claim.worker] = _Refusal(claim.unfit, expires_at=moment + claim.unfit.holds_for)
        for run_id in claim.fits or []:
            self._refusals.get(run_id, {}).pop(claim.worker, None)

    def note_reply(self, name: str, reply: RunLease | RunProposal) -> None:
        idle_seconds = _IDLE_AFTER_PROPOSAL_SECONDS if isinstance(reply, RunProposal) else 0
        self._worker(name).idle_until = time.monotonic() + idle_seconds

    def run_filter(self, claim: ClaimRun) -> Callable[[str], bool]:
        """Says by a run's id whether this worker may take the run. It is a snapshot, which any thread may call."""
        moment = time.monotonic()
        refused_lately = {
            run_id
            for run_id, refusals in self._refusals.items()
            if claim.worker in refusals and moment < refusals[claim.worker].expires_at
        }
        idle_gpus = {name for name, worker in self._workers.items() if worker.device == "cuda" and worker.is_idle}
        if claim.device == "cuda" or not idle_gpus:
            return lambda run_id: run_id not in refused_lately
        refused_by_gpus = {run_id for run_id, refusals in self._refusals.items() if idle_gpus <= refusals.keys()}
        return lambda run_id: run_id in refused_by_gpus and run_id not in refused_lately

    def unfit_reasons(self) -> UnfitReasons:
        """Why workers have refused each run. A run's list is empty while any worker has yet to be asked."""
        self._drop_absent_workers()
        reasons: UnfitReasons = {}
        for run_id, refusals in self._refusals.items():
            if self._workers.keys() <= refusals.keys():
                reasons[run_id] = [refusal.unfit for name, refusal in refusals.items() if name in self._workers]
            else:
                reasons[run_id] = []
        return reasons

    def forget(self, run_ids: list[str]) -> None:
        for run_id in run_ids:
            self._refusals.pop(run_id, None)

    def _worker(self, name: str) -> _Worker:
        if name not in self._workers:
            self._workers[name] = _Worker()
            self.stable_since = now()
        return self._workers[name]

    def _drop_absent_workers(self) -> None:
        for name, worker in list(self._workers.items()):
            if worker.is_absent:
                del self._workers[name]
                self.stable_since = now()
