"""Rows that repeat a prompt: within a split they are one task, and across splits the held-out one is kept."""

from collections import Counter
from collections.abc import Sequence

from evomesh.core.tasks import Split
from evomesh.core.text import shorten
from evomesh.data.splits import more_held_out
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import answers


def drop_leaks(rows: Sequence[TaskRow]) -> tuple[list[TaskRow], list[str]]:
    """Drop each row that repeats a task held out in another split, so that its answer can't affect that task."""
    if not any(row.split for row in rows):
        return list(rows), []
    contents = [row.content() for row in rows]
    final_splits: dict[str, Split] = {}
    for row, content in zip(rows, contents, strict=True):
        final_splits[content] = more_held_out(final_splits.get(content, "train"), row.split or "train")

    kept = []
    leaks: Counter[tuple[Split, Split]] = Counter()
    for row, content in zip(rows, contents, strict=True):
        split = row.split or "train"
        if split == final_splits[content]:
            kept.append(row)
        else:
            leaks[split, final_splits[content]] += 1
    notes = []
    for (split, final_split), count in sorted(leaks.items()):
        name = "training" if split == "train" else split
        notes.append(f"{name.capitalize()} rows that are also {final_split} tasks are taken out of {name}: {count:,}.")
    return kept, notes


def merge_repeats(rows: Sequence[TaskRow], *, official_test: bool) -> tuple[list[TaskRow], list[str]]:
    """Rows with one prompt become one task, for which any of their answers is right.

    A task of an official test keeps its first answer. To accept more would raise the score above published ones.
    """
    merged: dict[str, TaskRow] = {}
    any_answer: dict[str, TaskRow] = {}
    first_answer_only: dict[str, TaskRow] = {}
    for row in rows:
        task_id = row.id
        first = merged.setdefault(task_id, row)
        new_answers = [answer for answer in answers(row.answer) if answer not in answers(first.answer)]
        if new_answers and official_test and row.split == "test":
            first_answer_only[task_id] = first
        elif new_answers:
            any_answer[task_id] = first
            merged[task_id] = first.model_copy(update={"answer": [*answers(first.answer), *new_answers]})

    notes = []
    if len(merged) < len(rows):
        notes.append(f"Rows that repeat an earlier prompt count once: {len(rows) - len(merged):,}.")
    if any_answer:
        notes.append(f"Prompts with several answers, of which any is right: {_count_and_example(any_answer)}.")
    if first_answer_only:
        notes.append(
            f"Test prompts with several answers, of which the first counts: {_count_and_example(first_answer_only)}."
        )
    near_copies = len(merged) - len({(row.content(), repr(row.answer)) for row in merged.values()})
    if near_copies:
        notes.append(
            "Rows that differ from an earlier one only in case, spacing, closing mark or system message "
            f"share its split, and in a test count once: {near_copies:,}."
        )
    return list(merged.values()), notes


def _count_and_example(rows: dict[str, TaskRow]) -> str:
    example = next(iter(rows.values())).messages[-1]["content"]
    return f"{len(rows):,}, such as {shorten(example, 60)!r}"
