"""Splitting a finite list of tasks by content. A task keeps its split when others come or go."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Mapping
from random import Random
from typing import Generic, TypeVar, get_args

from evomesh.core.errors import Invalid
from evomesh.core.tasks import Split
from evomesh.core.text import shorten

T = TypeVar("T", bound=Hashable)

_NAMES: Mapping[Split, str] = {
    "train": "train(ing)?",
    "validation": "val(id(at(e|ion))?)?|dev(elopment)?",
    "test": "test(ing)?|eval(uation)?|h[oe]ld(out)?",
}
_TEST_BELOW, _VALIDATION_BELOW = 0.2, 0.3
_MOST_GUARDED_FIRST: tuple[Split, ...] = ("test", "validation", "train")


class TaskSplits(Generic[T]):
    def __init__(self, tasks: Iterable[tuple[T, str, Split | None]]) -> None:
        """Each task comes with its content, and the split that its owner has put it in, if any.

        Tasks with one content stay together, and are held out if any of them is.
        """
        kin: dict[float, dict[T, None]] = {}
        marks: dict[float, Split] = {}
        for task, content, mark in tasks:
            kin.setdefault(place := _place(content), {})[task] = None
            if mark:
                marks[place] = min(mark, marks.get(place, mark), key=_MOST_GUARDED_FIRST.index)
        if len(kin) < 2:
            raise Invalid(f"It takes two different tasks to train on one and hold one out, and there are {len(kin)}.")

        places: dict[Split, list[float]] = {split: [] for split in get_args(Split)}
        owned = set(marks.values())
        for place in sorted(kin):
            drawn: Split = "test" if place < _TEST_BELOW else "validation" if place < _VALIDATION_BELOW else "train"
            mark = marks.get(place, "train")
            places[mark if mark != "train" or drawn in owned else drawn].append(place)
        _fill(places, owned)
        self._tasks = {split: [task for place in found for task in kin[place]] for split, found in places.items()}
        # Near-copies would count twice in a test.
        self._distinct = {split: [next(iter(kin[place])) for place in found] for split, found in places.items()}

    def sizes(self) -> dict[Split, int]:
        return {
            split: len(self._distinct[split] if split != "train" else tasks) for split, tasks in self._tasks.items()
        }

    def draw(self, split: Split, count: int, rng: Random) -> list[T]:
        """Held-out tasks always come in one order."""
        if split != "train":
            return self._distinct[split][:count]
        return rng.sample(self._tasks[split], min(count, len(self._tasks[split])))


def split_named(name: str) -> Split | None:
    """By its first word, as in `test_hard`."""
    word = re.split("[^a-z]", name.strip().lower())[0]
    return next((split for split, names in _NAMES.items() if re.fullmatch(f"({names})(set)?", word)), None)


def marked_split(mark: str | None) -> Split | None:
    """A slip must not put a held-out task into training."""
    if mark and not split_named(mark):
        raise Invalid(
            f"the split {shorten(mark, 40)!r} is not train, validation or test. Mend it, or rename the column."
        )
    return split_named(mark or "")


def _fill(places: dict[Split, list[float]], owned: set[Split]) -> None:
    """Among few tasks, chance may leave a split empty."""
    donors: dict[Split, tuple[Split, ...]] = {
        "train": ("validation", "test"),
        "test": ("validation", "train"),
        "validation": ("train",),
    }
    for split, others in donors.items():
        for other in others:
            spare = len(places[other]) > (other != "validation") and (other == "train" or other not in owned)
            if spare and not places[split]:
                places[split].append(places[other].pop(-1 if split == "train" else 0))
    if not (places["train"] and places["test"]):
        raise Invalid(f"No task is left for the split `{'test' if places['train'] else 'train'}`.")


def _place(content: str) -> float:
    return int.from_bytes(hashlib.sha256(content.encode(errors="surrogatepass")).digest()[:8]) / 2**64
