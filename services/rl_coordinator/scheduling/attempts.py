"""A worker's attempt at a run, from the claim to `train.completed`. Only the run's current attempt may report."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from sqlalchemy import Connection, insert, select

from evomesh.contracts.events.payloads import TrainCompleted, TrainProgress, TrainStarted, geometry_weights
from evomesh.contracts.runs import OPEN_STATES, Batch, Manifest
from evomesh.contracts.workers import (
    CLAIM_RUN,
    COMPLETE_RUN,
    RENEW_LEASE,
    REPORT_PLAN,
    REPORT_PROGRESS,
    WAKE_WORKERS_SUBJECT,
    ClaimRun,
    Heartbeat,
    PlanReport,
    ProgressReport,
    RunAttempt,
    RunLease,
    RunProposal,
    attempt_folder,
    trajectory_id,
)
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid
from evomesh.core.logs import log_context
from evomesh.core.run_metrics import RewardScale
from evomesh.gate.feedback import feedback_metrics
from evomesh.infra.messaging.bus import NATS_ERRORS
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.rows import first_row
from rl_coordinator.replies import reply_from
from rl_coordinator.runs import configs, garbage_collector, lifecycle, lineage, scores
from rl_coordinator.scheduling.placement import Placement
from rl_coordinator.scheduling.store_health import StoreHealth
from rl_coordinator.tables import Run, batches, runs, task_sets

log = logging.getLogger(__name__)

Report = TypeVar("Report", bound=RunAttempt)
RunFilter = Callable[[str, list[str]], bool]  # takes a run's id and its agents

MAX_LOST_ATTEMPTS = 5  # a run fails after so many lost attempts in a row
_MAX_LISTED_TRAJECTORIES = 1000


class Dispatcher:
    """Answers the requests of an attempt that goes well. `recovery.py` answers the others."""

    def __init__(
        self,
        service: Service,
        artifacts: Artifacts,
        agents_with_runners: Callable[[], Collection[str]],
        on_unfit: Callable[[], None],
    ) -> None:
        self._bus = service.bus
        self._transact = service.mailbox.transact
        self._lease_seconds = service.settings.lease_seconds
        self._artifacts = artifacts
        self._agents_with_runners = agents_with_runners
        self._on_unfit = on_unfit
        self.placement = Placement()
        self.store = StoreHealth(artifacts)

        self.offers = service.periodic(self._wake_idle_workers, every=60)
        collect_garbage = partial(garbage_collector.collect, service.database, artifacts)
        self.garbage_collection = service.periodic(collect_garbage, every=30)
        service.periodic(self.store.check_if_due, every=1)

        service.rpc.handle(CLAIM_RUN, self._on_claim)
        service.rpc.handle(RENEW_LEASE, self._on_heartbeat)
        service.rpc.handle(REPORT_PLAN, partial(self.apply, _adopt_plan))
        service.rpc.handle(REPORT_PROGRESS, self._on_progress)
        service.rpc.handle(COMPLETE_RUN, self._on_complete)

    async def apply(self, handler: Callable[[Transaction, Report], object], report: Report) -> None:
        """Apply a worker's report in one transaction, and then collect the files that are no longer needed."""
        try:
            await self._transact(lambda tx: handler(tx, report))
        except Conflict:  # the attempt was fenced off, and may have written files before it learnt so
            await self._transact(lambda tx: lifecycle.change(tx, lifecycle.get(tx.sql, report.run_id), needs_gc=True))
            raise
        finally:
            self.garbage_collection.wake()

    async def _wake_idle_workers(self) -> None:
        with suppress(*NATS_ERRORS):  # idle workers also poll
            await self._bus.client.publish(WAKE_WORKERS_SUBJECT)

    async def _on_claim(self, claim: ClaimRun) -> RunLease | RunProposal | None:
        self.placement.note_claim(claim)
        if not self.store.is_healthy:
            return None
        agents_with_runners = set(self._agents_with_runners())
        worker_may_take = self.placement.run_filter(claim)

        def may_take(run_id: str, agents: list[str]) -> bool:
            return agents_with_runners.issuperset(agents) and worker_may_take(run_id)

        reply = await self._transact(lambda tx: _claim(tx, claim, may_take, self._lease_seconds))
        if reply is not None:
            self.placement.note_reply(claim.worker, reply)
        if claim.unfit:
            self._on_unfit()
        if claim.device == "cuda" and (claim.unfit or isinstance(reply, RunLease)):
            self.offers.wake()  # the other workers were waiting for this GPU's choice
        return reply

    async def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.placement.note_heartbeat(heartbeat.worker)
        await self._transact(lambda tx: _renew_lease(tx, heartbeat))

    async def _on_progress(self, report: ProgressReport) -> None:
        await self._require_files(report)
        await self.apply(_record_batch, report)

    async def _on_complete(self, report: ProgressReport) -> None:
        await self._require_files(report)
        manifest_key, manifest = await self._transact(lambda tx: _manifest(tx.sql, report))
        await asyncio.to_thread(self._artifacts.write, manifest_key, manifest.model_dump_json().encode())
        await self.apply(partial(_complete, manifest_key=manifest_key), report)

    async def _require_files(self, report: ProgressReport) -> None:
        if not await asyncio.to_thread(self._artifacts.exists, report.batch.key):
            await self.apply(current, report)  # raises for an old attempt, whose files are deleted on purpose
            raise Invalid(
                "The coordinator can't see the worker's files. Give both the same EVOMESH_HOME or EVOMESH_ARTIFACTS."
            )


# Taking a run.


def _claim(
    tx: Transaction, claim: ClaimRun, may_take: RunFilter, lease_seconds: float
) -> RunLease | RunProposal | None:
    """The oldest free run is first proposed to the worker, and leased once the worker says that it fits."""
    same_claim = select(runs).filter_by(status="running", claim_id=claim.id).where(runs.c.worker.is_not(None))
    run = first_row(tx.sql, Run, same_claim)
    if run is None:
        run = next_free(tx.sql, may_take)
        if run is None:
            return None
        if claim.fits is not None and run.run_id not in claim.fits:
            return _proposal(tx.sql, run, claim)
        run = _start_attempt(tx, run, claim)
    return _lease(tx.sql, run, lease_seconds)


def next_free(sql: Connection, may_take: RunFilter) -> Run | None:
    free_runs = (
        select(runs.c.run_id, runs.c.agents)
        .where(runs.c.status.in_(OPEN_STATES), runs.c.worker.is_(None), runs.c.not_before <= now())
        .where(runs.c.awaits_feedback.is_(None))
        .order_by(runs.c.number)
    )
    with sql.execute(free_runs) as rows:
        run_id = next((row.run_id for row in rows if may_take(row.run_id, row.agents or [])), None)
    return lifecycle.get(sql, run_id) if run_id else None


def _proposal(sql: Connection, run: Run, claim: ClaimRun) -> RunProposal:
    config = configs.stored_config(run)
    environments = [] if configs.trains_on_logs(run) else [config.environment, *(config.mix or {})]
    uploaded = list(run.task_sets or {})
    return RunProposal(
        run_id=run.run_id,
        environments=[name for name in environments if name not in uploaded],
        scorers=list(sql.scalars(select(task_sets.c.scorer).where(task_sets.c.name.in_(uploaded)))),
        base_model=config.base_model or claim.default_model,
        revision=run.revision,
        config=configs.training_config(run),
        teacher_run=lineage.teacher_run_of(sql, run),
    )


def _start_attempt(tx: Transaction, run: Run, claim: ClaimRun) -> Run:
    run = lifecycle.change(
        tx,
        run,
        attempt=run.attempt + 1,
        claim_id=claim.id,
        worker=claim.worker,
        device=claim.device,
        phase="starting",
        heard_at=now(),
        unfit=None,
        unfit_since=None,
    )
    with log_context(run.run_id, run.correlation_id):
        log.info("Run %s: attempt %d goes to %s", run.run_id, run.attempt, claim.worker)
    if run.status == "running":  # an earlier attempt has started the run
        return run
    base_model = configs.stored_config(run).base_model or claim.default_model
    run = lifecycle.change(tx, run, "running", config=run.config | {"base_model": base_model}, started_at=now())
    if configs.awaits_plan(run):
        return run
    return _announce_start(tx, run)


def _lease(sql: Connection, run: Run, lease_seconds: float) -> RunLease:
    config = configs.stored_config(run)
    decided = run.setup or run.plan
    return reply_from(
        run,
        RunLease,
        run_uuid=run.id,
        environment=config.environment,
        base_model=config.base_model,  # the first attempt has chosen it
        config=configs.training_config(run),
        max_new_tokens=decided.max_new_tokens if decided else None,
        task_sets=run.task_sets or {},
        ancestors_task_sets=lineage.ancestors_task_sets(sql, run),
        ancestors_imports=lineage.ancestors_imports(sql, run),
        demonstrations=lineage.imitated_manifest(run),
        imported=lineage.imitated_import(sql, run),
        logs=lineage.import_as_environment(sql, run.demonstrations, config.environment),
        teacher_run=lineage.teacher_run_of(sql, run),
        geometry=geometry_weights(config.geometry_config),
        start=run.start_checkpoint,
        tests_done=list(sql.scalars(select(batches.c.kind).filter_by(run=run.number).where(batches.c.kind != "step"))),
        reward_scale=run.setup.reward_scale if run.setup else RewardScale(),
        steps_before=sum(ancestor.steps for ancestor in run.ancestry or []),
        lease_seconds=lease_seconds,
    )


def _announce_start(tx: Transaction, run: Run) -> Run:
    """Call it only once the run's settings are known, since the event carries them."""
    steps = configs.stored_config(run).steps if configs.total_steps(run) else None
    event = TrainStarted(training_run_id=run.run_id, num_epochs=steps, timestamp=now(), **run.config)
    return lifecycle.announce(tx, run, event)


# The worker's reports. Each is idempotent, since a worker repeats a report whose reply was lost.


def current(tx: Transaction, attempt: RunAttempt) -> Run:
    """The attempt's run. This is the fence: a worker that was frozen, replaced or cancelled gets no further."""
    run = lifecycle.get(tx.sql, attempt.run_id)
    if run.status != "running":
        raise Conflict(f"Run {run.run_id} is {run.status}.")
    if run.attempt != attempt.attempt or run.worker is None:
        raise Conflict(f"Attempt {attempt.attempt} of run {run.run_id} is over.")
    return run


def _renew_lease(tx: Transaction, heartbeat: Heartbeat) -> None:
    lifecycle.change(tx, current(tx, heartbeat), heard_at=now(), phase=heartbeat.phase)


def _adopt_plan(tx: Transaction, report: PlanReport) -> None:
    """The first plan is stored, and every later attempt follows it."""
    run = current(tx, report)
    if run.given is None:
        return
    is_unannounced = configs.awaits_plan(run)
    run = lifecycle.change(tx, run, config=run.config | report.plan.settings, plan=report.plan, given=None)
    if is_unannounced:
        _announce_start(tx, run)


def _record_batch(tx: Transaction, report: ProgressReport) -> Run:
    """A batch and its checkpoint count only once this has committed."""
    run = current(tx, report)
    batch = report.batch
    same_batch = select(batches.c.key).filter_by(run=run.number, step=batch.step, kind=batch.kind)
    if tx.sql.scalar(same_batch) is not None:
        if batch.kind == "step" and batch.step > run.step:
            # The step was taken again, since its checkpoint was lost. Its first episodes and its event stand.
            return _advance(tx, run, report)
        return run

    tx.sql.execute(insert(batches).values(run=run.number, catalogued=False, stored_at=now(), **batch.model_dump()))
    run = lifecycle.change(
        tx,
        run,
        setup=report.setup,
        revision=report.setup.revision,
        warnings=list(dict.fromkeys([*run.warnings, *report.warnings])),
        retry_count=0,
        heard_at=now(),
        needs_gc=True,
    )
    if batch.kind == "baseline":
        return lifecycle.change(tx, run, baseline=batch.metrics)
    if batch.kind != "step":
        return run
    run = _advance(tx, run, report)
    event = TrainProgress(
        training_run_id=run.run_id,
        step=batch.step,
        total_steps=configs.total_steps(run),
        metrics=batch.metrics,
        timestamp=now(),
    )
    return lifecycle.announce(tx, run, event)


def _advance(tx: Transaction, run: Run, report: ProgressReport) -> Run:
    return lifecycle.change(
        tx,
        run,
        step=report.batch.step,
        checkpoint=report.weights,
        earlier_checkpoint=run.checkpoint,
        metrics=report.batch.metrics,
        setup=report.setup,
        retry_count=0,
        needs_gc=True,
    )


def _manifest(sql: Connection, report: ProgressReport) -> tuple[str, Manifest]:
    """The list of all the run's batches, which ends with the reported final test, and the key to store it under."""
    run = lifecycle.get(sql, report.run_id)
    earlier_batches = [batch for batch in lifecycle.batches_of(sql, run) if batch.kind != "final"]
    key = f"{attempt_folder(run.id, report.attempt)}/trajectories.json"
    return key, Manifest(batches=[*earlier_batches, report.batch])


def _complete(tx: Transaction, report: ProgressReport, manifest_key: str) -> None:
    run = _record_batch(tx, report)
    config = configs.stored_config(run)
    fitness = scores.fitness_metrics(run.baseline, report.batch.metrics)
    if report.breakdown:
        fitness["trivial_success_rate"] = report.breakdown.trivial_success_rate
    all_batches = lifecycle.batches_of(tx.sql, run)
    fitness |= scores.side_scores(all_batches, report.setup.metric) | feedback_metrics(report.batch.metrics)
    fitness |= scores.computed_tokens(all_batches, config.eval_split)
    episodes = sum(batch.episodes for batch in all_batches)
    event = TrainCompleted(
        training_run_id=run.run_id,
        run_id=run.run_id,
        environment=config.environment,
        model_id=config.base_model,
        population_id=config.population_id,
        metric=report.setup.metric,
        fitness_metrics=fitness,
        mean_reward=report.batch.metrics["mean_reward"],
        trajectory_ids=_trajectory_ids(run, all_batches) if episodes <= _MAX_LISTED_TRAJECTORIES else [],
        trajectory_count=episodes,
        trajectories_key=manifest_key,
        model_key=report.weights,
        epoch=run.step,
        timestamp=now(),
    )
    run = lifecycle.change(tx, run, "completed", result=event, breakdown=report.breakdown)
    lifecycle.announce(tx, run, event)


def _trajectory_ids(run: Run, all_batches: list[Batch]) -> list[str]:
    return [
        str(trajectory_id(UUID(run.id), batch.kind, batch.step, index))
        for batch in all_batches
        for index in range(batch.episodes)
    ]


# Ending a lease before the run has ended.


def end_lease(tx: Transaction, run: Run, **columns: Any) -> None:
    """Any worker may now claim the run. `columns` are further changes to its row."""
    lifecycle.change(tx, run, worker=None, phase=None, needs_gc=True, **columns)


def hand_back(tx: Transaction, attempt: RunAttempt) -> None:
    """End an attempt without counting it as lost: the worker is shutting down, or the store has an outage."""
    end_lease(tx, current(tx, attempt))


def retry_or_fail(tx: Transaction, run: Run, reason: str, delay: timedelta) -> None:
    with log_context(run.run_id, run.correlation_id):
        log.warning("Run %s lost attempt %d: %s", run.run_id, run.attempt, reason)
    lost_attempts = run.retry_count + 1
    if lost_attempts >= MAX_LOST_ATTEMPTS:
        lifecycle.fail(tx, run, f"{MAX_LOST_ATTEMPTS} attempts in a row made no progress. The last one: {reason}")
    else:
        end_lease(tx, run, retry_count=lost_attempts, not_before=now() + delay)
