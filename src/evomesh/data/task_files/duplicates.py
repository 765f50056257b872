"""Rows that repeat a prompt: within a split they are one task, and across splits the held-out one is kept."""

from collections import Counter
from collections.abc import Sequence

from evomesh.core.hashing import digest
from evomesh.core.tasks import Split
from evomesh.core.text import shorten
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import answers

_MOST_GUARDED_FIRST: tuple[Split, ...] = ("test", "validation", "train")


def drop_leaks(rows: Sequence[TaskRow]) -> tuple[list[TaskRow], list[str]]:
    """Leave out each row that repeats a task of a more guarded split, so that its answer has no say in that task."""
    if not any(row.split for row in rows):
        return list(rows), []
    contents = [row.content() for row in rows]
    homes: dict[str, Split] = {}
    for row, content in zip(rows, contents, strict=True):
        homes[content] = min(homes.get(content, "train"), row.split or "train", key=_MOST_GUARDED_FIRST.index)

    kept = []
    leaks: Counter[tuple[Split, Split]] = Counter()
    for row, content in zip(rows, contents, strict=True):
        split = row.split or "train"
        if split == homes[content]:
            kept.append(row)
        else:
            leaks[split, homes[content]] += 1
    notes = []
    for (split, home), count in sorted(leaks.items()):
        name = "training" if split == "train" else split
        notes.append(f"{name.capitalize()} rows that are also {home} tasks are taken out of {name}: {count:,}.")
    return kept, notes


def merge_repeats(rows: Sequence[TaskRow], *, official_test: bool) -> tuple[list[TaskRow], list[str]]:
    """Rows with one prompt become one task, for which any of their answers is right.

    A task of an official test keeps its first answer. To accept more would raise the score above published ones.
    """
    merged: dict[str, TaskRow] = {}
    widened: dict[str, TaskRow] = {}
    overruled: dict[str, TaskRow] = {}
    for row in rows:
        task_id = digest(row.prompt)
        first = merged.setdefault(task_id, row)
        others = [answer for answer in answers(row.answer) if answer not in answers(first.answer)]
        if others and official_test and row.split == "test":
            overruled[task_id] = first
        elif others:
            widened[task_id] = first
            merged[task_id] = first.model_copy(update={"answer": [*answers(first.answer), *others]})

    notes = []
    if len(merged) < len(rows):
        notes.append(f"Rows that repeat an earlier prompt count once: {len(rows) - len(merged):,}.")
    if widened:
        notes.append(f"Prompts with several answers, of which any is right: {_counted(widened)}.")
    if overruled:
        notes.append(f"Test prompts with several answers, of which the first counts: {_counted(overruled)}.")
    tests = [row.content() for row in merged.values() if row.split == "test"]
    near_copies = len(tests) - len(set(tests))
    if near_copies:
        notes.append(
            "Test rows that differ from an earlier one only in case, spacing, closing mark or system message "
            f"count once: {near_copies:,}."
        )
    return list(merged.values()), notes


def _counted(rows: dict[str, TaskRow]) -> str:
    example = next(iter(rows.values())).messages[-1]["content"]
    return f"{len(rows):,}, such as {shorten(example, 60)!r}"
