"""When a run goes wrong: errors that workers report, expired leases, deadlines, and unfit runs."""

import asyncio
import logging
import time
from datetime import datetime, timedelta
from functools import partial

from sqlalchemy import select, update

from evomesh.contracts.workers import (
    FAIL_RUN,
    RELEASE_LEASE,
    REPORT_DIVERGENCE,
    REPORT_FULL_STORE,
    REPORT_LOST_CHECKPOINT,
    REPORT_RETRYABLE_FAILURE,
    FailureReport,
    RunAttempt,
)
from evomesh.core.clock import now
from evomesh.core.logs import log_context
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.service.grace_period import TICK_SECONDS, GracePeriod
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.runs import lifecycle
from rl_coordinator.runs.configs import stored_config
from rl_coordinator.scheduling import attempts
from rl_coordinator.scheduling.placement import UnfitReasons
from rl_coordinator.tables import Run, batches, clock, runs

log = logging.getLogger(__name__)

_ALL_WORKERS_HEARD_SECONDS = 1.5  # every worker sends a claim or a heartbeat within this time
_MAX_CLOCK_STEP_SECONDS = 5  # a longer gap means that the machine slept, or the process was frozen
_FULL_STORE_DELAY = timedelta(seconds=3)
_NEW_RUN_AGE = timedelta(seconds=30)


class Recovery:
    def __init__(self, service: Service, artifacts: Artifacts, dispatcher: attempts.Dispatcher) -> None:
        self._settings = service.settings
        self._bus = service.bus
        self._transact = service.mailbox.transact
        self._artifacts = artifacts
        self._dispatcher = dispatcher
        self._grace_period = GracePeriod(service.bus, service.settings.lease_seconds)
        self._last_clock_tick = time.monotonic()

        self.watchdog = service.periodic(self._watch, every=TICK_SECONDS)
        service.periodic(self._tick_clock, every=1)

        service.rpc.handle(RELEASE_LEASE, self._on_release)
        service.rpc.handle(FAIL_RUN, partial(dispatcher.apply, _fail))
        service.rpc.handle(REPORT_DIVERGENCE, partial(dispatcher.apply, _fail_diverged))
        service.rpc.handle(REPORT_RETRYABLE_FAILURE, self._on_retryable_failure)
        service.rpc.handle(REPORT_LOST_CHECKPOINT, self._on_lost_checkpoint)
        service.rpc.handle(REPORT_FULL_STORE, self._on_full_store)

    async def _on_release(self, attempt: RunAttempt) -> None:
        await self._dispatcher.apply(attempts.hand_back, attempt)
        self._dispatcher.offers.wake()

    async def _on_retryable_failure(self, report: FailureReport) -> None:
        if await self._dispatcher.store.check():
            await self._dispatcher.apply(_retry_with_backoff, report)
        else:
            await self._dispatcher.apply(attempts.hand_back, report)

    async def _on_lost_checkpoint(self, report: FailureReport) -> None:
        recorded = await self._transact(lambda tx: lifecycle.batches_of(tx.sql, lifecycle.get(tx.sql, report.run_id)))
        if recorded and not await asyncio.to_thread(self._artifacts.exists, recorded[-1].key):
            # The run's other files are missing too, so its volume is away, and a step back would only lose work.
            await self._dispatcher.apply(_retry_with_backoff, report)
        else:
            await self._dispatcher.apply(_retry_from_earlier_checkpoint, report)
        self._dispatcher.offers.wake()

    async def _on_full_store(self, report: FailureReport) -> None:
        await self._dispatcher.store.check()
        await self._dispatcher.apply(_wait_for_store, report)

    async def _watch(self) -> None:
        with self._grace_period.restart_on_outage():
            if self._grace_period.has_passed():
                await self._expire_leases()
            if time.monotonic() - self._grace_period.since > _ALL_WORKERS_HEARD_SECONDS:
                await self._review_unfit_runs()

    async def _expire_leases(self) -> None:
        if await self._transact(lambda tx: _expire_leases(tx, self._settings.lease_seconds)):
            self._dispatcher.offers.wake()
            self._dispatcher.garbage_collection.wake()

    async def _review_unfit_runs(self) -> None:
        placement = self._dispatcher.placement
        reasons = placement.unfit_reasons()
        if not reasons:
            return
        if not self._dispatcher.store.is_healthy:  # then no worker can take any run, which says nothing of what fits
            placement.forget(list(reasons))
            return
        stable_since = placement.stable_since
        wait = self._settings.worker_wait
        no_longer_waiting = await self._transact(lambda tx: _review_unfit_runs(tx, reasons, stable_since, wait))
        placement.forget(no_longer_waiting)

    async def _tick_clock(self) -> None:
        """Deadlines use a clock that stops while the mesh is down, so that a shutdown fails no run."""
        tick = time.monotonic()
        seconds = min(tick - self._last_clock_tick, _MAX_CLOCK_STEP_SECONDS)
        self._last_clock_tick = tick
        if self._bus.problem:
            return
        if await self._transact(lambda tx: _fail_overdue_runs(tx, seconds)):
            self._dispatcher.garbage_collection.wake()


def _fail(tx: Transaction, report: FailureReport) -> None:
    lifecycle.fail(tx, attempts.current(tx, report), report.reason)


def _fail_diverged(tx: Transaction, report: FailureReport) -> None:
    """The run keeps the last checkpoint that was seen to work."""
    run = _step_back(tx, attempts.current(tx, report))
    lifecycle.fail(tx, run, report.reason)


def _retry_with_backoff(tx: Transaction, report: FailureReport) -> None:
    run = attempts.current(tx, report)
    attempts.retry_or_fail(tx, run, report.reason, delay=timedelta(seconds=2**run.retry_count))


def _retry_from_earlier_checkpoint(tx: Transaction, report: FailureReport) -> None:
    """The latest checkpoint is damaged or missing. Go on from the previous checkpoint, or else from the start."""
    run = attempts.current(tx, report)
    lost_step = run.step
    if lost_step == 0:
        lifecycle.fail(tx, run, f"The checkpoint that the run resumes from is lost. {report.reason}")
        return
    run = _step_back(tx, run)
    parent_id = stored_config(run).resume_run
    if run.checkpoint is None and parent_id:
        parent = lifecycle.get(tx.sql, parent_id)
        run = lifecycle.change(tx, run, checkpoint=parent.checkpoint)
        if run.checkpoint is None:
            lifecycle.fail(tx, run, f"The run has no good checkpoint left. {report.reason}")
            return
    warning = f"The checkpoint of step {lost_step} was damaged or missing, so the run went on from step {run.step}."
    with log_context(run.run_id, run.correlation_id):
        log.warning("Run %s: %s %s", run.run_id, warning, report.reason)
    attempts.end_lease(tx, run, warnings=list(dict.fromkeys([*run.warnings, warning])))


def _step_back(tx: Transaction, run: Run) -> Run:
    step = max(run.step - 1, 0) if run.earlier_checkpoint else 0
    metrics = tx.sql.scalar(select(batches.c.metrics).filter_by(run=run.number, kind="step", step=step))
    setup = run.setup
    if setup and setup.best_step is not None and setup.best_step > step:
        setup = setup.model_copy(update={"best_step": None})
    return lifecycle.change(
        tx, run, step=step, checkpoint=run.earlier_checkpoint, earlier_checkpoint=None, metrics=metrics, setup=setup
    )


def _wait_for_store(tx: Transaction, report: FailureReport) -> None:
    """The store may have room for the health check's file and none for a checkpoint. No attempt counts as lost."""
    run = attempts.current(tx, report)
    with log_context(run.run_id, run.correlation_id):
        log.warning("Run %s waits: %s", run.run_id, report.reason)
    attempts.end_lease(tx, run, not_before=now() + _FULL_STORE_DELAY)


def _expire_leases(tx: Transaction, lease_seconds: float) -> bool:
    """Free the runs whose workers have sent no heartbeat in time. Returns whether there were any."""
    cutoff = now() - timedelta(seconds=lease_seconds)
    query = select(runs).filter_by(status="running").where(runs.c.worker.is_not(None), runs.c.heard_at < cutoff)
    expired = all_rows(tx.sql, Run, query)
    for run in expired:
        reason = "The worker died or fell silent; it may have run out of memory."
        attempts.retry_or_fail(tx, run, reason, delay=timedelta())
    return bool(expired)


def _fail_overdue_runs(tx: Transaction, seconds_passed: float) -> bool:
    """Advance the clock, and fail the runs that are past their deadlines. Returns whether there were any."""
    any_open_run = select(runs.c.number).where(runs.c.due.is_not(None)).limit(1)
    if tx.sql.scalar(any_open_run) is None:  # an idle mesh writes nothing
        return False
    advance = update(clock).values(seconds=clock.c.seconds + seconds_passed)
    clock_seconds = tx.sql.scalar(advance.returning(clock.c.seconds))
    overdue = all_rows(tx.sql, Run, select(runs).where(runs.c.due <= clock_seconds).limit(100))
    for run in overdue:
        advice = "Its checkpoint is kept: go on with from_run." if run.checkpoint else "It had not taken a step."
        lifecycle.fail(tx, run, f"It did not end within its deadline of {stored_config(run).deadline:g} s. {advice}")
    return bool(overdue)


def _review_unfit_runs(tx: Transaction, reasons: UnfitReasons, stable_since: datetime, wait: float) -> list[str]:
    """Store why runs wait, and fail those that no worker fits in time. Returns the runs that no longer wait."""
    no_longer_waiting = []
    for run_id, unfits in reasons.items():
        run = lifecycle.find(tx.sql, run_id)
        if run is None or run.worker or run.completed_at:
            no_longer_waiting.append(run_id)
            continue
        if not unfits:
            if run.unfit is not None:
                lifecycle.change(tx, run, unfit=None, unfit_since=None)
            continue

        # A worker that knows the run's names gives the more useful reason.
        reason = min(unfits, key=lambda unfit: unfit.unknown).reason
        unfit_since = run.unfit_since or now()
        if reason != run.unfit:
            run = lifecycle.change(tx, run, unfit=reason, unfit_since=unfit_since)

        # A name that no worker knows is a typo. But if workers come and go, a worker that knows it may still come.
        has_seen_all_workers = run.created_at > stable_since or run.created_at > now() - _NEW_RUN_AGE
        is_typo = run.status == "pending" and has_seen_all_workers and all(unfit.unknown for unfit in unfits)
        if is_typo:
            lifecycle.fail(tx, run, reason)
        elif now() - unfit_since >= timedelta(seconds=wait):
            lifecycle.fail(tx, run, f"No worker that fits came within {wait:g} s. {reason}" if wait else reason)
    return no_longer_waiting
