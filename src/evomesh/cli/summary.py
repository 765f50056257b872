"""Printing the summary of a run: its state, scores, publication, and accuracy by label."""

from collections.abc import Iterator

from evomesh.cli.output import format_change, print_fields, print_table
from evomesh.contracts.breakdown import Breakdown, LabelReport
from evomesh.contracts.events.fields import Metrics
from evomesh.contracts.events.payloads import ModelPublished
from evomesh.contracts.runs import PublicationStatus, RunStatus
from evomesh.core.number_format import percent
from evomesh.core.run_metrics import METRICS, Metric, mixed_environments
from evomesh.core.settings import command_name
from evomesh.sdk.api import Json
from evomesh.sdk.output import format_score

Fields = Iterator[tuple[str, object]]

_DELETED_FILES = {"none": "deleted", "model": "deleted, but for the model"}
_MAX_LABELS = 10
_MAX_CONFUSIONS = 5


def print_summary(run: RunStatus) -> None:
    fitness = (run.result and run.result.fitness_metrics) or {}
    print_fields(
        [
            ("Run", run.run_id),
            ("Status", _state(run)),
            ("Error", run.error_message),
            ("Environment", run.environment),
            ("Base model", run.base_model),
            ("Device", run.device),
            ("Files", _DELETED_FILES.get(run.files_left)),
            ("Weights from", run.config["from_run"]),
            ("Steps", _steps(run)),
            ("Checkpoint", _best_checkpoint(run)),
            (METRICS[run.metric].title, _score(run, fitness)),
            *_scores_by_environment(run.metric, fitness),
            *_judge_and_teacher(run, fitness),
            ("Trivial guess", _trivial_guess(run.breakdown)),
            *_beside_success_rate(run, fitness),
            *_best_prompts(run.best_prompt or {}),
            *_publication(run.publication),
            *(("Warning", warning) for warning in run.warnings),
        ]
    )
    if run.breakdown and run.breakdown.labels:
        _print_labels(run.breakdown.labels)


def published_fields(published: ModelPublished) -> Fields:
    if published.gate:
        override = " The operator overrode it." if published.gate.overridden else ""
        yield "Gate", published.gate.reason + override
    yield "Model", published.model_url or "not published"
    if published.repo_url:
        yield "Dataset", f"{published.repo_url} ({published.trajectory_count:,} episodes)"
    for warning in published.warnings or ():
        yield "Warning", warning


def _publication(publication: PublicationStatus | None) -> Fields:
    if publication is None:
        return
    if publication.event:
        yield from published_fields(publication.event)
    else:
        yield "Publication", f"{publication.status}. {publication.reason or ''}"


def _state(run: RunStatus) -> str:
    state = f"{run.status} ({run.phase})" if run.phase else run.status
    if run.started_at and run.completed_at:
        duration = run.completed_at - run.started_at
        state += f" after {duration.total_seconds():.0f} s"
    return state


def _steps(run: RunStatus) -> str | None:
    if not run.total_epochs:
        return f"{run.current_epoch}, {run.config['algorithm']}" if run.current_epoch else None
    text = f"{run.current_epoch} of {run.total_epochs}, {run.config['algorithm']}"
    if run.status == "completed" and run.current_epoch < run.total_epochs:
        text += ", stopped early"
    return text


def _best_checkpoint(run: RunStatus) -> str | None:
    if run.best_step is None:
        return None
    name = f"step {run.best_step}" if run.best_step else "the one that the run resumed from"
    if run.status == "completed":
        return f"{name}, which was the best on validation and is tested"
    return f"{name}, the best on validation so far"


def _score(run: RunStatus, fitness: Metrics) -> str | None:
    if not fitness:
        if run.baseline_score is None:
            return None
        return f"{format_score(run.metric, run.baseline_score)} before"
    tasks = fitness["eval_tasks"]
    text = format_change(run.metric, run.baseline_score, run.score, tasks)
    if run.score_low is not None:
        low = format_score(run.metric, run.score_low, tasks)
        high = format_score(run.metric, run.score_high, tasks)
        text += f" (95% interval {low} to {high})"
    split = "training" if run.config["eval_split"] == "train" else "held-out"
    text += f", on {tasks:,.0f} {split} tasks"
    if fitness["eval_errors"]:
        text += f"; {fitness['eval_errors']:,.0f} ended in an error"
    return text


def _scores_by_environment(metric: Metric, fitness: Metrics) -> Fields:
    """For each environment of a mixture."""
    keys = METRICS[metric]
    for environment in mixed_environments(metric, fitness):
        before = fitness.get(f"{keys.before}/{environment}")
        after = fitness[f"{keys.after}/{environment}"]
        tasks = fitness[f"eval_tasks/{environment}"]
        yield f"  in {environment}", f"{format_change(metric, before, after, tasks)}, on {tasks:,.0f}"


def _judge_and_teacher(run: RunStatus, fitness: Metrics) -> Fields:
    tasks = fitness.get("eval_tasks")
    if "teacher_score" in fitness:
        yield "Teacher", f"{format_score(run.metric, fitness['teacher_score'], tasks)}, by {run.config['teacher']}"
    if "warm_start_score" in fitness:
        yield "After imitation", format_score(run.metric, fitness["warm_start_score"], tasks)
    if "judge_tokens" in fitness:
        yield "Judge", f"{run.config['judge']}, with {fitness['judge_tokens']:,.0f} tokens"
    if run.metric == "win_rate" and "task_success_rate" in fitness:
        yield "Success rate", format_change("success_rate", run.baseline_success_rate, run.task_success_rate, tasks)


def _trivial_guess(breakdown: Breakdown | None) -> str | None:
    if breakdown is None:
        return None
    score = percent(breakdown.trivial_success_rate, breakdown.tasks)
    return f"{score}, by always giving the commonest training answer, {breakdown.trivial_guess!r}"


def _beside_success_rate(run: RunStatus, fitness: Metrics) -> Fields:
    if run.metric != "success_rate" or not fitness:
        return
    success_rate = fitness["task_success_rate"]
    if success_rate != 1 and run.files_left == "all":
        wrong = round(fitness["eval_tasks"] * (1 - success_rate))
        yield "Wrong answers", f"{wrong:,}; see `{command_name()} show {run.run_id} --wrong`"
    if fitness["avg_reward"] != success_rate:
        yield "Mean reward", format_change("mean_reward", fitness.get("baseline_avg_reward"), fitness["avg_reward"])


def _best_prompts(best_prompt: Json) -> Fields:
    """The best prompt is an agent's resource, or else the system prompt."""
    prompts = best_prompt.get("resources") or best_prompt
    for name, text in prompts.items():
        if isinstance(text, str):
            yield "Best prompt", f"{name}: {text}"


def _print_labels(report: LabelReport) -> None:
    tested = [score for score in report.scores if score.tasks]
    worst = tested[:_MAX_LABELS]
    title = "Accuracy by label, the worst first"
    if len(worst) < len(tested):
        title += f" ({len(worst)} of {len(tested)}; --json has all)"
    print(f"\n{title}")
    print_table(
        ("", score.label, percent(score.correct / score.tasks, score.tasks), f"{score.correct:,} of {score.tasks:,}")
        for score in worst
    )
    if report.confusions:
        print(f"\nCommonest confusions, expected -> predicted (replies with a wrong label: {report.confused:,})")
        confusions = report.confusions[:_MAX_CONFUSIONS]
        print_table(("", f"{pair.count:,}", f"{pair.expected} -> {pair.predicted}") for pair in confusions)
    if report.no_label:
        unfinished = f" ({report.unfinished:,} unfinished)" if report.unfinished else ""
        print(f"\nReplies that are no label: {report.no_label:,}{unfinished}")
        replies = report.no_label_replies[:_MAX_CONFUSIONS]
        print_table(("", f"{entry.count:,}", entry.reply or "(empty)") for entry in replies)
