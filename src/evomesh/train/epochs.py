"""Epochs over the training tasks, each in an order of its own. A step takes its share of all epochs."""

from functools import lru_cache

from evomesh.rollout.mixture import EnvironmentMixture, NamedTask


class Epochs:
    def __init__(self, mixture: EnvironmentMixture, epochs: float, steps: int, seed: str) -> None:
        self._steps = steps
        self._order_in = lru_cache(maxsize=1)(lambda epoch: mixture.every_training_task(f"{seed}/epoch/{epoch}"))
        self.size = len(self._order_in(0))  # the tasks of one epoch
        self.total = max(round(epochs * self.size), steps)  # and of all

    def span(self, step: int) -> range:
        """The step's positions among the tasks of all epochs. Steps are counted from 1."""
        return range(self.total * (step - 1) // self._steps, self.total * step // self._steps)

    def tasks(self, step: int) -> list[NamedTask]:
        return [self._order_in(position // self.size)[position % self.size] for position in self.span(step)]
