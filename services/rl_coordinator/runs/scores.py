"""A run's scores, under the names that its events give them."""

from collections.abc import Sequence

from evomesh.contracts.events.fields import Metrics
from evomesh.contracts.runs import Batch
from evomesh.core.run_metrics import METRICS, Metric
from evomesh.core.statistics import wilson
from evomesh.core.tasks import Split
from rl_coordinator.runs.configs import stored_config
from rl_coordinator.tables import Run


def fitness_metrics(before: Metrics | None, after: Metrics) -> Metrics:
    """Combine the metrics of the tests before and after training. A run that only tests has none from before."""
    tasks = after["episodes"] - after["episode_errors"]  # only collecting on training tasks can lose any
    fitness = {
        "std_reward": after["std_reward"],
        "eval_tasks": tasks,
        "eval_errors": after["episode_errors"] + after.get("reply_errors", 0),
    }
    # In a mixture, each environment has its own metrics, such as `mean_reward/fetch`.
    environment_suffixes = [key.removeprefix("mean_reward") for key in after if key.startswith("mean_reward/")]
    for suffix in environment_suffixes:
        fitness[f"eval_tasks{suffix}"] = after[f"episodes{suffix}"] - after[f"episode_errors{suffix}"]

    interval_suffixes = ("_low", "_high")
    for names in METRICS.values():
        for suffix in ("", *interval_suffixes, *environment_suffixes):
            key = names.in_batch + suffix
            if key not in after:
                continue
            fitness[names.after + suffix] = after[key]
            if before and key in before and suffix not in interval_suffixes:
                fitness[names.before + suffix] = before[key]

    for name in ("solution_loss", "prompt_tokens", "completion_tokens", "latency_seconds"):
        if name in after:
            fitness[name] = after[name]
    if "success_rate" in after:
        low, high = wilson(after["success_rate"], tasks)
        fitness["task_success_rate_low"] = low
        fitness["task_success_rate_high"] = high
    return fitness


def side_scores(batches: Sequence[Batch], metric: Metric) -> Metrics:
    """The tests of the teacher and of the model that had only imitated it, and what the judge has cost."""
    name = METRICS[metric].in_batch
    tests = [batch for batch in batches if batch.kind in ("teacher", "warm_start") and name in batch.metrics]
    scores = {f"{test.kind}_score": test.metrics[name] for test in tests}
    if "total_judge_tokens" in batches[-1].metrics:
        scores["judge_tokens"] = batches[-1].metrics["total_judge_tokens"]
    return scores


def computed_tokens(batches: Sequence[Batch], eval_split: Split) -> Metrics:
    """What counts towards a budget: everything but the test tasks."""
    counted = [batch for batch in batches if batch.kind == "step" or eval_split != "test"]
    if not all("computed_tokens" in batch.metrics for batch in counted):  # the run began under an earlier version
        return {}
    return {
        "computed_tokens": sum(batch.metrics["computed_tokens"] for batch in counted),
        "training_tokens": sum(batch.metrics["computed_tokens"] for batch in counted if batch.kind == "step"),
    }


def final_metrics(run: Run) -> Metrics:
    """The `fitness_metrics` of a completed run. Other runs have none."""
    if run.result is None:
        return {}
    return run.result.fitness_metrics or {}


def metric_of(run: Run) -> Metric:
    """It can change until the run has ended, since the rewards may still turn out to be graded."""
    if run.setup:
        return run.setup.metric
    return stored_config(run).metric or "success_rate"
