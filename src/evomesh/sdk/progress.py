"""Showing how far a run has come."""

import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from tqdm import tqdm

from evomesh.contracts.plan import Plan
from evomesh.contracts.runs import FINAL_STATES, RunStatus, RunSummary
from evomesh.core.number_format import percent
from evomesh.core.text import printable
from evomesh.sdk.output import StatusLine, format_score, say

_TRAINING_PHASES = ("training", "warming up on solutions")


class RunProgress:
    """Prints the plan once. Then it moves the bar, or without a bar prints each change."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar
        self._line = StatusLine()
        self._has_plan = False

    def show(self, run: RunStatus, *, is_current: bool) -> None:
        if run.plan and not self._has_plan:
            if self._bar is not None:
                self._bar.clear()
            print_plan(run.plan)
            self._has_plan = True
        if has_ended(run):
            return
        activity = printable(_activity(run)) if is_current else "waiting for the coordinator"
        if self._bar is None:
            self._line.say(f"{format_steps(run)} {activity}")
            return
        self._bar.n = run.current_epoch
        self._bar.total = run.total_epochs
        self._bar.set_description_str(activity)


@contextmanager
def progress_bar() -> Iterator[Any]:
    """None without a terminal or a notebook. In a terminal, what is printed meanwhile goes above the bar."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield None
        return
    layout = "{bar:30} {n_fmt}/{total_fmt} {elapsed} {desc}"
    size = shutil.get_terminal_size((120, 24))  # tqdm's own would hide the bar on a terminal that reports no size
    symbols = " ━" if sys.stderr.encoding.lower().startswith("utf") else " #"
    with tqdm(bar_format=layout, ascii=symbols, leave=False, ncols=size.columns - 1, nrows=size.lines) as bar:
        # Redirects of several threads would not be undone in order.
        if not sys.stderr.isatty() or threading.current_thread() is not threading.main_thread():
            yield bar
            return
        from tqdm.contrib import DummyTqdmFile  # in a notebook, importing it warns of missing widgets

        above_bar = DummyTqdmFile(sys.stderr)
        with redirect_stderr(above_bar), redirect_stdout(above_bar if sys.stdout.isatty() else sys.stdout):
            yield bar


def print_plan(plan: Plan) -> None:
    width = max(len(line.topic) for line in plan.lines)
    say("The plan:")
    for line in plan.lines:
        say(f"  {line.topic:<{width}}  {line.choice}. {line.reason}")


def format_steps(run: RunSummary) -> str:
    """The total is unknown until the run has its plan, and while a budget decides it."""
    total = "?" if run.total_epochs is None else run.total_epochs
    return f"{run.current_epoch}/{total}"


def succeeded(run: RunStatus) -> bool:
    publication_failed = run.publication and run.publication.status == "failed"
    return run.status == "completed" and not publication_failed


def has_ended(run: RunStatus) -> bool:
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
