"""Epochs over the training tasks, each in an order of its own. A step takes its share of all epochs."""

from collections.abc import Sequence
from math import ceil
from typing import TypeVar

from evomesh.rollout.mixture import EnvironmentMixture, NamedTask

T = TypeVar("T")


class Epochs:
    def __init__(self, mixture: EnvironmentMixture, epochs: float, steps: int, seed: str) -> None:
        self._mixture = mixture
        self._steps = steps
        self._seed = seed
        self._epoch = 0
        self._order = self._shuffled(0)
        self.size = len(self._order)  # the tasks of one epoch
        self.total = max(round(epochs * self.size), steps)  # and of all

    def span(self, step: int) -> range:
        """The step's positions among the tasks of all epochs. Steps are counted from 1."""
        return range(self.total * (step - 1) // self._steps, self.total * step // self._steps)

    def tasks(self, step: int) -> list[NamedTask]:
        tasks = []
        for position in self.span(step):
            epoch, index = divmod(position, self.size)
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = self._shuffled(epoch)
            tasks.append(self._order[index])
        return tasks

    def _shuffled(self, epoch: int) -> list[NamedTask]:
        return self._mixture.every_training_task(f"{self._seed}/epoch/{epoch}")


def even_batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Batches of at most `size`, with no small one left over, whose few tasks would get a whole update."""
    count = ceil(len(items) / size)
    return [items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count)]
