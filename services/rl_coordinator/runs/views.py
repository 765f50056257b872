"""A run as callers see it."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from evomesh.contracts.runs import FINAL_STATES, RunRecord
from evomesh.core.redaction import Redactor
from evomesh.core.run_config import PROMPTING
from rl_coordinator.runs import scores
from rl_coordinator.runs.lifecycle import settled_recipe, shown_config, total_steps
from rl_coordinator.runs.lineage import ancestors_of, prompting_of
from rl_coordinator.tables import Run


def accepted(run: Run) -> dict[str, Any]:
    return {
        "training_run_id": run.run_id,
        "run_id": run.run_id,
        "run_uuid": run.id,
        "status": run.status,
        "config": shown_config(run),
        "environment": run.config["environment"],
        "population_id": run.config["population_id"],
        "warnings": run.warnings,
    }


def row(run: Run) -> dict[str, Any]:
    latest, fitness = run.metrics or {}, (run.result or {}).get("fitness_metrics", {})
    return {
        "number": run.number,
        "id": run.id,
        "run_id": run.run_id,
        "status": run.status,
        "phase": _phase(run),
        "environment": run.config["environment"],
        "base_model": run.config["base_model"],
        "task_versions": {name: Path(key).name.partition(".")[0] for name, key in (run.task_sets or {}).items()},
        "config": shown_config(run),
        "warnings": run.warnings,
        "best_prompt": prompting_of(run) or None,
        "correlation_id": run.correlation_id,
        "attempt": run.attempt,
        "device": run.device,
        "current_epoch": run.step,
        "total_epochs": total_steps(run),
        "best_step": (run.setup or {}).get("best_step"),
        "files_left": run.files_left or "all",
        "checkpoint_path": run.checkpoint,
        "metrics": latest,
        "mean_reward": fitness.get("avg_reward", latest.get("mean_reward")),
        "std_reward": fitness.get("std_reward", latest.get("std_reward")),
        "final_reward": fitness.get("avg_reward"),
        **scores.shown(run),
        "error_message": run.error_message,
        "exit_code": {"completed": 0, "failed": 1}.get(run.status),
        "created_at": run.created_at,
        "started_at": run.started_at,
        "updated_at": run.updated_at,
        "completed_at": run.completed_at,
    }


def redacted(shown: dict[str, Any], redactor: Redactor) -> dict[str, Any]:
    """A row whose prompts have no secrets."""
    prompts = {name: shown["config"][name] for name in PROMPTING if shown["config"].get(name)}
    prompts, best = redactor.clean([prompts, shown["best_prompt"]])
    return shown | {"config": shown["config"] | prompts, "best_prompt": best}


def _phase(run: Run) -> str | None:
    if run.status in FINAL_STATES:
        return None
    if run.awaited:
        deadline = run.awaited_since + timedelta(seconds=run.config["runner_wait"])
        return f"waiting for a runner of {run.awaited}, until {deadline:%Y-%m-%d %H:%M:%S} UTC"
    if run.unfit:
        return f"waiting for a worker that fits. {run.unfit}"
    return str(run.phase) if run.worker else "waiting for a worker"


def record(sql: Connection, run: Run) -> RunRecord:
    more = {
        "recipe": settled_recipe(run),
        "ancestry": run.ancestry or [],
        "descends_from": list(ancestors_of(sql, run.config)),
        "model_was_named": bool(run.request.keys() & {"base_model", "from_run", "resume_run"}),
    }
    return RunRecord.model_validate({**run.config, **run._mapping, **more})
