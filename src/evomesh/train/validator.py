"""Playing the validation tasks during a run, and keeping the weights that did best on them."""

import math
from functools import cached_property
from pathlib import Path
from statistics import fmean, pstdev

from safetensors.torch import load_file, save_file
from torch import Tensor

from evomesh.contracts.events.fields import Metrics
from evomesh.core.hashing import digest
from evomesh.core.run_config import OFFLINE, PROMPTING
from evomesh.core.run_metrics import METRICS
from evomesh.model.policy import BEST_WEIGHTS
from evomesh.model.sampling import Turn
from evomesh.rollout.judge.scoring import JudgeFailed
from evomesh.rollout.mixture import NamedTask
from evomesh.train import held_out
from evomesh.train.context import RunContext
from evomesh.train.imitation import reply_tokens, turns_to_imitate
from evomesh.train.selection import Selection, Validation

COLLAPSED = "The model collapsed in training. Try a lower learning_rate. "

_SEED = "validation"
_MAX_TASKS_FOR_LOSS = 256


class Validator:
    def __init__(self, context: RunContext) -> None:
        self.selection = Selection()
        self._context = context
        self._policy = context.policy
        self._config = context.config
        self._best_weights: dict[str, Tensor] = {}

    @property
    def best_step(self) -> int | None:
        best = self.selection.best
        return max(best.step - self._context.steps_before, 0) if best else None

    @property
    def has_stalled(self) -> bool:
        return 0 < self._config.early_stopping <= self.selection.without_gain

    def validate(self, step: int) -> Metrics:
        """Returns the metrics of the weights after this step."""
        context = self._context
        selection = self.selection
        own_step = step - context.steps_before
        is_imitating = self._config.algorithm in OFFLINE or own_step <= self._config.warm_start
        try:
            result = self._evaluate(step, is_imitating=is_imitating)
        except JudgeFailed as error:
            context.mixture.warn("Some validations are left out. The first: ", str(error))
            return {}
        if result is None:
            return {}
        metric = context.metric
        if selection.best and selection.has_collapsed(result, metric, context.reward_scale.lowest):
            context.mixture.warn(
                COLLAPSED,
                f"Its {METRICS[metric].title.lower()} in validation went from {selection.best.score_text(metric)} at "
                f"step {self.best_step} to {result.score_text(metric)} at step {own_step}, "
                "so the best checkpoint is used.",
            )
        selection.terms = context.ranks.on_all(self._conditions_digest)
        if selection.add(result, context.metric):
            self._best_weights = self._policy.copy_weights()
        if own_step <= self._config.warm_start:  # RL is still to come, so there is no early stopping yet
            selection.without_gain = 0
        if own_step == self._config.warm_start:
            self.load_best_weights()

        metrics = {}
        if context.has_success_rate:
            metrics["validation_success_rate"] = result.success_rate
        if METRICS[metric].is_reward:
            metrics["validation_mean_reward"] = result.mean_reward
        if METRICS[metric].is_relative:
            metrics[f"validation_{metric}"] = getattr(result, metric)
        if result.loss is not None:
            metrics["validation_loss"] = result.loss
        return metrics

    def load_best_weights(self) -> None:
        if self.selection.best and self._best_weights:
            self._policy.set_weights(self._best_weights)
            self._policy.sampler.load_weights(self.selection.best.step)

    def save(self, folder: Path, step: int) -> None:
        if self.selection.best and self.selection.best.step != step:
            save_file(self._best_weights, folder / BEST_WEIGHTS)

    def restore(self, folder: Path, selection: Selection, *, inherited: bool) -> None:
        """The policy has the checkpoint's last weights already."""
        if inherited and self._config.total_steps:
            # Another run's best checkpoint stays a candidate only if its score can be compared.
            is_comparable = self._config.validate_every and selection.terms == self._conditions_digest()
            selection = Selection(terms=selection.terms, best=selection.best) if is_comparable else Selection()
        self.selection = selection
        if selection.best:
            stored = folder / BEST_WEIGHTS
            self._best_weights = load_file(stored) if stored.exists() else self._policy.copy_weights()

    def _evaluate(self, step: int, *, is_imitating: bool) -> Validation | None:
        """None if there are no validation tasks, or if every episode is lost."""
        context = self._context
        tasks = context.ranks.on_all(lambda: self._tasks)
        if not tasks:
            return None
        if self._config.metric == "loss":
            losses = [loss for loss in held_out.losses(context, tasks) if loss is not None]
            return Validation(step=step, tasks=len(losses), loss=fmean(losses))
        if self._config.metric == "preference_accuracy":
            shares = [share for share in held_out.preference_accuracies(context, tasks) if share is not None]
            return Validation(step=step, tasks=len(shares), preference_accuracy=fmean(shares))
        episodes = context.play(tasks, _SEED, held_out=True)
        context.count_tokens_of(episodes)
        if all(episode.is_lost for episode in episodes):
            return None
        context.add_ratings(episodes)
        # An episode that is still lost counts as the worst, or a checkpoint could win by losing some.
        lowest = context.reward_scale.lowest
        rewards = [lowest if episode.reward is None else episode.reward for episode in episodes]
        return Validation(
            step=step,
            tasks=len(episodes),
            success_rate=fmean(episode.success for episode in episodes),
            mean_reward=fmean(rewards),
            reward_error=pstdev(rewards) / math.sqrt(len(rewards)),
            win_rate=fmean(held_out.wins(context, episodes, "validation")) if context.metric == "win_rate" else 0.0,
            loss=self.solution_loss() if is_imitating else None,
        )

    @cached_property
    def _tasks(self) -> list[NamedTask]:
        return self._context.mixture.draw("validation", self._config.validation_tasks, _SEED)

    def _conditions_digest(self) -> str:
        """Of what a validation's result depends on, beside the weights."""
        settings = self._config.model_dump(include={"horizon", "reward_weights", *PROMPTING})
        metric = self._config.metric
        if metric and not METRICS[metric].is_reward:  # such a validation has no other scores to compare
            settings["metric"] = metric
        if self._config.max_repeats:
            settings["max_repeats"] = self._config.max_repeats
        if self._config.judge:
            settings |= self._config.model_dump(include={"judge", "rubric", "metric"})
        return digest([task.id for _, task in self._tasks], settings)

    def solution_loss(self) -> float | None:
        turns = self._context.ranks.on_all(lambda: self._solution_turns)
        if not turns:
            return None
        return sum(self._context.turn_losses(turns)) / reply_tokens(turns)

    @cached_property
    def _solution_turns(self) -> list[Turn]:
        if self._context.demonstrations or self._context.teacher:  # the run does not imitate the tasks' solutions
            return []
        mixture = self._context.mixture
        tasks = [(name, task) for name, task in self._tasks[:_MAX_TASKS_FOR_LOSS] if mixture.solution(name, task)]
        solved = [episode for episode in mixture.solve(tasks) if episode.is_worth_imitating]
        return [turn for episode in solved for turn in turns_to_imitate(self._policy, episode)]
