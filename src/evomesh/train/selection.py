"""Choosing the best checkpoint by validation, and telling when a run has stopped improving or has collapsed."""

from pydantic import BaseModel

from evomesh.core.run_metrics import METRICS, Metric, score_text
from evomesh.core.statistics import wilson

_LOSS_GAIN = 0.99  # a loss must fall below this share of the lowest so far, to count as a gain
_FEW_TASKS = 20  # below this, one lucky reply would decide, so the loss does


class Validation(BaseModel):
    step: int  # counting those of the runs that this run continues
    tasks: int
    success_rate: float = 0.0
    mean_reward: float = 0.0
    reward_error: float = 0.0  # the standard error of `mean_reward`
    win_rate: float = 0.0
    preference_accuracy: float = 0.0
    loss: float | None = None  # on the tasks' own solutions, while they are imitated

    def score_text(self, metric: Metric) -> str:
        return score_text(metric, getattr(self, metric), self.tasks)

    def score(self, metric: Metric) -> tuple[float, ...]:
        """Higher is better."""
        if metric == "loss":
            assert self.loss is not None
            return (-self.loss,)
        if METRICS[metric].is_relative:
            return (round(getattr(self, metric), 9),)
        reward = round(self.mean_reward, 9)
        return (round(self.success_rate, 9), reward) if metric == "success_rate" else (reward,)


class Selection(BaseModel):
    """The best validation so far. It is part of a checkpoint."""

    terms: str = ""  # a digest of what the validation's result depends on, beside the weights
    best: Validation | None = None
    lowest_loss: float | None = None
    without_gain: int = 0  # validations in a row

    def add(self, new: Validation, metric: Metric = "success_rate") -> bool:
        """Returns whether the new validation is the best now."""
        best = self.best
        better_score = best is None or new.score(metric) > best.score(metric)
        lower_loss = new.loss is not None and (self.lowest_loss is None or new.loss < _LOSS_GAIN * self.lowest_loss)
        if lower_loss:
            self.lowest_loss = new.loss
        # RL on sparse rewards may take long to its first success. `patience` ends a run that has no signal.
        no_success_yet = best is not None and best.score(metric)[0] == 0 and new.loss is None
        if better_score or lower_loss or no_success_yet:
            self.without_gain = 0
        else:
            self.without_gain += 1

        if best and _is_worse(new, best, metric):
            return False
        self.best = new
        return True

    def has_collapsed(self, new: Validation, metric: Metric = "success_rate", lowest_reward: float = 0.0) -> bool:
        """Less than half as good as the best, and by more than chance."""
        best = self.best
        if best is None:
            return False
        if metric == "loss":
            assert new.loss is not None
            assert best.loss is not None
            return new.loss > 2 * best.loss and new.tasks >= _FEW_TASKS
        if metric == "mean_reward":
            has_halved = new.mean_reward - lowest_reward < (best.mean_reward - lowest_reward) / 2
            return has_halved and best.mean_reward - new.mean_reward > 2 * (best.reward_error + new.reward_error)
        new_share: float = getattr(new, metric)
        best_share: float = getattr(best, metric)
        return new_share < best_share / 2 and wilson(new_share, new.tasks)[1] < wilson(best_share, best.tasks)[0]


def _is_worse(new: Validation, best: Validation, metric: Metric) -> bool:
    """Of equal scores the lower loss wins, and else the later."""
    new_score = new.score(metric)
    best_score = best.score(metric)
    if new.loss is None or best.loss is None:
        return new_score < best_score
    if new.tasks < _FEW_TASKS or new_score == best_score:
        return new.loss > best.loss
    return new_score < best_score
