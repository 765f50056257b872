"""Counting the tokens that a run computes, which is the unit of its budget.

The count comes from the turns and not from the engine, so it does not depend on timing, caches or hardware.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from evomesh.model.sampling import Turn


@dataclass
class TokenMeter:
    tokens: int = 0

    def add(self, turns: Iterable[Turn], passes: int = 1) -> None:
        """The turns went through the model as one batch. A forward and a backward pass are two."""
        self.tokens += passes * distinct_tokens(turns)


def distinct_tokens(turns: Iterable[Turn]) -> int:
    """A prefix that several turns share counts once."""
    sequences = sorted(turn.inputs for turn in turns)
    return sum(len(sequence) - _shared_length(before, sequence) for before, sequence in pairwise([[], *sequences]))


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))
