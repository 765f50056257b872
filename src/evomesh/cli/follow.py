"""Watching a run to its end, with a live progress bar, and summing it up."""

import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from evomesh.cli.client import Client
from evomesh.cli.output import change, percent, print_table, say, score
from evomesh.cli.plans import print_plan
from evomesh.cli.wrong_answers import print_labels
from evomesh.contracts.breakdown import Breakdown
from evomesh.contracts.runs import FINAL_STATES
from evomesh.core.errors import Unavailable
from evomesh.core.run_metrics import METRICS, Metric, mixed_environments
from evomesh.core.settings import command_name
from evomesh.core.text import printable

Status = dict[str, Any]

_TRAINING_PHASES = ("training", "warming up on solutions")


def follow(client: Client, run_id: str, meanwhile: Callable[[], None] = lambda: None) -> Status:
    """Returns the run's status once nothing more will happen to it. A restart of the mesh only delays that."""
    status: Status = client.status(run_id)
    console = Console(stderr=True)
    shown = ""
    trouble = ""
    plan_printed = False
    text = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), text
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=status["total_epochs"])
        while True:
            if status["plan"] and not plan_printed:
                print_plan(status["plan"])
                plan_printed = True
            if _settled(status):
                return status

            activity = printable(trouble or _activity(status))
            bar.update(task, completed=status["current_epoch"], total=status["total_epochs"], description=activity)
            bar.tasks[0].finished_time = None  # the last step is not the end: keep the clock running
            line = f"{steps_done(status)} {activity}"
            if not console.is_terminal and line != shown:
                say(line)
                shown = line
            time.sleep(0.25)
            meanwhile()
            try:
                status = client.status(run_id)
                trouble = ""
            except Unavailable:
                trouble = "waiting for the coordinator"


def steps_done(status: Status) -> str:
    """The total is unknown until the run has its plan."""
    total = status["total_epochs"]
    return f"{status['current_epoch']}/{'?' if total is None else total}"


def succeeded(status: Status) -> bool:
    return status["status"] == "completed" and (status["publication"] or {}).get("status") != "failed"


def print_summary(status: Status) -> None:
    config, publication = status["config"], status["publication"] or {}
    published = publication.get("event") or {}
    state = f"{status['status']} ({status['phase']})" if status["phase"] else status["status"]
    if status["started_at"] and status["completed_at"]:
        took = datetime.fromisoformat(status["completed_at"]) - datetime.fromisoformat(status["started_at"])
        state += f" after {took.total_seconds():.0f} s"
    fitness = (status["result"] or {}).get("fitness_metrics") or {}
    breakdown = Breakdown.model_validate(status["breakdown"]) if status["breakdown"] else None
    rows = [
        ("Run", status["run_id"]),
        ("Status", state),
        ("Error", status["error_message"]),
        ("Environment", status["environment"]),
        ("Base model", status["base_model"]),
        ("Device", status["device"]),
        ("Files", {"none": "deleted", "model": "deleted, but for the model"}.get(status["files_left"])),
        ("Weights from", config["from_run"]),
        ("Steps", _steps(status)),
        ("Checkpoint", _best_checkpoint(status)),
        (METRICS[status["metric"]].title, _score(status, fitness)),
        *_each_score(status["metric"], fitness),
        ("Trivial guess", _trivial_guess(breakdown)),
        ("Wrong answers", _wrong_answers(status, fitness)),
        ("Mean reward", status["metric"] == "success_rate" and _rewards(fitness)),
        *(("Best prompt", prompt) for prompt in _prompts(status["best_prompt"] or {})),
        ("Publication", not published and publication and f"{publication['status']}. {publication['reason'] or ''}"),
        *(publication_rows(published) if published else ()),
        *(("Warning", warning) for warning in status["warnings"]),
    ]
    print_table(row for row in rows if row[1])
    if breakdown and breakdown.labels:
        print_labels(breakdown.labels)


def publication_rows(published: dict[str, Any]) -> list[tuple[str, Any]]:
    gate, dataset = published.get("gate") or {}, published.get("repo_url")
    return [
        ("Gate", gate and gate["reason"] + (" The operator overrode it." if gate["overridden"] else "")),
        ("Model", published.get("model_url", "not published")),
        ("Dataset", dataset and f"{dataset} ({published['trajectory_count']:,} episodes)"),
        *(("Warning", warning) for warning in published.get("warnings") or ()),
    ]


def _steps(status: Status) -> str | None:
    done = status["current_epoch"]
    total = status["total_epochs"]
    if not total:
        return None
    early = ", stopped early" if status["status"] == "completed" and done < total else ""
    return f"{done} of {total}, {status['config']['algorithm']}{early}"


def _best_checkpoint(status: Status) -> str | None:
    if status["best_step"] is None:
        return None
    name = f"step {status['best_step']}" if status["best_step"] else "the one that the run resumed from"
    if status["status"] == "completed":
        return f"{name}, which was the best on validation and is tested"
    return f"{name}, the best on validation so far"


def _trivial_guess(breakdown: Breakdown | None) -> str | None:
    if breakdown is None:
        return None
    score = percent(breakdown.trivial_success_rate, breakdown.tasks)
    return f"{score}, by always giving the commonest training answer, {breakdown.trivial_guess!r}"


def _wrong_answers(status: Status, fitness: dict[str, float]) -> str | None:
    if status["metric"] != "success_rate" or not fitness:
        return None
    if fitness["task_success_rate"] == 1 or status["files_left"] != "all":
        return None
    wrong = round(fitness["eval_tasks"] * (1 - fitness["task_success_rate"]))
    return f"{wrong:,}; see `{command_name()} show {status['run_id']} --wrong`"


def _score(status: Status, fitness: dict[str, float]) -> str | None:
    metric = status["metric"]
    before = status["baseline_score"]
    if not fitness:
        return None if before is None else f"{score(metric, before)} before"
    tasks = fitness["eval_tasks"]
    words = change(metric, before, status["score"], tasks)
    if status["score_low"] is not None:
        low = score(metric, status["score_low"], tasks)
        high = score(metric, status["score_high"], tasks)
        words += f" (95% interval {low} to {high})"
    kind = "training" if status["config"]["eval_split"] == "train" else "held-out"
    words += f", on {tasks:,.0f} {kind} tasks"
    if fitness["eval_errors"]:
        words += f"; {fitness['eval_errors']:,.0f} ended in an error"
    return words


def _rewards(fitness: dict[str, float]) -> str | None:
    """Only where they say more than the success rate."""
    if not fitness or fitness["avg_reward"] == fitness["task_success_rate"]:
        return None
    return change("mean_reward", fitness.get("baseline_avg_reward"), fitness["avg_reward"])


def _prompts(found: dict[str, Any]) -> list[str]:
    named = found.get("resources") or found
    return [f"{name}: {text}" for name, text in named.items() if isinstance(text, str)]


def _each_score(metric: Metric, fitness: dict[str, float]) -> Iterator[tuple[str, str]]:
    """For each environment of a mix."""
    names = METRICS[metric]
    for name in mixed_environments(metric, fitness):
        tasks = fitness[f"eval_tasks/{name}"]
        scores = change(metric, fitness.get(f"{names.before}/{name}"), fitness[f"{names.after}/{name}"], tasks)
        yield f"  in {name}", f"{scores}, on {tasks:,.0f}"


def _settled(status: Status) -> bool:
    publication = status["publication"]
    return status["status"] in FINAL_STATES and (
        publication is None or publication["status"] in ("published", "failed")
    )


def _activity(status: Status) -> str:
    if status["status"] == "completed":
        publication = status["publication"]
        return (
            publication["reason"] or "publishing" if publication["status"] == "pending" else "waiting for the publisher"
        )
    metrics = status["metrics"]
    parts = [str(status["phase"])]
    if status["phase"] in _TRAINING_PHASES:
        by_success = status["metric"] == "success_rate"
        if by_success and "success_rate" in metrics:
            parts.append(f"{percent(metrics['success_rate'], metrics.get('episodes'))} success in the last step")
        elif "mean_reward" in metrics:
            parts.append(f"mean reward {metrics['mean_reward']:.3g} in the last step")
        elif "loss" in metrics:
            if "epoch" in metrics:
                parts.append(f"epoch {metrics['epoch']:.3g}")
            parts.append(f"loss {metrics['loss']:.3g}")
        validated = metrics.get(f"validation_{status['metric']}")
        if validated is not None:
            parts.append(f"{score(status['metric'], validated)} on validation")
    return ", ".join(parts)
