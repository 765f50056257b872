"""The metrics that a run can be judged by, and how its rewards decide between them."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import exp, isclose
from typing import Literal

from pydantic import BaseModel

from evomesh.core.number_format import percent

Metric = Literal["success_rate", "mean_reward", "loss"]


@dataclass(frozen=True)
class MetricNames:
    title: str
    in_batch: str
    after: str  # in `fitness_metrics`, where `_low` and `_high` give its interval
    before: str


METRICS: Mapping[Metric, MetricNames] = {
    "success_rate": MetricNames("Success rate", "success_rate", "task_success_rate", "baseline_success_rate"),
    "mean_reward": MetricNames("Mean reward", "mean_reward", "avg_reward", "baseline_avg_reward"),
    "loss": MetricNames("Held-out loss", "heldout_loss", "heldout_loss", "baseline_heldout_loss"),
}


def score_text(metric: Metric, score: float, tasks: float | None = None) -> str:
    if metric == "success_rate":
        return percent(score, tasks)
    return f"{score:,.0f}" if abs(score) >= 1000 else f"{score:.3g}"


def fitness_of(metric: Metric, fitness_metrics: Mapping[str, float]) -> float:
    """Higher is better. A loss becomes the geometric mean of the tokens' probabilities."""
    score = fitness_metrics[METRICS[metric].after]
    return exp(-score) if metric == "loss" else score


def mixed_environments(metric: Metric, fitness_metrics: Mapping[str, float]) -> list[str]:
    """The environments of a mixture that have a score of their own."""
    prefix = f"{METRICS[metric].after}/"
    return [name.removeprefix(prefix) for name in fitness_metrics if name.startswith(prefix)]


class RewardScale(BaseModel):
    """What a run's episodes have shown of its rewards so far. The lists name environments."""

    lowest: float = 0.0
    stating_success: list[str] = []
    graded: list[str] = []
    other_scale: list[str] = []  # where a grade of 1 does not mean success
    lacked_success: bool = False  # episodes were stored without one, so it can't be compared any more

    def note(self, environment: str, reward: float, grade: float | None, *, states_success: bool) -> None:
        """`grade` is the reward's part `task_success`, or None if the environment has no such part."""
        self.lowest = min(self.lowest, reward)
        is_binary = grade is not None and (isclose(grade, 0, abs_tol=1e-9) or isclose(grade, 1))
        findings = (
            (self.stating_success, states_success),
            (self.graded, not is_binary),
            (self.other_scale, grade is None or (grade > 1 and not is_binary)),
        )
        for environments, found in findings:
            if found and environment not in environments:
                environments.append(environment)

    @property
    def metric(self) -> Metric:
        is_graded = self.lacked_success or set(self.graded) - set(self.stating_success)
        return "mean_reward" if is_graded else "success_rate"

    @property
    def defines_success(self) -> bool:
        return not self.lacked_success and set(self.other_scale) <= set(self.stating_success)
