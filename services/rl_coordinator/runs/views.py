"""A run's row as the replies that callers get."""

from datetime import timedelta

from sqlalchemy import Connection

from evomesh.contracts.runs import FINAL_STATES, AcceptedRun, RunRecord, RunSummary
from evomesh.core.redaction import Redactor
from evomesh.core.run_config import FREE_TEXT
from evomesh.core.run_metrics import METRICS
from rl_coordinator.replies import reply_from
from rl_coordinator.runs import configs, lineage, scores, task_sets
from rl_coordinator.tables import Run

_EXIT_CODES = {"completed": 0, "failed": 1}


def accepted(run: Run) -> AcceptedRun:
    config = configs.stored_config(run)
    return reply_from(
        run,
        AcceptedRun,
        training_run_id=run.run_id,
        run_uuid=run.id,
        config=configs.shown_config(run),
        environment=config.environment,
        population_id=config.population_id,
    )


def summary(run: Run) -> RunSummary:
    config = configs.stored_config(run)
    metric = scores.metric_of(run)
    names = METRICS[metric]
    baseline = run.baseline or {}
    latest = run.metrics or {}
    final = scores.final_metrics(run)
    return reply_from(
        run,
        RunSummary,
        phase=_phase(run),
        environment=config.environment,
        base_model=config.base_model,
        base_revision=run.revision,
        task_versions=task_versions(run),
        config=configs.shown_config(run),
        best_prompt=configs.best_prompt(run) or None,
        engine=run.setup.engine if run.setup else None,
        sampler=run.setup.sampler if run.setup else None,
        precision=run.setup.precision if run.setup else None,
        current_epoch=run.step,
        total_epochs=configs.total_steps(run),
        best_step=run.setup.best_step if run.setup else None,
        files_left=run.files_left or "all",
        checkpoint_path=run.checkpoint,
        metrics=latest,
        mean_reward=final.get("avg_reward", latest.get("mean_reward")),
        std_reward=final.get("std_reward", latest.get("std_reward")),
        final_reward=final.get("avg_reward"),
        metric=metric,
        baseline_score=baseline.get(names.in_batch),
        score=final.get(names.after),
        score_low=final.get(f"{names.after}_low"),
        score_high=final.get(f"{names.after}_high"),
        baseline_success_rate=final.get("baseline_success_rate") if final else baseline.get("success_rate"),
        task_success_rate=final.get("task_success_rate"),
        exit_code=_EXIT_CODES.get(run.status),
    )


def task_versions(run: Run) -> dict[str, str]:
    return {name: task_sets.version_of(key) for name, key in (run.task_sets or {}).items()}


def redacted_summary(run: Run, redactor: Redactor) -> RunSummary:
    """A summary whose prompts hold no secrets."""
    shown = summary(run)
    prompts = {name: shown.config[name] for name in FREE_TEXT if shown.config.get(name)}
    # In one call, so that a secret which is found in one prompt is removed from all.
    prompts, best_prompt = redactor.clean([prompts, shown.best_prompt])
    return shown.model_copy(update={"config": shown.config | prompts, "best_prompt": best_prompt})


def record(sql: Connection, run: Run) -> RunRecord:
    config = configs.stored_config(run)
    return reply_from(
        run,
        RunRecord,
        environment=config.environment,
        base_model=config.base_model,
        config=configs.config_with_best_prompt(run),
        environment_is_import=configs.trains_on_logs(run),
        geometry_config=config.geometry_config,
        publish=config.publish,
        ancestry=run.ancestry or [],
        metrics=run.metrics or {},
        descends_from=list(lineage.ancestors_of(sql, run)),
        model_was_named=any(name in run.request for name in ("base_model", "from_run", "resume_run")),
    )


def _phase(run: Run) -> str | None:
    if run.status in FINAL_STATES:
        return None
    if run.awaited and run.awaited_since:
        deadline = run.awaited_since + timedelta(seconds=configs.stored_config(run).runner_wait)
        return f"waiting for a runner of {run.awaited}, until {deadline:%Y-%m-%d %H:%M:%S} UTC"
    if run.awaits_feedback:
        return "collecting its feedback"
    if run.unfit:
        return f"waiting for a worker that fits. {run.unfit}"
    return run.phase if run.worker else "waiting for a worker"
