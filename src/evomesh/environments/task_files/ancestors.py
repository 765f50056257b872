"""Keeping what a run's ancestors trained on out of its test, when their tasks were split otherwise."""

from collections.abc import Iterable
from random import Random

from evomesh.environments.base import Split
from evomesh.environments.task_files.stored import TaskSet
from evomesh.errors import Invalid


def training_contents(task_sets: Iterable[TaskSet]) -> set[str]:
    return {content for tasks in task_sets for content in _contents(tasks, "train")}


def without_trained(tasks: TaskSet, split: Split, trained: set[str]) -> tuple[TaskSet, int]:
    """The tasks without those of the split that were trained on, and how many that are."""
    held_out = _contents(tasks, split)
    seen = held_out & trained
    if not seen:
        return tasks, 0
    if seen == held_out:
        raise Invalid(
            f"The run that this one starts from trained on all {len(seen):,} {split} tasks. "
            "Give it the same task files as that run had, with its --test-file, or new tasks."
        )
    rows = [row for row in tasks.rows if row.content() not in seen]
    return tasks.model_copy(update={"rows": rows}), len(seen)


def _contents(tasks: TaskSet, split: Split) -> set[str]:
    return {tasks.rows[number].content() for number in tasks.pool().draw(split, len(tasks.rows), Random(0))}
