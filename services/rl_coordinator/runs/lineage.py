"""What a request takes from other runs: a checkpoint to start from or to go on from, or episodes to imitate."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, select

from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.runs import Ancestor
from evomesh.core.errors import Invalid
from evomesh.core.run_config import ASKS_FOR_RL, PROMPTING, RunConfig
from rl_coordinator.runs import scores
from rl_coordinator.tables import Run, runs

_INHERITED = ("base_model", "tune", "lora_rank")
_PARENTS = ("resume_run", "from_run", "trajectories_from")
_OF_A_STAGE = {"algorithm", "batch_size", "group_size", "learning_rate", "kl_coef", "entropy_coef", "temperature"}


def inherit(sql: Connection, request: TrainRequested) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that the parent decides, and the columns that name its files."""
    settings: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    if request.resume_run:
        parent = _with_checkpoint(sql, "resume_run", request.resume_run)
        if parent.config["algorithm"] == "apo":
            raise Invalid(f"resume_run: {parent.run_id} trained no weights. Use from_run")
        if parent.status != "completed":
            raise Invalid(f"resume_run: {parent.run_id} is {parent.status}, not completed")
        settings = _settings(request, parent, (*_INHERITED, "environment", "from_run"))
        if request.steps == 0 and not request.model_fields_set & {"algorithm", *ASKS_FOR_RL}:
            settings["algorithm"] = parent.config["algorithm"]  # it only tests, and its card must say how that trained
        columns = {name: getattr(parent, name) for name in ("checkpoint", "start_checkpoint", "revision", "task_sets")}
        columns["ancestry"] = [*(parent.ancestry or ()), _as_ancestor(parent).model_dump()]
    elif request.from_run:
        parent = _with_checkpoint(sql, "from_run", request.from_run)
        settings = _settings(request, parent, _INHERITED)
        columns = {"start_checkpoint": weights_of(parent), "revision": parent.revision}
    if request.trajectories_from:
        teacher = _named(sql, "trajectories_from", request.trajectories_from)
        if teacher.status != "completed":
            raise Invalid(f"trajectories_from: {teacher.run_id} is {teacher.status}, not completed")
        columns["demonstrations"] = teacher.result["trajectories_key"]
    if request.tasks_from:
        columns["task_sets"] = _named(sql, "tasks_from", request.tasks_from).task_sets
    return settings, columns


def weights_of(run: Run) -> str | None:
    """The checkpoint with its best weights, or None for the base model's. A prompt search's holds none."""
    weights: str | None = (run.checkpoint if run.config["algorithm"] != "apo" else None) or run.start_checkpoint
    return weights


def ancestors_of(sql: Connection, config: Mapping[str, Any]) -> dict[str, Run]:
    """By run id: every run whose weights or episodes go into a run with these settings."""
    found: dict[str, Run] = {}
    waiting = [config]
    while waiting:
        child = waiting.pop()
        for run_id in (child.get(field) for field in _PARENTS):
            if run_id and run_id not in found:
                found[run_id] = sql.execute(select(runs.c.config, runs.c.task_sets).filter_by(run_id=run_id)).one()
                waiting.append(found[run_id].config)
    return found


def task_sets_trained_on(sql: Connection, run: Run) -> list[str]:
    """The files of tasks that the run's ancestors had, apart from its own."""
    keys = {key for ancestor in ancestors_of(sql, run.config).values() for key in (ancestor.task_sets or {}).values()}
    return sorted(keys - set(run.task_sets.values()))


def prompting_of(run: Run) -> dict[str, Any]:
    return dict((run.setup or {}).get("prompting", {}))


def _settings(request: TrainRequested, parent: Run, binding: tuple[str, ...]) -> dict[str, Any]:
    given = request.model_dump(exclude_unset=True, exclude_none=True)
    settings = {name: parent.config[name] for name in binding}
    for name in given.keys() & settings.keys():
        if given[name] != settings[name]:
            raise Invalid(f"{name}: {parent.run_id} has {settings[name]}, and a run that starts from it must too")
    if request.environment == parent.config["environment"]:
        settled = parent.config | prompting_of(parent)
        settings |= {name: settled[name] for name in PROMPTING if name in settled and name not in given}
    return settings


def _as_ancestor(run: Run) -> Ancestor:
    recipe = RunConfig(**{key: value for key, value in run.config.items() if key in RunConfig.model_fields})
    settings = recipe.model_dump(include=_OF_A_STAGE) | {"horizon": recipe.horizon_at(10**9)}
    settings |= {f"reward_weights.{part}": weight for part, weight in (recipe.reward_weights or {}).items()}
    shown = scores.shown(run)
    return Ancestor(
        run_id=run.run_id,
        steps=run.step,
        settings=settings,
        split=recipe.eval_split,
        metric=shown["metric"],
        score=shown["score"],
        tasks=run.result["fitness_metrics"]["eval_tasks"],
    )


def _with_checkpoint(sql: Connection, field: str, run_id: str) -> Run:
    if (run := _named(sql, field, run_id)).checkpoint is None:
        raise Invalid(f"{field}: {run.run_id} is {run.status}, and has no checkpoint")
    return run


def _named(sql: Connection, field: str, run_id: str) -> Run:
    if (run := sql.execute(select(runs).where(runs.c.run_id == run_id)).first()) is None:
        raise Invalid(f"{field}: there is no run {run_id!r}")
    if run.files_left:
        raise Invalid(f"{field}: the files of {run_id} were deleted, to make room")
    return run
