"""What a request takes from other runs: a checkpoint to start from or to resume, episodes, or a teacher."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import JsonValue
from sqlalchemy import ColumnElement, Connection, func, select

from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.runs import Ancestor
from evomesh.contracts.workers import ImitatedImport, ImportedEpisodes, TeacherRun
from evomesh.core.errors import Invalid
from evomesh.core.run_config import ASKS_FOR_RL, PREFERENCE, PROMPT_SEARCH, PROMPTING, SELF
from evomesh.core.run_metrics import METRICS
from evomesh.infra.storage.rows import first_row, one_row
from rl_coordinator.runs import scores
from rl_coordinator.runs.configs import (
    LOGS_UP_TO,
    best_prompt,
    config_with_best_prompt,
    stored_config,
    training_config,
    trains_on_logs,
)
from rl_coordinator.tables import Run, runs, trajectories

# A run's `demonstrations` is the manifest of the run that it imitates. For an import, which may grow, it is a mark:
# this one or `LOGS_UP_TO`, and the number of the last trajectory.
_IMPORTED_UP_TO = "imported-up-to:"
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
    teacher_run: str | None = None
    task_sets: dict[str, str] = field(default_factory=dict)


def inherit(sql: Connection, request: TrainRequested, is_environment: Callable[[str], bool]) -> Inherited:
    """An environment comes before an import of the same name."""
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

    logs = _logs_mark(sql, request, is_environment)
    if logs:
        inherited.demonstrations = logs
        inherited.settings["trajectories_from"] = None
    elif request.trajectories_from:
        inherited.demonstrations = _demonstrations(sql, request.trajectories_from)
    if request.teacher and _is_run(sql, request.teacher) and request.teacher != SELF:
        _manifest_of(sql, "teacher", request.teacher)
        inherited.teacher_run = request.teacher
    if request.tasks_from:
        inherited.task_sets = _run_with_files(sql, "tasks_from", request.tasks_from).task_sets or {}
    return inherited


def _is_run(sql: Connection, run_id: str) -> bool:
    return sql.scalar(select(runs.c.number).filter_by(run_id=run_id)) is not None


def _last_imported(sql: Connection, run_id: str) -> int | None:
    number: int | None = sql.scalar(select(func.max(trajectories.c.number)).where(*_imported_as(run_id)))
    return number


def _logs_mark(sql: Connection, request: TrainRequested, is_environment: Callable[[str], bool]) -> str | None:
    """If the request's environment is an import."""
    last_number = _last_imported(sql, request.environment)
    if last_number is None or is_environment(request.environment):
        return None
    if request.mix or request.trajectories_from not in (None, request.environment):
        raise Invalid(f"{request.environment} is an import, which can't go with mix or with other trajectories_from")
    same_tasks = request.resume_run or request.tasks_from
    earlier_mark = sql.scalar(select(runs.c.demonstrations).filter_by(run_id=same_tasks)) or ""
    return earlier_mark if earlier_mark.startswith(LOGS_UP_TO) else f"{LOGS_UP_TO}{last_number}"


def _demonstrations(sql: Connection, run_id: str) -> str | None:
    if _is_run(sql, run_id):
        return _manifest_of(sql, "trajectories_from", run_id)
    last_number = _last_imported(sql, run_id)
    if last_number is None:
        raise Invalid(f"trajectories_from: there is no run {run_id!r}, and nothing was imported with that run id")
    return f"{_IMPORTED_UP_TO}{last_number}"


def _manifest_of(sql: Connection, setting: str, run_id: str) -> str | None:
    run = _run_with_files(sql, setting, run_id)
    if run.status != "completed" or run.result is None:
        raise Invalid(f"{setting}: {run_id} is {run.status}, not completed")
    if setting == "teacher" and run.step and not run.checkpoint:
        raise Invalid(f"teacher: {run_id} has no checkpoint any more")
    return run.result.trajectories_key


def imitated_manifest(run: Run) -> str | None:
    """Of the run whose episodes `run` learns from."""
    is_imitating_run = run.config.get("trajectories_from") and not (run.demonstrations or "").startswith(
        _IMPORTED_UP_TO
    )
    return run.demonstrations if is_imitating_run else None


def imitated_import(sql: Connection, run: Run) -> ImportedEpisodes | None:
    return _marked_import(sql, run.demonstrations, _IMPORTED_UP_TO, run.config.get("trajectories_from") or "")


def import_as_environment(sql: Connection, mark: str | None, environment: str) -> ImportedEpisodes | None:
    return _marked_import(sql, mark, LOGS_UP_TO, environment)


def _marked_import(sql: Connection, mark: str | None, prefix: str, run_id: str) -> ImportedEpisodes | None:
    """As it was when the run was accepted."""
    if not (mark and mark.startswith(prefix)):
        return None
    rows = (*_imported_as(run_id), trajectories.c.number <= int(mark.removeprefix(prefix)))
    shards = sorted(sql.scalars(select(trajectories.c.shard).where(*rows).distinct()))
    return ImportedEpisodes(run_id=run_id, shards=shards)


def _imported_as(run_id: str) -> tuple[ColumnElement[bool], ...]:
    return trajectories.c.run_id == run_id, trajectories.c.shard.startswith("imports/")


def teacher_run_of(sql: Connection, run: Run) -> TeacherRun | None:
    if not run.teacher_run:
        return None
    teacher = one_row(sql, Run, select(runs).filter_by(run_id=run.teacher_run))
    return TeacherRun(
        base_model=teacher.config["base_model"],
        revision=teacher.revision,
        config=config_with_best_prompt(teacher),
        checkpoint=weights_of(teacher),
    )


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
        imitated = config.trajectories_from if imitated_manifest(child) else None
        for run_id in (config.resume_run, config.from_run, imitated, child.teacher_run):
            if run_id and run_id not in ancestors:
                columns = select(runs.c.config, runs.c.task_sets, runs.c.demonstrations, runs.c.teacher_run)
                parent = one_row(sql, Run, columns.filter_by(run_id=run_id))
                ancestors[run_id] = parent
                unvisited.append(parent)
    return ancestors


def ancestors_task_sets(sql: Connection, run: Run) -> list[str]:
    """The task files that the run's ancestors had, apart from its own. Only uploaded or imported tasks need them."""
    if not (run.task_sets or trains_on_logs(run)):
        return []
    keys: set[str] = set()
    for ancestor in ancestors_of(sql, run).values():
        keys.update((ancestor.task_sets or {}).values())
    return sorted(keys - set((run.task_sets or {}).values()))


def ancestors_imports(sql: Connection, run: Run) -> list[ImitatedImport]:
    """Those that were not checked against the run's own tasks."""
    if not (run.task_sets or trains_on_logs(run)):
        return []
    imports = []
    for ancestor in ancestors_of(sql, run).values():
        logs = import_as_environment(sql, ancestor.demonstrations, ancestor.config["environment"])
        imitated = imitated_import(sql, ancestor)
        if logs and ancestor.demonstrations != run.demonstrations:
            imports.append(ImitatedImport(**dict(logs), was_environment=True, task_sets=[]))
        elif imitated and (trains_on_logs(run) or ancestor.task_sets != run.task_sets):
            task_sets = list((ancestor.task_sets or {}).values())
            with_bad_episodes = stored_config(ancestor).algorithm in PREFERENCE
            imports.append(ImitatedImport(**dict(imitated), with_bad_episodes=with_bad_episodes, task_sets=task_sets))
    return imports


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
