"""A run's scores, under the names that events and its status give them."""

from typing import Any

from evomesh.contracts.events.fields import Metrics
from evomesh.core.run_metrics import METRICS, Metric
from evomesh.core.statistics import wilson
from rl_coordinator.tables import Run


def fitness_metrics(before: Metrics | None, after: Metrics) -> Metrics:
    """From the metrics of the two tests. A run that only tests has none from before."""
    tasks = after["episodes"] - after["episode_errors"]  # only collecting on training tasks can lose any
    fitness = {
        "std_reward": after["std_reward"],
        "eval_tasks": tasks,
        "eval_errors": after["episode_errors"] + after.get("reply_errors", 0),
    }
    mixed = [metric.partition("/")[2] for metric in after if metric.startswith("mean_reward/")]
    for name in mixed:
        fitness[f"eval_tasks/{name}"] = after[f"episodes/{name}"] - after[f"episode_errors/{name}"]

    for names in METRICS.values():
        for suffix in ("", "_low", "_high", *(f"/{name}" for name in mixed)):
            key = names.in_batch + suffix
            if key in after:
                fitness[names.after + suffix] = after[key]
                if before and key in before and not suffix.startswith("_"):
                    fitness[names.before + suffix] = before[key]
    if "success_rate" in after:
        fitness["task_success_rate_low"], fitness["task_success_rate_high"] = wilson(after["success_rate"], tasks)
    return fitness


def metric_of(run: Run) -> Metric:
    """Until the run is over, its rewards may still turn out to be graded."""
    metric: Metric = (run.setup or {}).get("metric") or run.config.get("metric") or "success_rate"
    return metric


def shown(run: Run) -> dict[str, Any]:
    metric = metric_of(run)
    names = METRICS[metric]
    before = run.baseline or {}
    fitness = (run.result or {}).get("fitness_metrics", {})
    return {
        "metric": metric,
        "baseline_score": before.get(names.in_batch),
        "score": fitness.get(names.after),
        "score_low": fitness.get(f"{names.after}_low"),
        "score_high": fitness.get(f"{names.after}_high"),
        "baseline_success_rate": fitness.get("baseline_success_rate") if fitness else before.get("success_rate"),
        "task_success_rate": fitness.get("task_success_rate"),
    }
