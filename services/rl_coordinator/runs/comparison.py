"""Several runs' final tests side by side, on the tasks that all of them met."""

from statistics import fmean

from evomesh.contracts.comparison import ComparedRun, Comparison
from evomesh.contracts.runs import RunRecord
from evomesh.core.errors import Conflict
from evomesh.core.run_metrics import METRICS, Metric
from evomesh.core.statistics import bonett_price, student, wilson
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.verdicts import results_of

_Interval = tuple[float, float] | None


def compare_runs(artifacts: Artifacts, runs: list[RunRecord]) -> Comparison:
    """A model's test leaves out what it was trained on, so the runs' own scores may be on different tasks."""
    for run in runs:
        if run.status != "completed" or run.files_left:
            state = "without its episodes" if run.files_left else run.status
            raise Conflict(f"Run {run.run_id} is {state}, so it can't be compared.")
        if METRICS[run.metric].is_relative:
            raise Conflict(f"Run {run.run_id} measures {run.metric} against its own start. Test its model with eval.")
    # One model's rewards may all have been 0 or 1, and another's not.
    is_graded = any(run.metric == "mean_reward" for run in runs)
    metrics: list[Metric] = ["mean_reward" if is_graded and run.metric != "loss" else run.metric for run in runs]
    scores = [_scores(artifacts, run, metric) for run, metric in zip(runs, metrics, strict=True)]
    shared = [task for task in scores[0] if all(task in own for own in scores)]
    if not shared:
        raise Conflict("These runs were tested on different tasks, so they can't be compared.")

    first = [scores[0][task] for task in shared]
    rows = []
    for index, (run, metric, own) in enumerate(zip(runs, metrics, scores, strict=True)):
        is_paired = index > 0 and metric == metrics[0]
        if metric == "loss" and run.base_model != runs[0].base_model:  # it is a mean over each model's own tokens
            is_paired = False
        rows.append(_row(run, metric, [own[task] for task in shared], first if is_paired else None))
    return Comparison(tasks=len(shared), left_out=max(map(len, scores)) - len(shared), runs=rows)


def _scores(artifacts: Artifacts, run: RunRecord, metric: Metric) -> dict[str, float]:
    results = results_of(artifacts, run, "final", metric)
    return {task: float(result.score) for task, result in results.items() if result.score is not None}


def _row(run: RunRecord, metric: Metric, scores: list[float], first: list[float] | None) -> ComparedRun:
    assert run.result
    figures = run.result.fitness_metrics or {}
    interval = wilson(fmean(scores), len(scores)) if metric == "success_rate" else student(scores)
    changes = [own - other for own, other in zip(scores, first, strict=True)] if first else None
    return ComparedRun(
        run_id=run.run_id,
        model=(run.config.algorithm == "baseline" and (run.config.from_run or run.base_model)) or run.run_id,
        metric=metric,
        score=fmean(scores),
        interval=interval,
        difference=fmean(changes) if changes else None,
        difference_interval=_paired_interval(metric, changes) if changes else None,
        latency_seconds=figures.get("latency_seconds"),
        prompt_tokens=figures.get("prompt_tokens"),
        completion_tokens=figures.get("completion_tokens"),
    )


def _paired_interval(metric: Metric, changes: list[float]) -> _Interval:
    if metric == "success_rate":
        return bonett_price(changes.count(1), changes.count(-1), len(changes))
    return student(changes)
