"""The algorithm that learns nothing. The others add their steps to it."""

from pathlib import Path
from typing import Any

from evomesh.rollout.rollout import Rollout
from evomesh.train.context import RunContext


class Baseline:
    """It takes no steps, so its run only plays tasks and reports their rewards."""

    has_weights = False

    def __init__(self, context: RunContext) -> None:
        self.context = context

    @property
    def exhausted(self) -> bool:
        """Whether more steps are pointless."""
        return False

    @property
    def prompting(self) -> dict[str, Any]:
        """The settings that it has found, in place of the request's."""
        return {}

    @property
    def best_step(self) -> int | None:
        """The step whose weights validation prefers so far. 0 for those that the run went on from."""
        return None

    def step(self, number: int) -> tuple[list[Rollout], dict[str, float]]:
        """Take the step with this number, counted from 1. Returns its training episodes and its metrics."""
        raise NotImplementedError

    def measure(self, rollouts: list[Rollout], *, validate: bool) -> dict[str, float]:
        """Further metrics of the step that played these, which cost too much for every step."""
        return {}

    def conclude(self, steps: int, *, inherited: bool) -> None:
        """After the last step. It takes up the best that it has found, and raises if the run has come to nothing."""

    def save(self, folder: Path) -> None:
        raise NotImplementedError

    def restore(self, folder: Path, *, inherited: bool = False) -> None:
        """An `inherited` checkpoint is another run's."""
        raise NotImplementedError

    def export(self, folder: Path) -> None:
        """The weights to publish, if it `has_weights`."""
        raise NotImplementedError
