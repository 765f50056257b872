"""Watching a run to its end, with a live progress bar, and summing it up."""

import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from evomesh.cli.client import Client
from evomesh.cli.output import percent, print_table, printable, say
from evomesh.errors import Unavailable
from evomesh.protocol.runs import FINAL_STATES

Status = dict[str, Any]


def follow(client: Client, run_id: str, meanwhile: Callable[[], None] = lambda: None) -> Status:
    """Returns the run's status once nothing more will happen to it. A restart of the mesh only delays that."""
    status: Status = client.status(run_id)
    console, shown, trouble = Console(stderr=True), "", ""
    text = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), text
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=status["total_epochs"])
        while not _settled(status):
            activity = printable(trouble or _activity(status))
            bar.update(task, completed=status["current_epoch"], description=activity)
            bar.tasks[0].finished_time = None  # the last step is not the end: keep the clock running
            line = f"{status['current_epoch']}/{status['total_epochs']} {activity}"
            if not console.is_terminal and line != shown:
                say(shown := line)
            time.sleep(0.25)
            meanwhile()
            try:
                status, trouble = client.status(run_id), ""
            except Unavailable:
                trouble = "waiting for the coordinator"
    return status


def succeeded(status: Status) -> bool:
    return status["status"] == "completed" and (status["publication"] or {}).get("status") != "failed"


def print_summary(status: Status) -> None:
    config, publication = status["config"], status["publication"] or {}
    published = publication.get("event") or {}
    state = f"{status['status']} ({status['phase']})" if status["phase"] else status["status"]
    if status["started_at"] and status["completed_at"]:
        took = datetime.fromisoformat(status["completed_at"]) - datetime.fromisoformat(status["started_at"])
        state += f" after {took.total_seconds():.0f} s"
    steps = f"{status['current_epoch']} of {status['total_epochs']}, {config['algorithm']}"
    rows = [
        ("Run", status["run_id"]),
        ("Status", state),
        ("Error", status["error_message"]),
        ("Environment", status["environment"]),
        ("Base model", status["base_model"]),
        ("Device", status["device"]),
        ("Files", {"none": "deleted", "model": "deleted, but for the model"}.get(status["files_left"])),
        ("Weights from", config["from_run"]),
        ("Steps", status["total_epochs"] and steps),
        ("Success", _success(status)),
        *_each_success((status["result"] or {}).get("fitness_metrics") or {}),
        ("Mean reward", _rewards((status["result"] or {}).get("fitness_metrics"))),
        *(("Best prompt", prompt) for prompt in _prompts(status["best_prompt"] or {})),
        ("Publication", not published and publication and f"{publication['status']}. {publication['reason'] or ''}"),
        *(publication_rows(published) if published else ()),
        *(("Warning", warning) for warning in status["warnings"]),
    ]
    print_table(row for row in rows if row[1])


def publication_rows(published: dict[str, Any]) -> list[tuple[str, Any]]:
    gate, dataset = published.get("gate") or {}, published.get("repo_url")
    return [
        ("Gate", gate and gate["reason"] + (" The operator overrode it." if gate["overridden"] else "")),
        ("Model", published.get("model_url", "not published")),
        ("Dataset", dataset and f"{dataset} ({published['trajectory_count']:,} episodes)"),
        *(("Warning", warning) for warning in published.get("warnings") or ()),
    ]


def _success(status: Status) -> str | None:
    before, fitness = status["baseline_success_rate"], (status["result"] or {}).get("fitness_metrics")
    if not fitness:
        return None if before is None else f"{percent(before)} before"
    after, low, high = (percent(fitness[f"task_success_rate{end}"]) for end in ("", "_low", "_high"))
    scores = after if before is None else f"{percent(before)} before, {after} after"
    kind = "training" if status["config"]["eval_split"] == "train" else "held-out"
    failed = f"; {fitness['eval_errors']:.0f} more met a fault" if fitness["eval_errors"] else ""
    return f"{scores} (95% interval {low} to {high}), on {fitness['eval_tasks']:.0f} {kind} tasks{failed}"


def _rewards(fitness: dict[str, float] | None) -> str | None:
    """Only where they say more than the success rate."""
    if not fitness or fitness["avg_reward"] == fitness["task_success_rate"]:
        return None
    before, after = fitness.get("baseline_avg_reward"), f"{fitness['avg_reward']:.3g}"
    return after if before is None else f"{before:.3g} before, {after} after"


def _prompts(found: dict[str, Any]) -> list[str]:
    named = found.get("resources") or found
    return [f"{name}: {text}" for name, text in named.items() if isinstance(text, str)]


def _each_success(fitness: dict[str, float]) -> Iterator[tuple[str, str]]:
    for name in (metric.partition("/")[2] for metric in fitness if metric.startswith("task_success_rate/")):
        before, after = fitness.get(f"baseline_success_rate/{name}"), percent(fitness[f"task_success_rate/{name}"])
        scores = after if before is None else f"{percent(before)} before, {after} after"
        yield f"  in {name}", f"{scores}, on {fitness[f'eval_tasks/{name}']:.0f}"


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
    if status["phase"] == "training" and "success_rate" in status["metrics"]:
        return f"training, {percent(status['metrics']['success_rate'])} success in the last step"
    return str(status["phase"])
