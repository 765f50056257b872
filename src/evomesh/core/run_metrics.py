"""The metrics that a run can be judged by, and how its rewards decide between them."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import exp, isclose
from typing import Literal

from pydantic import BaseModel

from evomesh.core.number_format import percent

Metric = Literal["success_rate", "mean_reward", "loss", "win_rate", "preference_accuracy"]

TIE = 0.5  # what the starting model scores in a metric that is relative to it


@dataclass(frozen=True)
class MetricInfo:
    title: str
    in_batch: str
    after: str  # in `fitness_metrics`, where `_low` and `_high` give its interval
    before: str
    is_reward: bool = False  # it comes from the episodes' rewards. Any other is in their metadata, under its name
    is_relative: bool = False  # to the starting model, so the scores of two runs can't be compared


def _relative(title: str, name: str) -> MetricInfo:
    return MetricInfo(title, name, name, f"baseline_{name}", is_relative=True)


METRICS: Mapping[Metric, MetricInfo] = {
    "success_rate": MetricInfo(
        "Success rate", "success_rate", "task_success_rate", "baseline_success_rate", is_reward=True
    ),
    "mean_reward": MetricInfo("Mean reward", "mean_reward", "avg_reward", "baseline_avg_reward", is_reward=True),
    "loss": MetricInfo("Held-out loss", "heldout_loss", "heldout_loss", "baseline_heldout_loss"),
    "win_rate": _relative("Judged win rate", "win_rate"),
    "preference_accuracy": _relative("Preference accuracy", "preference_accuracy"),
}


def is_share(metric: Metric) -> bool:
    return metric == "success_rate" or METRICS[metric].is_relative


def score_text(metric: Metric, score: float, tasks: float | None = None) -> str:
    if is_share(metric):
        return percent(score, tasks)
    return f"{score:,.0f}" if abs(score) >= 1000 else f"{score:.3g}"


def change_text(metric: Metric, change: float) -> str:
    if is_share(metric):
        return f"{100 * change:+.1f}"
    sign = "+" if change >= 0 else ""
    return sign + score_text(metric, change)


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
