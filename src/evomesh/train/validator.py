"""Playing the validation tasks during a run, and holding on to the weights that did best on them."""

from functools import cached_property
from pathlib import Path
from statistics import fmean

from safetensors.torch import load_file, save_file
from torch import Tensor

from evomesh.core.hashing import digest
from evomesh.core.run_config import PROMPTING
from evomesh.core.tasks import Task
from evomesh.model.policy import BEST_WEIGHTS, Policy
from evomesh.model.sampling import Turn
from evomesh.train.context import RunContext
from evomesh.train.imitation import reply_tokens, turns_to_imitate
from evomesh.train.selection import Selection, Validation

COLLAPSED = "The model collapsed in training. Try a lower learning_rate. "

_SEED = "validation"
_TASKS_FOR_THE_LOSS = 256


class Validator:
    def __init__(self, context: RunContext, policy: Policy) -> None:
        self._context = context
        self._policy = policy
        self._recipe = context.recipe
        self.selection = Selection()
        self._best_weights: dict[str, Tensor] = {}

    @property
    def best_step(self) -> int | None:
        best = self.selection.best
        return max(best.step - self._context.steps_before, 0) if best else None

    @property
    def has_stalled(self) -> bool:
        return 0 < self._recipe.early_stopping <= self.selection.without_gain

    def validate(self, number: int) -> dict[str, float]:
        """After the step with this number. Returns its metrics."""
        context, recipe, selection = self._context, self._recipe, self.selection
        tasks = context.ranks.each(lambda: self._tasks)[0]
        own_step = number - context.steps_before
        if not tasks:
            return {}
        if recipe.metric == "loss":
            losses = [loss for loss in context.solution_losses(tasks) if loss is not None]
            result = Validation(step=number, tasks=len(losses), loss=fmean(losses))
        else:
            rollouts = context.play_tasks(tasks, _SEED, held_out=True)
            if all(rollout.is_lost for rollout in rollouts):
                return {}
            # An episode that is still lost counts as the worst, or a checkpoint could win by losing some.
            lowest = context.reward_scale.lowest
            result = Validation(
                step=number,
                tasks=len(rollouts),
                success_rate=fmean(rollout.success for rollout in rollouts),
                mean_reward=fmean(lowest if rollout.reward is None else rollout.reward for rollout in rollouts),
                loss=self._loss() if own_step <= recipe.imitation_steps else None,
            )
        if context.metric == "success_rate" and selection.best and selection.has_collapsed(result):
            context.course.warn(
                COLLAPSED,
                f"Its validation success fell from {selection.best.success_rate:.0%} at step {self.best_step} "
                f"to {result.success_rate:.0%} at step {own_step}, so the best checkpoint is used.",
            )
        selection.terms = context.ranks.each(self._terms)[0]
        if selection.add(result, context.metric):
            self._best_weights = self._policy.copy_weights()
        if own_step <= recipe.warm_start:  # RL is still to come
            selection.without_gain = 0
        if own_step == recipe.warm_start:
            self.take_up_best()
        metrics = {}
        if context.has_success_rate:
            metrics["validation_success_rate"] = result.success_rate
        if context.metric != "loss":
            metrics["validation_mean_reward"] = result.mean_reward
        if result.loss is not None:
            metrics["validation_loss"] = result.loss
        return metrics

    def take_up_best(self) -> None:
        if self._best_weights:
            self._policy.set_weights(self._best_weights)

    def save(self, folder: Path, number: int) -> None:
        if self.selection.best and self.selection.best.step != number:
            save_file(self._best_weights, folder / BEST_WEIGHTS)

    def restore(self, folder: Path, selection: Selection, *, inherited: bool) -> None:
        """The policy has the checkpoint's last weights already."""
        if inherited and self._recipe.total_steps:
            # Another run's best stays in the race only if its score can be compared.
            comparable = self._recipe.validate_every and selection.terms == self._terms()
            selection = Selection(terms=selection.terms, best=selection.best) if comparable else Selection()
        self.selection = selection
        if selection.best:
            stored = folder / BEST_WEIGHTS
            self._best_weights = load_file(stored) if stored.exists() else self._policy.copy_weights()

    @cached_property
    def _tasks(self) -> list[tuple[str, Task]]:
        return self._context.course.draw("validation", self._recipe.validation_tasks, _SEED)

    def _terms(self) -> str:
        settings = self._recipe.model_dump(include={"horizon", "reward_weights", *PROMPTING})
        if self._recipe.metric == "loss":  # such a validation has no other scores to compare
            settings["metric"] = "loss"
        return digest([task.id for _, task in self._tasks], settings)

    def _loss(self) -> float | None:
        turns = self._context.ranks.each(lambda: self._solutions)[0]
        return sum(self._context.turn_losses(turns)) / reply_tokens(turns) if turns else None

    @cached_property
    def _solutions(self) -> list[Turn]:
        if self._context.demonstrations:  # it imitates another run, and the tasks need have no solutions
            return []
        course = self._context.course
        tasks = [(name, task) for name, task in self._tasks[:_TASKS_FOR_THE_LOSS] if course.solution(name, task)]
        solved = [transcript for transcript in course.solve(tasks) if transcript.is_worth_imitating]
        return [turn for transcript in solved for turn in turns_to_imitate(self._policy, transcript)]
