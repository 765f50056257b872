"""Passes over the training tasks, each in an order of its own. A step takes its share of all passes."""

from collections.abc import Sequence
from typing import TypeVar

from evomesh.core.tasks import Task
from evomesh.rollout.mixture import EnvironmentMixture

T = TypeVar("T")


class Epochs:
    def __init__(self, course: EnvironmentMixture, epochs: float, steps: int, seed: str) -> None:
        self._course, self._steps, self._seed = course, steps, seed
        self._epoch = 0
        self._order = self._shuffled(0)
        self.size = len(self._order)
        self.total = max(round(epochs * self.size), steps)

    def span(self, step: int) -> range:
        """The step's places among the tasks of all passes. Steps are counted from 1."""
        return range(self.total * (step - 1) // self._steps, self.total * step // self._steps)

    def tasks(self, places: Sequence[int]) -> list[tuple[str, Task]]:
        tasks = []
        for place in places:
            epoch, index = divmod(place, self.size)
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = self._shuffled(epoch)
            tasks.append(self._order[index])
        return tasks

    def _shuffled(self, epoch: int) -> list[tuple[str, Task]]:
        return self._course.every_training_task(f"{self._seed}/epoch/{epoch}")


def even_batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """None larger than `size`, and no small one left over, whose few tasks would get a whole update."""
    count = -(-len(items) // size)
    return [items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count)]
