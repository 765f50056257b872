"""Splitting a finite list of tasks by content. A task keeps its split when others come or go."""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from random import Random
from typing import Generic, TypeVar, get_args

from evomesh.core.errors import Invalid
from evomesh.core.tasks import Split
from evomesh.core.text import shorten

T = TypeVar("T", bound=Hashable)

_SPLIT_NAMES: Mapping[Split, str] = {
    "train": "train(ing)?",
    "validation": "val(id(at(e|ion))?)?|dev(elopment)?",
    "test": "test(ing)?|eval(uation)?|h[oe]ld(out)?",
}
# A task's content is hashed to a position between 0 and 1, which decides its split.
_TEST_BELOW = 0.2
_VALIDATION_BELOW = 0.3
# Copies of a task that are marked differently all go to the split that comes first here.
_PRECEDENCE: tuple[Split, ...] = ("test", "validation", "train")
# Where an empty split gets a task from.
_DONORS: Mapping[Split, tuple[Split, ...]] = {
    "train": ("validation", "test"),
    "test": ("validation", "train"),
    "validation": ("train",),
}


class TaskSplits(Generic[T]):
    def __init__(
        self, tasks: Iterable[tuple[T, str, Split | None]], answer_of: Callable[[T], str] = lambda _: ""
    ) -> None:
        """Each task comes with its content, and the split that the user has marked it for, if any.

        Tasks with the same content stay together, and are held out if any of them is.
        Held-out ones count once for each different answer.
        """
        copies: dict[float, dict[T, None]] = {}  # by position; the inner dicts are ordered sets
        marks: dict[float, Split] = {}
        for task, content, mark in tasks:
            position = _hash_position(content)
            copies.setdefault(position, {})[task] = None
            if mark:
                marks[position] = more_held_out(mark, marks.get(position, mark))
        if len(copies) < 2:
            raise Invalid(
                f"It takes two different tasks to train on one and hold one out, and there are {len(copies)}."
            )

        positions: dict[Split, list[float]] = {split: [] for split in get_args(Split)}
        marked_splits = set(marks.values())
        for position in sorted(copies):
            split = marks.get(position, "train")
            split_by_hash = _split_at(position)
            # A held-out split that the user has not given is taken from the training tasks.
            if split == "train" and split_by_hash not in marked_splits:
                split = split_by_hash
            positions[split].append(position)
        _fill_empty_splits(positions, marked_splits)

        self._tasks: dict[Split, list[T]] = {split: [] for split in positions}
        for split in positions:
            for position in positions[split]:
                same_content = list(copies[position])
                self._tasks[split] += (
                    same_content if split == "train" else _one_for_each_answer(same_content, answer_of)
                )

    def sizes(self) -> dict[Split, int]:
        return {split: len(tasks) for split, tasks in self._tasks.items()}

    def draw(self, split: Split, count: int, rng: Random) -> list[T]:
        """Training tasks are sampled. Held-out tasks always come in the same order."""
        tasks = self._tasks[split]
        if split != "train":
            return tasks[:count]
        return rng.sample(tasks, min(count, len(tasks)))


def split_by_content(content: str) -> Split:
    return _split_at(_hash_position(content))


def more_held_out(first: Split, second: Split) -> Split:
    return min(first, second, key=_PRECEDENCE.index)


def split_named(name: str) -> Split | None:
    """The split that a name stands for, by its first word, as in `test_hard`."""
    word = re.split("[^a-z]", name.strip().lower())[0]
    for split, pattern in _SPLIT_NAMES.items():
        if re.fullmatch(f"({pattern})(set)?", word):
            return split
    return None


def marked_split(mark: str | None) -> Split | None:
    """The split in a row's `split` column. A typo must not put a held-out task into training."""
    if not mark:
        return None
    split = split_named(mark)
    if split is None:
        raise Invalid(
            f"the split {shorten(mark, 40)!r} is not train, validation or test. Correct it, or rename the column."
        )
    return split


def _one_for_each_answer(copies: list[T], answer_of: Callable[[T], str]) -> list[T]:
    """Near-copies would count twice in a test. With another answer, the small difference is what is asked about."""
    first: dict[str, T] = {}
    for task in copies:
        first.setdefault(answer_of(task), task)
    return list(first.values())


def _hash_position(content: str) -> float:
    hashed = hashlib.sha256(content.encode(errors="surrogatepass")).digest()
    return int.from_bytes(hashed[:8]) / 2**64


def _split_at(position: float) -> Split:
    if position < _TEST_BELOW:
        return "test"
    if position < _VALIDATION_BELOW:
        return "validation"
    return "train"


def _fill_empty_splits(positions: dict[Split, list[float]], marked_splits: set[Split]) -> None:
    """Among few tasks, chance may leave a split empty. A held-out split that the user gave is never reduced."""
    for split, donors in _DONORS.items():
        for donor in donors:
            must_keep = 0 if donor == "validation" else 1
            may_give = donor == "train" or donor not in marked_splits
            if not positions[split] and may_give and len(positions[donor]) > must_keep:
                index = -1 if split == "train" else 0
                positions[split].append(positions[donor].pop(index))
    for required in ("train", "test"):
        if not positions[required]:
            raise Invalid(f"No task is left for the split `{required}`.")
