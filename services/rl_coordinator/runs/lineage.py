"""What a request takes from other runs: a checkpoint to start from or to resume, or episodes to imitate."""

from dataclasses import dataclass, field

from pydantic import JsonValue
from sqlalchemy import ColumnElement, Connection, func, select

from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.runs import Ancestor
from evomesh.contracts.workers import ImitatedImport
from evomesh.core.errors import Invalid
from evomesh.core.run_config import ASKS_FOR_RL, PROMPT_SEARCH, PROMPTING
from evomesh.core.run_metrics import METRICS
from evomesh.infra.storage.rows import first_row, one_row
from rl_coordinator.runs import scores
from rl_coordinator.runs.configs import best_prompt, stored_config, training_config
from rl_coordinator.tables import Run, runs, trajectories

_IMPORTED_UP_TO = "imported-up-to:"  # and the number of the last trajectory
# A run that starts from another run's checkpoint must have the same values for these.
_FIXED_BY_CHECKPOINT = ("base_model", "tune", "lora_rank", "lora_experts", "load_in_4bit")
_FIXED_ON_RESUMING = (*_FIXED_BY_CHECKPOINT, "environment", "from_run")
_SHOWN_FOR_ANCESTORS = {
    "algorithm",
    "batch_size",
    "group_size",
    "learning_rate",
    "kl_coef",
    "entropy_coef",
    "temperature",
}


@dataclass
class Inherited:
    settings: dict[str, JsonValue] = field(default_factory=dict)
    checkpoint: str | None = None  # to resume
    start_checkpoint: str | None = None  # the starting model's weights
    revision: str | None = None
    ancestry: list[Ancestor] = field(default_factory=list)
    demonstrations: str | None = None
    task_sets: dict[str, str] = field(default_factory=dict)


def inherit(sql: Connection, request: TrainRequested) -> Inherited:
    if request.resume_run:
        inherited = _resume(request, _run_with_checkpoint(sql, "resume_run", request.resume_run))
    elif request.from_run:
        parent = _run_with_checkpoint(sql, "from_run", request.from_run)
        inherited = Inherited(
            settings=_inherited_settings(request, parent, _FIXED_BY_CHECKPOINT),
            start_checkpoint=weights_of(parent),
            revision=parent.revision,
        )
    else:
        inherited = Inherited()

    if request.trajectories_from:
        inherited.demonstrations = _demonstrations(sql, request.trajectories_from)
    if request.tasks_from:
        inherited.task_sets = _run_with_files(sql, "tasks_from", request.tasks_from).task_sets or {}
    return inherited


def _demonstrations(sql: Connection, run_id: str) -> str | None:
    """The manifest of a run's episodes, or else a mark of how far an import has come, since it may grow."""
    if first_row(sql, Run, select(runs.c.number).filter_by(run_id=run_id)) is None:
        last_number = sql.scalar(select(func.max(trajectories.c.number)).where(*_imported_as(run_id)))
        if last_number is None:
            raise Invalid(f"trajectories_from: there is no run {run_id!r}, and nothing was imported with that run id")
        return f"{_IMPORTED_UP_TO}{last_number}"
    teacher = _run_with_files(sql, "trajectories_from", run_id)
    if teacher.status != "completed" or teacher.result is None:
        raise Invalid(f"trajectories_from: {teacher.run_id} is {teacher.status}, not completed")
    return teacher.result.trajectories_key


def imitates_import(run: Run) -> bool:
    return (run.demonstrations or "").startswith(_IMPORTED_UP_TO)


def imported_shards_of(sql: Connection, run: Run) -> list[str]:
    """Those of the import that the run imitates, as it was when the run was accepted."""
    if not (run.demonstrations and imitates_import(run)):
        return []
    last_number = int(run.demonstrations.removeprefix(_IMPORTED_UP_TO))
    rows = (*_imported_as(run.config["trajectories_from"]), trajectories.c.number <= last_number)
    return sorted(sql.scalars(select(trajectories.c.shard).where(*rows).distinct()))


def _imported_as(run_id: str) -> tuple[ColumnElement[bool], ...]:
    return trajectories.c.run_id == run_id, trajectories.c.shard.startswith("imports/")


def weights_of(run: Run) -> str | None:
    """The checkpoint with the run's best weights, or None for the base model's."""
    if stored_config(run).searches_prompts:  # a prompt search's checkpoint holds no weights
        return run.start_checkpoint
    return run.checkpoint or run.start_checkpoint


def ancestors_of(sql: Connection, run: Run) -> dict[str, Run]:
    """By run id, every run whose weights or episodes went into `run`. The rows have only some columns."""
    ancestors: dict[str, Run] = {}
    unvisited = [run]
    while unvisited:
        child = unvisited.pop()
        config = stored_config(child)
        teacher = None if imitates_import(child) else config.trajectories_from
        for run_id in (config.resume_run, config.from_run, teacher):
            if run_id and run_id not in ancestors:
                columns = select(runs.c.config, runs.c.task_sets, runs.c.demonstrations)
                parent = one_row(sql, Run, columns.filter_by(run_id=run_id))
                ancestors[run_id] = parent
                unvisited.append(parent)
    return ancestors


def ancestors_task_sets(sql: Connection, run: Run) -> list[str]:
    """The task files that the run's ancestors had, apart from its own. A run without uploaded tasks needs none."""
    if not run.task_sets:
        return []
    keys: set[str] = set()
    for ancestor in ancestors_of(sql, run).values():
        keys.update((ancestor.task_sets or {}).values())
    return sorted(keys - set(run.task_sets.values()))


def ancestors_imports(sql: Connection, run: Run) -> list[ImitatedImport]:
    """Those that were not checked against the run's own tasks."""
    return [
        ImitatedImport(
            run_id=ancestor.config["trajectories_from"],
            shards=imported_shards_of(sql, ancestor),
            task_sets=list((ancestor.task_sets or {}).values()),
        )
        for ancestor in (ancestors_of(sql, run).values() if run.task_sets else ())
        if imitates_import(ancestor) and ancestor.task_sets != run.task_sets
    ]


def _resume(request: TrainRequested, parent: Run) -> Inherited:
    algorithm = stored_config(parent).algorithm
    if algorithm in PROMPT_SEARCH:
        raise Invalid(f"resume_run: {parent.run_id} trained no weights. Use from_run")
    if parent.status != "completed":
        raise Invalid(f"resume_run: {parent.run_id} is {parent.status}, not completed")
    settings = _inherited_settings(request, parent, _FIXED_ON_RESUMING)
    chooses_algorithm = request.model_fields_set & {"algorithm", *ASKS_FOR_RL}
    if request.steps == 0 and not chooses_algorithm:
        settings["algorithm"] = algorithm  # the run only tests, and its card must say how the parent was trained
    return Inherited(
        settings=settings,
        checkpoint=parent.checkpoint,
        start_checkpoint=parent.start_checkpoint,
        revision=parent.revision,
        ancestry=[*(parent.ancestry or []), _as_ancestor(parent)],
        task_sets=parent.task_sets or {},
    )


def _inherited_settings(request: TrainRequested, parent: Run, fixed: tuple[str, ...]) -> dict[str, JsonValue]:
    """The parent's values for the `fixed` settings. In the same environment, its prompt is a default too."""
    given = request.model_dump(exclude_unset=True, exclude_none=True)
    parent_config = stored_config(parent)
    settings = {name: getattr(parent_config, name) for name in fixed}
    for name, value in settings.items():
        if name in given and given[name] != value:
            raise Invalid(f"{name}: {parent.run_id} has {value}, and a run that starts from it must too")
    if request.environment == parent_config.environment:
        parent_settings = parent.config | best_prompt(parent)
        for name in PROMPTING:
            if name in parent_settings and name not in given:
                settings[name] = parent_settings[name]
    return settings


def _as_ancestor(run: Run) -> Ancestor:
    config = training_config(run)
    settings = config.model_dump(include=_SHOWN_FOR_ANCESTORS)
    settings["horizon"] = config.horizon_at(10**9)  # at the end of its schedule
    for part, weight in (config.reward_weights or {}).items():
        settings[f"reward_weights.{part}"] = weight
    metric = scores.metric_of(run)
    fitness = scores.final_metrics(run)
    return Ancestor(
        run_id=run.run_id,
        steps=run.step,
        settings=settings,
        split=config.eval_split,
        metric=metric,
        score=fitness[METRICS[metric].after],
        tasks=fitness["eval_tasks"],
    )


def _run_with_checkpoint(sql: Connection, setting: str, run_id: str) -> Run:
    run = _run_with_files(sql, setting, run_id)
    if run.checkpoint is None:
        raise Invalid(f"{setting}: {run_id} is {run.status}, and has no checkpoint")
    return run


def _run_with_files(sql: Connection, setting: str, run_id: str) -> Run:
    run = first_row(sql, Run, select(runs).filter_by(run_id=run_id))
    if run is None:
        raise Invalid(f"{setting}: there is no run {run_id!r}")
    if run.files_left:
        raise Invalid(f"{setting}: the files of {run_id} were deleted, to make room")
    return run
