"""A run's life: how it is accepted, which changes of state are legal, and how it ends."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, func, insert, select, update

from evomesh.contracts.events.fields import Payload
from evomesh.contracts.events.payloads import TrainCancelled, TrainFailed, TrainRequested
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.publications import CompletedRunsQuery
from evomesh.contracts.runs import FINAL_STATES, Batch, RunState
from evomesh.contracts.workers import PlanQuery
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Full, Invalid, NotFound
from evomesh.core.logs import about
from evomesh.core.run_config import DERIVED, LEARNING_RATES, WITHOUT_GRADIENTS, RunConfig
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.gate.paired import fewest_tasks
from evomesh.infra.messaging.mailbox import Transaction
from rl_coordinator.runs import lineage, task_sets
from rl_coordinator.tables import Run, batches, clock, runs

log = logging.getLogger(__name__)

_LEGAL: Mapping[RunState, set[RunState]] = {
    "pending": {"running", "failed", "cancelled"},
    "running": {"completed", "failed", "cancelled"},
    "completed": set(),
    "failed": set(),
    "cancelled": set(),
}
_NOT_SETTINGS = {"training_run_id", "timestamp", "num_epochs"}


def find(sql: Connection, run_id: str) -> Run | None:
    return sql.execute(select(runs).where(runs.c.run_id == run_id)).first()


def get(sql: Connection, run_id: str) -> Run:
    if (run := find(sql, run_id)) is None:
        raise NotFound(f"There is no run {run_id!r}.")
    return run


def counts(sql: Connection) -> dict[str, int]:
    found = sql.execute(select(runs.c.status, func.count()).group_by(runs.c.status)).all()
    return dict.fromkeys(_LEGAL, 0) | dict(found)


def batches_of(sql: Connection, run: Run) -> list[Batch]:
    query = select(batches).where(batches.c.run == run.number).order_by(batches.c.step, batches.c.kind == "final")
    return [Batch.model_validate(row, from_attributes=True) for row in sql.execute(query)]


def to_publish(sql: Connection, asked: CompletedRunsQuery) -> list[tuple[str, datetime]]:
    within = runs.c.status == "completed", runs.c.completed_at > asked.after, runs.c.completed_at <= asked.until
    query = select(runs.c.run_id, runs.c.completed_at, runs.c.config).where(*within).order_by(runs.c.completed_at)
    with sql.execute(query) as rows:  # not by SQL, which in PostgreSQL can't look into JSON that holds a NUL
        return list(islice(((row.run_id, row.completed_at) for row in rows if row.config["publish"] != "none"), 1000))


def recipe_of(run: Run) -> RunConfig:
    settings = {key: value for key, value in run.config.items() if key in RunConfig.model_fields}
    return RunConfig.model_validate({"early_stopping": 0} | settings)  # a run stored without it takes all its steps


def settled_recipe(run: Run) -> RunConfig:
    """With the best prompt that a search has found."""
    return recipe_of(run).model_copy(update=lineage.prompting_of(run))


def awaits_plan(run: Run) -> bool:
    """Whether its plan may still change its settings. Those of an environment are known from the start."""
    is_file = run.config["environment"] in (run.task_sets or ()) and not run.agents and not run.config["mix"]
    return run.given is not None and bool(is_file or run.config["epochs"])


def shown_config(run: Run) -> dict[str, Any]:
    """A setting that is still to be derived is None."""
    undecided = [name for name in DERIVED if name not in run.given] if awaits_plan(run) else []
    return dict(run.config) | dict.fromkeys(undecided)


def total_steps(run: Run) -> int | None:
    return None if awaits_plan(run) else recipe_of(run).total_steps


def accept(
    tx: Transaction, request: TrainRequested, origin: Origin, settings: Settings, notes: Sequence[str] = ()
) -> Run:
    """Store a request. One with a known run id is that run."""
    sent = _as_sent(request)
    run_id = request.training_run_id or f"run-{uuid4().hex[:12]}"

    if known := find(tx.sql, run_id):
        keys = (sent.keys() | known.request.keys()) - {"trigger_reason"}
        if differing := sorted(key for key in keys if sent.get(key) != known.request.get(key)):
            raise Conflict(f"training_run_id: {run_id} exists with other settings ({', '.join(differing)})")
        return known

    settled, columns = _settle(tx.sql, request, settings)
    _require_room(tx.sql, settings)
    row = columns | {
        "id": str(uuid4()),
        "run_id": run_id,
        "status": "pending",
        "request": sent,
        "config": settled.model_dump(exclude=_NOT_SETTINGS),
        "due": tx.sql.execute(select(clock.c.seconds)).scalar_one() + settled.deadline,
        "warnings": [*notes, *_warnings(settled)],
        "correlation_id": origin.correlation_id or str(uuid4()),
        "last_event_id": origin.parent_id,
        "untidy": False,
        "unrecorded": True,
        **dict.fromkeys(("attempt", "setbacks", "step"), 0),
        **dict.fromkeys(("not_before", "created_at", "updated_at"), now()),
    }
    run = tx.sql.execute(insert(runs).values(row).returning(runs)).one()
    tx.after_commit(partial(_log, run, logging.INFO, "is accepted"))
    return run


def plan_query(sql: Connection, request: TrainRequested, settings: Settings) -> PlanQuery:
    settled, columns = _settle(sql, request, settings)
    return PlanQuery(
        environment=settled.environment,
        base_model=settled.base_model,
        revision=columns.get("revision"),
        recipe=RunConfig(**settled.model_dump(include=set(RunConfig.model_fields))),
        given=columns["given"],
        task_sets=columns["task_sets"],
    )


def _as_sent(request: TrainRequested) -> dict[str, Any]:
    sent = request.model_dump(exclude_unset=True, exclude_none=True, exclude=_NOT_SETTINGS)
    if request.num_epochs:
        sent["steps"] = request.num_epochs
    return sent


def _settle(sql: Connection, request: TrainRequested, settings: Settings) -> tuple[TrainRequested, dict[str, Any]]:
    """The request with what it inherits, and the run's columns that say what it uses."""
    _require_allowed_models(request, settings)
    inherited, columns = lineage.inherit(sql, request)
    given = _as_sent(request) | inherited
    untrained = {"publish": "none"} if request.algorithm == "baseline" or request.eval_split != "test" else {}
    settled = validate(TrainRequested, {"base_model": settings.base_model} | given | untrained)
    pinned = task_sets.pinned(sql, [settled.environment, *(settled.mix or ())])
    parents_tasks = columns.get("task_sets") or {}
    return settled, columns | {
        "given": sorted(given),
        "task_sets": {name: parents_tasks.get(name, key) for name, key in pinned.items()},
        "agents": task_sets.agents_among(sql, pinned) or None,
    }


def _log(run: Run, level: int, words: str) -> None:
    with about(run.run_id, run.correlation_id):
        log.log(level, "Run %s %s", run.run_id, words)


def _require_allowed_models(request: TrainRequested, settings: Settings) -> None:
    for field in ("base_model", "critic_model"):
        name, allowed = getattr(request, field), settings.allowed_models
        if (
            allowed
            and name not in (None, settings.base_model)
            and not any(fnmatchcase(name.lower(), one.lower()) for one in allowed)
        ):
            raise Invalid(f"{field}: {name} is not among the operator's EVOMESH_ALLOWED_MODELS ({', '.join(allowed)})")


def _require_room(sql: Connection, settings: Settings) -> None:
    if sql.scalar(select(runs.c.number).filter_by(status="pending").offset(settings.max_queue - 1).limit(1)):
        raise Full(
            f"The queue is full: {settings.max_queue:,} runs wait (EVOMESH_MAX_QUEUE). Cancel some, or try later."
        )


def change(tx: Transaction, run: Run, status: RunState | None = None, **values: Any) -> Run:
    """Every change of state passes through here."""
    if status is not None:
        if status not in _LEGAL[run.status]:
            raise Conflict(f"Run {run.run_id} is {run.status}, and can't become {status}.")
        values["status"] = status
    if status in FINAL_STATES:
        values |= {
            "completed_at": now(),
            "worker": None,
            "phase": None,
            "earlier_checkpoint": None,
            "due": None,
            "untidy": True,
        }
    changed = update(runs).where(runs.c.number == run.number).values(updated_at=now(), unrecorded=True, **values)
    return tx.sql.execute(changed.returning(runs)).one()


def announce(tx: Transaction, run: Run, payload: Payload) -> Run:
    return change(tx, run, last_event_id=str(tx.send(payload, Origin(run.correlation_id, run.last_event_id))))


def cancel(tx: Transaction, run_id: str) -> Run:
    run = get(tx.sql, run_id)
    if run.status == "cancelled":
        return run
    if run.status in FINAL_STATES:
        raise Conflict(f"Run {run_id} has ended already: it is {run.status}.")
    event = TrainCancelled(training_run_id=run_id, reason="Cancelled on request.", timestamp=now())
    return announce(tx, change(tx, run, "cancelled"), event)


def release(tx: Transaction, run_ids: Sequence[str]) -> None:
    """Only a population's members give up their checkpoints. The janitor spares one that another run has taken."""
    for run in tx.sql.execute(select(runs).where(runs.c.run_id.in_(run_ids), runs.c.status.in_(FINAL_STATES))).all():
        if run.checkpoint and run.config["population_id"] and run.config["eval_split"] == "validation":
            owner = runs.c.id == run.checkpoint.split("/")[1]  # its parent, if it took no step
            tx.sql.execute(update(runs).where(owner).values(untidy=True, updated_at=now()))
            change(tx, run, checkpoint=None, untidy=True)


def fail(tx: Transaction, run: Run, reason: str) -> None:
    event = TrainFailed(training_run_id=run.run_id, reason=reason, timestamp=now())
    tx.after_commit(partial(_log, run, logging.WARNING, f"has failed: {reason}"))
    announce(tx, change(tx, run, "failed", error_message=reason), event)


def _warnings(request: TrainRequested) -> list[str]:
    fewest = fewest_tasks(request.gate_level)
    checks = (
        (
            request.tune == "lora"
            and request.learning_rate < 2e-5
            and request.algorithm not in WITHOUT_GRADIENTS
            and request.total_steps
            and request.trigger_reason != "evolution",
            f"A LoRA adapter hardly learns at the rate {request.learning_rate:g}. "
            f"The default is {LEARNING_RATES['lora']:g}.",
        ),
        (
            request.tune == "all" and request.learning_rate > 2e-4,
            f"The rate {request.learning_rate:g} can wreck a model when all weights are tuned. "
            f"The default is {LEARNING_RATES['all']:g}.",
        ),
        (
            request.eval_tasks < fewest and request.publish in ("both", "model"),
            f"With fewer than {fewest} eval_tasks no model can pass the gate, so no weights will be published.",
        ),
    )
    return [warning for applies, warning in checks if applies]
