"""Following a run to its end, with a live progress bar."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

from evomesh.cli.output import StatusLine, format_score
from evomesh.cli.plans import print_plan
from evomesh.contracts.runs import FINAL_STATES, RunStatus, RunSummary
from evomesh.core.errors import Unavailable
from evomesh.core.number_format import percent
from evomesh.core.text import printable
from evomesh.sdk.client import Client, Json, parse_reply

_POLL_SECONDS = 0.25
_TRAINING_PHASES = ("training", "warming up on solutions")


def follow(client: Client, run_id: str, on_poll: Callable[[], None] = lambda: None) -> Json:
    """Return the run's status once the run and its publication have ended. A restart of the mesh only delays that."""
    document = client.status(run_id)
    coordinator_answers = True
    plan_printed = False
    status = StatusLine()

    with _progress_bar() as bar:
        while True:
            run = parse_reply(RunStatus, document)
            if run.plan and not plan_printed:
                print_plan(run.plan)
                plan_printed = True
            if _has_ended(run):
                return document

            activity = printable(_activity(run)) if coordinator_answers else "waiting for the coordinator"
            if bar is not None:
                bar.n = run.current_epoch
                bar.total = run.total_epochs
                bar.set_description_str(activity)
            else:
                status.say(f"{format_steps(run)} {activity}")

            time.sleep(_POLL_SECONDS)
            on_poll()
            try:
                document = client.status(run_id)
                coordinator_answers = True
            except Unavailable:
                coordinator_answers = False


@contextmanager
def _progress_bar() -> Iterator[Any]:
    """None unless there is a terminal. What is printed meanwhile, also by the user's agent, goes above the bar."""
    if not sys.stderr.isatty():
        yield None
        return
    layout = "{bar:30} {n_fmt}/{total_fmt} {elapsed} {desc}"
    size = shutil.get_terminal_size()  # tqdm's own would hide the bar on a terminal that reports no size
    symbols = " ━" if sys.stderr.encoding.startswith("utf") else " #"
    with tqdm(bar_format=layout, ascii=symbols, leave=False, ncols=size.columns - 1, nrows=size.lines) as bar:
        above_bar = DummyTqdmFile(sys.stderr)
        with redirect_stderr(above_bar), redirect_stdout(above_bar if sys.stdout.isatty() else sys.stdout):
            yield bar


def format_steps(run: RunSummary) -> str:
    """The total is unknown until the run has its plan, and while a budget decides it."""
    total = "?" if run.total_epochs is None else run.total_epochs
    return f"{run.current_epoch}/{total}"


def succeeded(run: RunStatus) -> bool:
    publication_failed = run.publication and run.publication.status == "failed"
    return run.status == "completed" and not publication_failed


def _has_ended(run: RunStatus) -> bool:
    if run.status not in FINAL_STATES:
        return False
    return run.publication is None or run.publication.status in ("published", "failed")


def _activity(run: RunStatus) -> str:
    if run.status == "completed":
        if run.publication and run.publication.status == "pending":
            return run.publication.reason or "publishing"
        return "waiting for the publisher"
    if run.phase not in _TRAINING_PHASES:
        return str(run.phase)

    metrics = run.metrics
    parts = [run.phase]
    if run.metric == "success_rate" and "success_rate" in metrics:
        parts.append(f"{percent(metrics['success_rate'], metrics.get('episodes'))} success in the last step")
    elif "judge_score" in metrics:
        parts.append(f"judge's score {metrics['judge_score']:.1f} of 10 in the last step")
    elif "mean_reward" in metrics:
        parts.append(f"mean reward {metrics['mean_reward']:.3g} in the last step")
    elif "loss" in metrics:
        if "epoch" in metrics:
            parts.append(f"epoch {metrics['epoch']:.3g}")
        parts.append(f"loss {metrics['loss']:.3g}")
    validation_score = metrics.get(f"validation_{run.metric}")
    if validation_score is not None:
        parts.append(f"{format_score(run.metric, validation_score)} on validation")
    return ", ".join(parts)
