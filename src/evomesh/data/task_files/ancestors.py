"""Keeping what a run's ancestors trained on out of its test, when their tasks were split or worded otherwise."""

import re
from collections import Counter
from collections.abc import Iterable
from random import Random

from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import SYSTEM_ROLES
from evomesh.core.tasks import Split
from evomesh.data.task_files.task_set import TaskRow, TaskSet

_IN_A_TEMPLATE = 0.9  # the share of the prompts that have each of its words


def without_trained(tasks: TaskSet, split: Split, earlier: Iterable[TaskSet]) -> tuple[TaskSet, int, int]:
    """The tasks without those of the split that were trained on, and how many were so in the same and other words."""
    held_out = {row.content(): row for row in _rows_of(tasks, split)}
    own_template = _template_words(tasks)
    same = set()
    reworded = set()
    for ancestor in earlier:
        if not ancestor.rows:
            continue
        trained = _rows_of(ancestor, "train")
        same |= held_out.keys() & {row.content() for row in trained}
        template = own_template | _template_words(ancestor)
        gists = {_gist(row, template) for row in trained} - {None}
        # A prompt that the ancestor had as it is now was held out there too, or is among `same`.
        unchanged = {row.content() for row in ancestor.rows}
        reworded |= {key for key, row in held_out.items() if key not in unchanged and _gist(row, template) in gists}

    seen = same | reworded
    if seen and seen == held_out.keys():
        raise Invalid(
            f"The run that this one starts from trained on all {len(seen):,} {split} tasks. "
            "Give it the same task files as that run had, with its --test-file, or new tasks."
        )
    rows = [row for row in tasks.rows if row.content() not in seen]
    return tasks.model_copy(update={"rows": rows}), len(same), len(reworded - same)


def _rows_of(tasks: TaskSet, split: Split) -> list[TaskRow]:
    return [tasks.rows[number] for number in tasks.pool().draw(split, len(tasks.rows), Random(0))]


def _words(row: TaskRow) -> list[str]:
    asked = " ".join(str(message["content"]) for message in row.messages if message["role"] not in SYSTEM_ROLES)
    return re.findall(r"[a-z]+|\d+|\S", asked.casefold())


def _template_words(tasks: TaskSet) -> set[str]:
    counts = Counter(word for row in tasks.rows for word in set(_words(row)))
    return {word for word, count in counts.items() if count >= _IN_A_TEMPLATE * len(tasks.rows)}


def _gist(row: TaskRow, template: set[str]) -> str | None:
    """What is left of a task without the template."""
    words = [word for word in _words(row) if word not in template]
    return digest(words, row.answer) if words else None
