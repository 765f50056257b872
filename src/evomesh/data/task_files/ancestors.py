"""Keeping what a run's ancestors trained on out of its test, even if their tasks were split or worded differently."""

import re
from collections import Counter
from collections.abc import Iterable
from random import Random

from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.tasks import Split
from evomesh.data.task_files.task_set import TaskRow, TaskSet

_TEMPLATE_WORD_SHARE = 0.9  # a word that is in this share of the prompts belongs to their template


def without_trained(tasks: TaskSet, split: Split, ancestors: Iterable[TaskSet]) -> tuple[TaskSet, int, int]:
    """Drop the split's tasks that an ancestor trained on. Also count the identical and the reworded ones."""
    held_out = {row.content(): row for row in _rows_of(tasks, split)}
    own_template = _template_words(tasks)
    identical: set[str] = set()
    reworded: set[str] = set()
    for ancestor in ancestors:
        if not ancestor.rows:
            continue
        trained = _rows_of(ancestor, "train")
        identical |= held_out.keys() & {row.content() for row in trained}
        template = own_template | _template_words(ancestor)
        fingerprints = {_fingerprint(row, template) for row in trained} - {None}
        # A prompt that the ancestor had as it is now was held out there too, or is among `identical`.
        unchanged = {row.content() for row in ancestor.rows}
        for content, row in held_out.items():
            if content not in unchanged and _fingerprint(row, template) in fingerprints:
                reworded.add(content)

    seen = identical | reworded
    if seen and seen == held_out.keys():
        raise Invalid(
            f"The run that this one starts from trained on all {len(seen):,} {split} tasks. "
            "Give it the same task files as that run had, with its --test-file, or new tasks."
        )
    rows = [row for row in tasks.rows if row.content() not in seen]
    return tasks.model_copy(update={"rows": rows}), len(identical), len(reworded - identical)


def _rows_of(tasks: TaskSet, split: Split) -> list[TaskRow]:
    return [tasks.rows[index] for index in tasks.splits().draw(split, len(tasks.rows), Random(0))]


def _words(row: TaskRow) -> list[str]:
    question = " ".join(row.texts())
    return re.findall(r"[a-z]+|\d+|\S", question.casefold())


def _template_words(tasks: TaskSet) -> set[str]:
    counts = Counter(word for row in tasks.rows for word in set(_words(row)))
    return {word for word, count in counts.items() if count >= _TEMPLATE_WORD_SHARE * len(tasks.rows)}


def _fingerprint(row: TaskRow, template: set[str]) -> str | None:
    """A hash of the task's answer and of its words outside the template."""
    words = [word for word in _words(row) if word not in template]
    return digest(words, row.answer) if words else None
