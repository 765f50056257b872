"""A run's lifecycle: how it is accepted, which changes of state are legal, and how it ends."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

from pydantic import JsonValue
from sqlalchemy import Connection, func, insert, null, select, update

from evomesh.contracts.events.fields import Payload
from evomesh.contracts.events.payloads import TrainCancelled, TrainFailed, TrainRequested
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import FINAL_STATES, Batch, RunState
from evomesh.contracts.workers import run_uuid_of
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Full, Invalid, NotFound
from evomesh.core.logs import log_context
from evomesh.core.run_config import LEARNING_RATES, SELF, WITHOUT_GRADIENTS
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.envs.catalog import Catalog
from evomesh.gate.paired import min_test_tasks
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.storage.rows import all_rows, first_row, one_row
from rl_coordinator.runs import lineage, task_sets
from rl_coordinator.runs.configs import stored_config
from rl_coordinator.tables import Run, batches, clock, runs, tracked_runs

log = logging.getLogger(__name__)

_TRANSITIONS: Mapping[RunState, set[RunState]] = {
    "pending": {"running", "failed", "cancelled"},
    "running": {"completed", "failed", "cancelled"},
    "completed": set(),
    "failed": set(),
    "cancelled": set(),
}
BATCH_ORDER = (batches.c.step, batches.c.kind == "final", batches.c.kind)
_NOT_SETTINGS = {"training_run_id", "timestamp", "num_epochs"}
_VERSIONS = {"base_revision", "task_versions"}  # a run has columns of its own for these


@dataclass(frozen=True)
class ResolvedRequest:
    """A request with its defaults, and with what it takes from other runs."""

    config: TrainRequested
    given: list[str]  # the settings that the request set or inherited, which its plan must keep
    task_sets: dict[str, str]
    inherited: lineage.Inherited


def accept(tx: Transaction, request: TrainRequested, origin: Origin, settings: Settings, notes: Sequence[str]) -> Run:
    """Store a request as a pending run. It is idempotent: a repeated request gets the existing run."""
    sent = _as_sent(request)
    run_id = request.training_run_id or f"run-{uuid4().hex[:12]}"
    existing = find(tx.sql, run_id)
    if existing is not None:
        _require_same_request(existing, sent)
        return existing

    resolved = resolve(tx.sql, request, settings)
    _require_room(tx.sql, settings)
    clock_seconds = tx.sql.execute(select(clock.c.seconds)).scalar_one()
    accepted_at = now()
    new_run = insert(runs).values(
        id=str(uuid4()),
        run_id=run_id,
        status="pending",
        request=sent,
        config=resolved.config.model_dump(exclude=_NOT_SETTINGS | _VERSIONS),
        given=resolved.given,
        task_sets=resolved.task_sets,
        agents=task_sets.agents_among(tx.sql, resolved.task_sets) or None,
        due=clock_seconds + resolved.config.deadline,
        warnings=[*notes, *_warnings(resolved.config)],
        correlation_id=origin.correlation_id or str(uuid4()),
        last_event_id=origin.parent_id,
        checkpoint=resolved.inherited.checkpoint,
        start_checkpoint=resolved.inherited.start_checkpoint,
        demonstrations=resolved.inherited.demonstrations,
        teacher_run=resolved.inherited.teacher_run,
        awaits_feedback=resolved.config.learns_from_feedback or None,
        revision=resolved.inherited.revision,
        ancestry=resolved.inherited.ancestry or null(),
        attempt=0,
        retry_count=0,
        step=0,
        needs_gc=False,
        not_before=accepted_at,
        created_at=accepted_at,
        updated_at=accepted_at,
    )
    run = one_row(tx.sql, Run, new_run.returning(runs))
    for tracker in set(settings.trackers):
        tx.sql.execute(insert(tracked_runs).values(tracker=tracker, run=run.number))
    tx.after_commit(partial(_log, run, logging.INFO, "is accepted"))
    return run


def resolve(sql: Connection, request: TrainRequested, settings: Settings) -> ResolvedRequest:
    settings.require_allowed_model("base_model", request.base_model)
    settings.require_allowed_model("critic_model", request.critic_model)
    settings.require_allowed_model("judge", request.judge)
    inherited = lineage.inherit(sql, request, partial(_is_environment, sql, settings))
    if not (inherited.teacher_run or request.teacher == SELF):
        settings.require_allowed_model("teacher", request.teacher)
    given = _as_sent(request) | inherited.settings

    fields = {"base_model": settings.base_model} | given
    # What has learnt from users' words goes only to the champion's repository.
    if request.algorithm == "baseline" or request.eval_split != "test" or request.learns_from_feedback:
        fields["publish"] = "none"
    config = validate(TrainRequested, fields)

    latest_files = task_sets.latest_files(sql, [config.environment, *(config.mix or {})])
    _pin_versions(request, inherited, latest_files)
    files = {name: inherited.task_sets.get(name, key) for name, key in latest_files.items()}
    return ResolvedRequest(config, sorted(given), files, inherited)


def _pin_versions(request: TrainRequested, inherited: lineage.Inherited, latest_files: Mapping[str, str]) -> None:
    parent = request.resume_run or request.from_run
    if request.base_revision and parent and request.base_revision != inherited.revision:
        raise Invalid(f"base_revision: {parent} has another, and a run that starts from it must keep that")
    inherited.revision = request.base_revision or inherited.revision
    for name, version in (request.task_versions or {}).items():
        key = task_sets.key_of(version)
        if name not in latest_files:
            raise Invalid(f"task_versions: the run has no uploaded tasks named {name}. Give their file with --tasks")
        if inherited.task_sets.get(name, key) != key:
            raise Invalid(f"task_versions: {request.resume_run or request.tasks_from} has another version of {name}")
        inherited.task_sets = inherited.task_sets | {name: key}


def _is_environment(sql: Connection, settings: Settings, name: str) -> bool:
    """As far as this machine knows: the workers may have plug-ins that it lacks."""
    if settings.plugins and not settings.plugins.is_dir():
        settings = settings.model_copy(update={"plugins": None})
    return bool(task_sets.latest_files(sql, [name])) or Catalog(settings).has_environment(name)


def change(tx: Transaction, run: Run, status: RunState | None = None, **columns: object) -> Run:
    """Update a run, and return its new row. Every change of state passes through here."""
    if status is not None:
        if status not in _TRANSITIONS[run.status]:
            raise Conflict(f"Run {run.run_id} is {run.status}, and can't become {status}.")
        columns["status"] = status
    if status in FINAL_STATES:
        columns.update(completed_at=now(), worker=None, phase=None, earlier_checkpoint=None, due=None, needs_gc=True)
    changed = update(runs).filter_by(number=run.number).values(updated_at=now(), needs_sync=True, **columns)
    return one_row(tx.sql, Run, changed.returning(runs))


def announce(tx: Transaction, run: Run, event: Payload) -> Run:
    """Send the run's next event, which names the previous event as its parent."""
    event_id = tx.send(event, Origin(run.correlation_id, run.last_event_id))
    return change(tx, run, last_event_id=str(event_id))


def cancel(tx: Transaction, run_id: str) -> Run:
    run = get(tx.sql, run_id)
    if run.status == "cancelled":
        return run
    if run.status in FINAL_STATES:
        raise Conflict(f"Run {run_id} has ended already: it is {run.status}.")
    run = change(tx, run, "cancelled")
    return announce(tx, run, TrainCancelled(training_run_id=run_id, reason="Cancelled on request.", timestamp=now()))


def fail(tx: Transaction, run: Run, reason: str) -> None:
    tx.after_commit(partial(_log, run, logging.WARNING, f"has failed: {reason}"))
    run = change(tx, run, "failed", error_message=reason)
    announce(tx, run, TrainFailed(training_run_id=run.run_id, reason=reason, timestamp=now()))


def release_checkpoints(tx: Transaction, run_ids: Sequence[str]) -> None:
    """Only a population's members give up their checkpoints. Garbage collection spares those that other runs use."""
    ended = select(runs).where(runs.c.run_id.in_(run_ids), runs.c.status.in_(FINAL_STATES))
    for run in all_rows(tx.sql, Run, ended):
        config = stored_config(run)
        is_teaching = tx.sql.scalar(select(runs.c.number).filter_by(teacher_run=run.run_id, completed_at=None).limit(1))
        if run.checkpoint and config.population_id and config.eval_split == "validation" and not is_teaching:
            owner = run_uuid_of(run.checkpoint)  # the parent run, if this run took no step
            tx.sql.execute(update(runs).filter_by(id=owner).values(needs_gc=True, updated_at=now()))
            change(tx, run, checkpoint=None, needs_gc=True)


def find(sql: Connection, run_id: str) -> Run | None:
    return first_row(sql, Run, select(runs).filter_by(run_id=run_id))


def get(sql: Connection, run_id: str) -> Run:
    run = find(sql, run_id)
    if run is None:
        raise NotFound(f"There is no run {run_id!r}.")
    return run


def counts(sql: Connection) -> dict[str, int]:
    """How many runs are in each state."""
    found = sql.execute(select(runs.c.status, func.count()).group_by(runs.c.status)).all()
    return dict.fromkeys(_TRANSITIONS, 0) | dict(found)


def batches_of(sql: Connection, run: Run) -> list[Batch]:
    query = select(batches).filter_by(run=run.number).order_by(*BATCH_ORDER)
    return [Batch.model_validate(row, from_attributes=True) for row in sql.execute(query)]


def _as_sent(request: TrainRequested) -> dict[str, JsonValue]:
    sent = request.model_dump(exclude_unset=True, exclude_none=True, exclude=_NOT_SETTINGS)
    if request.num_epochs:
        sent["steps"] = request.num_epochs
    return sent


def _require_same_request(run: Run, sent: Mapping[str, JsonValue]) -> None:
    names = (sent.keys() | run.request.keys()) - {"trigger_reason"}
    differing = sorted(name for name in names if sent.get(name) != run.request.get(name))
    if differing:
        raise Conflict(f"training_run_id: {run.run_id} exists with other settings ({', '.join(differing)})")


def _require_room(sql: Connection, settings: Settings) -> None:
    last_place = select(runs.c.number).filter_by(status="pending").offset(settings.max_queue - 1).limit(1)
    if sql.scalar(last_place) is not None:
        raise Full(
            f"The queue is full: {settings.max_queue:,} runs wait (EVOMESH_MAX_QUEUE). Cancel some, or try later."
        )


def _warnings(config: TrainRequested) -> list[str]:
    warnings = []
    rate = config.learning_rate
    updates_weights = config.algorithm not in WITHOUT_GRADIENTS and config.total_steps > 0
    if config.tune == "lora" and rate < 2e-5 and updates_weights and config.trigger_reason != "evolution":
        warnings.append(
            f"A LoRA adapter hardly learns at the rate {rate:g}. The default is {LEARNING_RATES['lora']:g}."
        )
    if config.tune == "all" and rate > 2e-4:
        warnings.append(
            f"The rate {rate:g} can wreck a model when all weights are tuned. The default is {LEARNING_RATES['all']:g}."
        )
    min_tasks = min_test_tasks(config.gate_level)
    if config.eval_tasks < min_tasks and config.publish in ("both", "model"):
        warnings.append(
            f"With fewer than {min_tasks} eval_tasks no model can pass the gate, so no weights will be published."
        )
    return warnings


def _log(run: Run, level: int, message: str) -> None:
    with log_context(run.run_id, run.correlation_id):
        log.log(level, "Run %s %s", run.run_id, message)
