"""Granting runs to workers, and taking their reports. Only a run's current attempt is heard."""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from uuid import UUID

from sqlalchemy import Connection, insert, select

from evomesh.contracts.events.payloads import TrainCompleted, TrainProgress, TrainStarted, geometry_weights
from evomesh.contracts.runs import OPEN_STATES, Batch
from evomesh.contracts.workers import (
    ClaimRun,
    Heartbeat,
    Planned,
    Progress,
    RunAttempt,
    RunLease,
    RunProposal,
    Stop,
    trajectory_id,
)
from evomesh.core.clock import now
from evomesh.core.errors import Conflict
from evomesh.core.logs import about
from evomesh.infra.messaging.mailbox import Transaction
from rl_coordinator.runs import lifecycle, lineage, scores
from rl_coordinator.tables import Run, batches, task_sets
from rl_coordinator.tables import runs as table

log = logging.getLogger(__name__)

MayTake = Callable[[str, list[str]], bool]  # by a run's id and its agents

MOST_SETBACKS = 5
_MOST_LISTED_IDS = 1000
_STORE_PAUSE = timedelta(seconds=3)


def claim(tx: Transaction, request: ClaimRun, lease_seconds: float, may_take: MayTake) -> RunLease | RunProposal | None:
    held = select(table).where(table.c.status == "running", table.c.claim_id == request.id, table.c.worker.is_not(None))
    if (run := tx.sql.execute(held).first()) is None:
        if (run := next_free(tx.sql, may_take)) is None:
            return None
        if request.fits is not None and run.run_id not in request.fits:
            return _proposal(tx.sql, run, request)
        run = _grant(tx, run, request)
    return RunLease(
        run_id=run.run_id,
        attempt=run.attempt,
        run_uuid=run.id,
        correlation_id=run.correlation_id,
        environment=run.config["environment"],
        base_model=run.config["base_model"],
        recipe=lifecycle.recipe_of(run),
        given=run.given,
        max_new_tokens=(run.setup or run.plan or {}).get("max_new_tokens"),
        task_sets=run.task_sets or {},
        ancestors_task_sets=lineage.task_sets_trained_on(tx.sql, run) if run.task_sets else [],
        geometry=geometry_weights(run.config["geometry_config"]),
        revision=run.revision,
        start=run.start_checkpoint,
        demonstrations=run.demonstrations,
        has_baseline=run.baseline is not None,
        reward_scale=(run.setup or {}).get("reward_scale", {}),
        steps_before=sum(ancestor["steps"] for ancestor in run.ancestry or ()),
        step=run.step,
        checkpoint=run.checkpoint,
        lease_seconds=lease_seconds,
    )


def next_free(sql: Connection, may_take: MayTake) -> Run | None:
    free = table.c.status.in_(OPEN_STATES), table.c.worker.is_(None), table.c.not_before <= now()
    with sql.execute(select(table.c.run_id, table.c.agents).where(*free).order_by(table.c.number)) as rows:
        first = next((row.run_id for row in rows if may_take(row.run_id, row.agents or [])), None)
    return lifecycle.get(sql, first) if first else None


def _proposal(sql: Connection, run: Run, request: ClaimRun) -> RunProposal:
    names, uploaded = [run.config["environment"], *(run.config["mix"] or ())], list(run.task_sets or ())
    return RunProposal(
        run_id=run.run_id,
        environments=[name for name in names if name not in uploaded],
        scorers=list(sql.scalars(select(task_sets.c.scorer).where(task_sets.c.name.in_(uploaded)))),
        base_model=run.config["base_model"] or request.default_model,
        revision=run.revision,
        recipe=lifecycle.recipe_of(run),
    )


def _grant(tx: Transaction, run: Run, request: ClaimRun) -> Run:
    holder = {
        "unfit": None,
        "unfit_since": None,
        "claim_id": request.id,
        "worker": request.worker,
        "device": request.device,
    }
    run = lifecycle.change(tx, run, None, attempt=run.attempt + 1, phase="starting", heard_at=now(), **holder)
    with about(run.run_id, run.correlation_id):
        log.info("Run %s: attempt %d goes to %s", run.run_id, run.attempt, request.worker)
    if run.status == "running":
        return run
    config = run.config | {"base_model": run.config["base_model"] or request.default_model}
    run = lifecycle.change(tx, run, "running", config=config, started_at=now())
    return run if lifecycle.awaits_plan(run) else _announce_start(tx, run)


def _announce_start(tx: Transaction, run: Run) -> Run:
    """Only once the run's settings are known, since the event carries them."""
    started = TrainStarted(
        training_run_id=run.run_id,
        num_epochs=run.config["steps"] if lifecycle.total_steps(run) else None,
        timestamp=now(),
        **run.config,
    )
    return lifecycle.announce(tx, run, started)


def adopt_plan(tx: Transaction, report: Planned) -> None:
    """Every later attempt follows it. Adopting it twice is harmless."""
    run = current(tx, report)
    if run.given is None:
        return
    announced = not lifecycle.awaits_plan(run)
    run = lifecycle.change(tx, run, config=run.config | report.plan.settings, plan=report.plan.model_dump(), given=None)
    if not announced:
        _announce_start(tx, run)


def current(tx: Transaction, attempt: RunAttempt) -> Run:
    """The fence: a worker that was frozen, replaced or cancelled gets no further."""
    run = lifecycle.get(tx.sql, attempt.run_id)
    if run.status != "running":
        raise Conflict(f"Run {run.run_id} is {run.status}.")
    if run.attempt != attempt.attempt or run.worker is None:
        raise Conflict(f"Attempt {attempt.attempt} of run {run.run_id} is over.")
    return run


def heartbeat(tx: Transaction, report: Heartbeat) -> None:
    lifecycle.change(tx, current(tx, report), heard_at=now(), phase=report.phase)


def record(tx: Transaction, report: Progress) -> Run:
    """From here on the batch, and its checkpoint, count. Recording it twice is harmless."""
    run, batch = current(tx, report), report.batch
    same = batches.c.run == run.number, batches.c.step == batch.step, batches.c.kind == batch.kind
    if tx.sql.execute(select(batches).where(*same)).first():
        if batch.kind != "step" or batch.step <= run.step:
            return run
        # The step was taken again, since its checkpoint was lost. Its episodes and its event stand.
        return lifecycle.change(tx, run, untidy=True, setbacks=0, **_advanced(run, report))
    tx.sql.execute(insert(batches).values(run=run.number, catalogued=False, **batch.model_dump()))
    facts = {"setup": report.setup.model_dump(), "revision": report.setup.revision}
    warnings = list(dict.fromkeys([*run.warnings, *report.warnings]))
    run = lifecycle.change(tx, run, None, warnings=warnings, setbacks=0, heard_at=now(), untidy=True, **facts)
    if batch.kind == "baseline":
        return lifecycle.change(tx, run, baseline=batch.metrics)
    if batch.kind == "final":
        return run
    run = lifecycle.change(tx, run, **_advanced(run, report))
    event = TrainProgress(
        training_run_id=run.run_id,
        step=batch.step,
        total_steps=lifecycle.total_steps(run),
        metrics=batch.metrics,
        timestamp=now(),
    )
    return lifecycle.announce(tx, run, event)


def _advanced(run: Run, report: Progress) -> dict[str, Any]:
    return {
        "step": report.batch.step,
        "checkpoint": report.weights,
        "earlier_checkpoint": run.checkpoint,
        "metrics": report.batch.metrics,
        "setup": report.setup.model_dump(),
    }


def complete(tx: Transaction, report: Progress, manifest_key: str) -> None:
    run, final = record(tx, report), report.batch.metrics
    recorded = lifecycle.batches_of(tx.sql, run)
    count = sum(batch.episodes for batch in recorded)
    breakdown = report.breakdown
    trivial = {"trivial_success_rate": breakdown.trivial_success_rate} if breakdown else {}
    event = TrainCompleted(
        training_run_id=run.run_id,
        run_id=run.run_id,
        environment=run.config["environment"],
        model_id=run.config["base_model"],
        population_id=run.config["population_id"],
        metric=report.setup.metric,
        fitness_metrics=scores.fitness_metrics(run.baseline, final) | trivial,
        mean_reward=final["mean_reward"],
        trajectory_ids=_trajectory_ids(run, recorded) if count <= _MOST_LISTED_IDS else [],
        trajectory_count=count,
        trajectories_key=manifest_key,
        model_key=report.weights,
        epoch=run.step,
        timestamp=now(),
    )
    run = lifecycle.change(tx, run, "completed", result=event.as_sent(), breakdown=breakdown and breakdown.model_dump())
    lifecycle.announce(tx, run, event)


def fail(tx: Transaction, report: Stop) -> None:
    lifecycle.fail(tx, current(tx, report), report.reason)


def diverge(tx: Transaction, report: Stop) -> None:
    """Fail, and fall back on the last checkpoint that has been seen to work."""
    run = current(tx, report)
    lifecycle.fail(tx, _step_back(tx, run), report.reason)


def fall_back(tx: Transaction, report: Stop) -> None:
    """The latest checkpoint is damaged or missing. Go on from the one before, or else from the start."""
    run = current(tx, report)
    if not run.step:
        lifecycle.fail(tx, run, f"The checkpoint that the run resumes from is lost. {report.reason}")
        return
    lost = run.step
    run = _step_back(tx, run)
    if run.checkpoint is None and run.config["resume_run"]:
        run = lifecycle.change(tx, run, checkpoint=lifecycle.get(tx.sql, run.config["resume_run"]).checkpoint)
        if run.checkpoint is None:
            lifecycle.fail(tx, run, f"The run has no good checkpoint left. {report.reason}")
            return
    warning = f"The checkpoint of step {lost} was damaged or missing, so the run went on from step {run.step}."
    with about(run.run_id, run.correlation_id):
        log.warning("Run %s: %s %s", run.run_id, warning, report.reason)
    _free(tx, lifecycle.change(tx, run, warnings=list(dict.fromkeys([*run.warnings, warning]))))


def _step_back(tx: Transaction, run: Run) -> Run:
    step = max(run.step - 1, 0) if run.earlier_checkpoint else 0
    metrics = tx.sql.scalar(select(batches.c.metrics).filter_by(run=run.number, kind="step", step=step))
    setup = run.setup
    if setup and (setup.get("best_step") or 0) > step:
        setup = setup | {"best_step": None}
    return lifecycle.change(
        tx, run, step=step, checkpoint=run.earlier_checkpoint, earlier_checkpoint=None, metrics=metrics, setup=setup
    )


def wait_for_store(tx: Transaction, report: Stop) -> None:
    """The store may have room for a small file and none for a checkpoint. That is no fault of the run."""
    run = current(tx, report)
    with about(run.run_id, run.correlation_id):
        log.warning("Run %s waits: %s", run.run_id, report.reason)
    _free(tx, lifecycle.change(tx, run, not_before=now() + _STORE_PAUSE))


def hand_back(tx: Transaction, report: RunAttempt) -> None:
    """The worker is shutting down, or the store is out, which is no fault of the run."""
    _free(tx, current(tx, report))


def stumble(tx: Transaction, report: Stop) -> None:
    """The attempt met an error that may pass."""
    run = current(tx, report)
    _set_back(tx, run, report.reason, wait=timedelta(seconds=2**run.setbacks))


def expire(tx: Transaction, lease_seconds: float) -> int:
    """Free the runs whose workers have fallen silent, and say how many there were."""
    silent = table.c.worker.is_not(None), table.c.heard_at < now() - timedelta(seconds=lease_seconds)
    lost = tx.sql.execute(select(table).where(table.c.status == "running", *silent)).all()
    for run in lost:
        _set_back(tx, run, "The worker died or fell silent; it may have run out of memory.", wait=timedelta())
    return len(lost)


def _set_back(tx: Transaction, run: Run, reason: str, wait: timedelta) -> None:
    with about(run.run_id, run.correlation_id):
        log.warning("Run %s lost attempt %d: %s", run.run_id, run.attempt, reason)
    if run.setbacks + 1 >= MOST_SETBACKS:
        lifecycle.fail(tx, run, f"{MOST_SETBACKS} attempts in a row made no progress. The last one: {reason}")
    else:
        _free(tx, lifecycle.change(tx, run, setbacks=run.setbacks + 1, not_before=now() + wait))


def _free(tx: Transaction, run: Run) -> None:
    lifecycle.change(tx, run, worker=None, phase=None, untidy=True)


def _trajectory_ids(run: Run, recorded: list[Batch]) -> list[str]:
    return [
        str(trajectory_id(UUID(run.id), batch.kind, batch.step, index))
        for batch in recorded
        for index in range(batch.episodes)
    ]
