"""Epochs over the training tasks, each in an order of its own. A step takes its share of all epochs."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import ceil
from typing import Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class Epochs(Generic[T_co]):
    def __init__(self, draw: Callable[[str], Sequence[T_co]], epochs: float, steps: int, seed: str) -> None:
        """`draw` gives the tasks of one epoch, shuffled by a seed. It always gives equally many."""
        self._steps = steps
        self._order_in = lru_cache(maxsize=1)(lambda epoch: draw(f"{seed}/epoch/{epoch}"))
        self.size = len(self._order_in(0))  # the tasks of one epoch
        self.total = max(round(epochs * self.size), steps)  # and of all

    def span(self, step: int) -> range:
        """The step's positions among the tasks of all epochs. Steps are counted from 1."""
        return range(self.total * (step - 1) // self._steps, self.total * step // self._steps)

    def tasks(self, step: int) -> Sequence[T_co]:
        return [self._order_in(position // self.size)[position % self.size] for position in self.span(step)]


def replay_sizes(fresh: int, earlier: int) -> tuple[int, int]:
    """How many examples of earlier feedback, and at most how many training tasks, an epoch on feedback replays."""
    replayed = ceil(fresh / 2)
    of_feedback = min(earlier, fresh // 3)
    return of_feedback, replayed - of_feedback
