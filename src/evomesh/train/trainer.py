"""The training loop's step, for every algorithm: get episodes, give each turn its credit, and update."""

import math
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from random import Random
from statistics import fmean

from pydantic import BaseModel

from evomesh.core.errors import EvomeshError, Invalid
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.model.policy import Policy
from evomesh.model.sampling import Turn
from evomesh.rollout import failures
from evomesh.rollout.metrics import ZeroVarianceStreak
from evomesh.rollout.rollout import Rollout
from evomesh.rollout.transcript import Transcript
from evomesh.train import advantages
from evomesh.train.baseline import Baseline
from evomesh.train.context import RunContext
from evomesh.train.epochs import Epochs, even_batches
from evomesh.train.imitation import reply_tokens, turns_to_imitate
from evomesh.train.learner import Example, Learner
from evomesh.train.selection import Selection
from evomesh.train.validator import COLLAPSED, Validator

_CHECKPOINT_FORMAT = 1
_WARM_UP_UPDATES = 3
_WARM_UP_SHARE = 0.03  # of an imitation in epochs, if that is more
_STEPS_OF_A_COLLAPSE = 5

Group = list[Rollout]


class _State(BaseModel):
    format: int = _CHECKPOINT_FORMAT
    drought: ZeroVarianceStreak = ZeroVarianceStreak()
    selection: Selection = Selection()
    peak_success_rate: float = 0.0


class Trainer(Baseline):
    """All randomness derives from the seed and the step, so a checkpoint holds no generator."""

    has_weights = True

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        assert isinstance(context.player, Policy)
        self.policy, self._recipe = context.player, context.recipe
        self._learner = Learner(self.policy, context.recipe, context.ranks, context.pulse)
        self._validator = Validator(context, self.policy)
        self._seed = f"{self._recipe.from_run or ''}/{self._recipe.seed}"  # a child does not repeat its parent's tasks
        self._number = 0  # of the latest step
        self._peak_success_rate = 0.0  # in training
        self.drought = ZeroVarianceStreak()

    @property
    def exhausted(self) -> bool:
        return self.drought.steps >= self._recipe.patience or self.drought.always_raises or self._validator.has_stalled

    @property
    def best_step(self) -> int | None:
        return self._validator.best_step

    def step(self, number: int) -> tuple[list[Rollout], dict[str, float]]:
        recipe, started = self._recipe, time.monotonic()
        self._number = number
        own_step = number - self.context.steps_before
        rollouts: list[Rollout] = []
        if recipe.algorithm != "sft" and own_step > recipe.warm_start:
            rollouts, metrics = self._reinforce(own_step)
        elif recipe.epochs:
            metrics = self._imitate_in_epochs(own_step)
        else:
            metrics = self._imitate_a_sample(own_step)
        self.policy.engine.forget()
        return rollouts, metrics | {"seconds": time.monotonic() - started}

    def measure(self, rollouts: list[Rollout], *, validate: bool) -> dict[str, float]:
        metrics, turns = dict[str, float](), [turn for rollout in rollouts for turn in rollout.turns]
        if turns and self.policy.knows_its_start and not self._recipe.kl_coef:
            metrics["kl"] = self._learner.divergence(turns)
        if validate:
            metrics |= self._validator.validate(self._number)
        self.policy.engine.forget()  # a resumed run would not have what it remembers
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    @cached_property
    def _epochs(self) -> Epochs:
        recipe, context = self._recipe, self.context
        assert recipe.epochs
        steps = recipe.imitation_steps or recipe.steps
        return Epochs(context.course, recipe.epochs, steps, f"{self._seed}/{context.steps_before}")

    def _imitate_in_epochs(self, own_step: int) -> dict[str, float]:
        """The tasks' own solutions, in as many updates as the step has batches."""
        context, recipe, epochs = self.context, self._recipe, self._epochs
        span = epochs.span(own_step)
        solved = context.ranks.each(lambda: context.course.solved(epochs.tasks(span)))[0]
        warm_up = max(_WARM_UP_UPDATES * recipe.imitation_batch_size, _WARM_UP_SHARE * epochs.total)
        done = span.start
        updates = []
        for batch in even_batches(self._fitting(solved), recipe.imitation_batch_size):
            rate = recipe.imitation_rate * min(1.0, (done + len(batch)) / warm_up) * self._decay(done / epochs.total)
            updates.append(self._imitate(batch, rate))
            done += len(batch)
        metrics = {name: fmean(update[name] for update in updates) for name in updates[0]}
        return metrics | {
            "trained_tokens": sum(update["trained_tokens"] for update in updates),
            "updates": len(updates) * recipe.passes,
            "epoch": span.stop / epochs.size,
        }

    def _imitate_a_sample(self, own_step: int) -> dict[str, float]:
        """Another run's episodes, or else the tasks' own solutions, in one update."""
        context, recipe, seed = self.context, self._recipe, f"{self._seed}/{self._number}"
        chosen: Sequence[Trajectory | Transcript]
        if context.demonstrations:
            count = min(recipe.batch_size * recipe.group_size, len(context.demonstrations))
            chosen = sorted(Random(seed).sample(context.demonstrations, count), key=lambda one: one.task_id)
        else:
            chosen = context.ranks.each(lambda: context.course.demonstrations(recipe.imitation_batch_size, seed))[0]
        decay = self._decay((own_step - 1) / recipe.imitation_steps)
        return self._imitate(self._fitting(chosen), recipe.imitation_rate * self._warm_up() * decay)

    def _fitting(self, episodes: Sequence[Trajectory | Transcript]) -> list[list[Turn]]:
        """Each episode's turns, for those that fit in the model's context."""
        fitting = [turns for episode in episodes if (turns := turns_to_imitate(self.policy, episode))]
        if not fitting:
            raise Invalid("The episodes to imitate don't fit in the model's context. Name another base_model.")
        if len(fitting) < len(episodes):
            self.context.course.warn("Some episodes don't fit in the model's context, and are not imitated.")
        return fitting

    def _imitate(self, episodes: Sequence[list[Turn]], learning_rate: float) -> dict[str, float]:
        turns = [turn for episode in episodes for turn in episode]
        return self._update([Example(turn, None) for turn in turns], reply_tokens(turns), learning_rate)

    def _reinforce(self, own_step: int) -> tuple[list[Rollout], dict[str, float]]:
        recipe = self._recipe
        horizon = recipe.horizon_at(self._number)
        rollouts, groups = self._collect(own_step, horizon)
        metrics = self.context.summarize(rollouts) | {"horizon": horizon}
        examples = self._credit(groups)
        tokens = reply_tokens([example.turn for example in examples])
        if not (recipe.kl_coef or recipe.entropy_coef or recipe.algorithm == "ppo"):
            examples = [example for example in examples if example.advantage]  # the rest have no gradient
        if any(map(self._has_signal, groups)):
            self.drought = ZeroVarianceStreak()
        else:
            self.drought.extend(rollouts)
        if self.context.metric == "success_rate":
            self._watch_for_collapse(metrics["success_rate"])
        decay = 1.0 if recipe.warm_start else self._decay((own_step - 1) / recipe.steps)
        return rollouts, metrics | self._update(examples, tokens, recipe.learning_rate * self._warm_up() * decay)

    def _watch_for_collapse(self, success_rate: float) -> None:
        """Validation does not see one that comes before its first turn."""
        self._peak_success_rate = max(self._peak_success_rate, success_rate)
        lost_all = self.drought.steps >= _STEPS_OF_A_COLLAPSE and not self.drought.successes
        if lost_all and self._peak_success_rate >= 0.5:
            self.context.course.warn(
                COLLAPSED,
                f"Its training success fell from {self._peak_success_rate:.0%} to 0% for {self.drought.steps} steps.",
            )

    def _update(self, examples: list[Example], tokens: int, learning_rate: float) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for _ in range(self._recipe.passes if examples else 0):
            metrics |= self._learner.update(examples, tokens, learning_rate)
        trained_tokens = reply_tokens([example.turn for example in examples])
        return metrics | {"trained_tokens": trained_tokens, "learning_rate": learning_rate}

    def _warm_up(self) -> float:
        return min(1.0, self._number / _WARM_UP_UPDATES)

    def _decay(self, share_done: float) -> float:
        return 1 - share_done if self._recipe.lr_schedule == "linear" else 1.0

    def _collect(self, own_step: int, horizon: int) -> tuple[list[Rollout], list[Group]]:
        """Every episode played, and the groups to learn from: the episodes that are compared with one another."""
        context, recipe, size = self.context, self._recipe, self._recipe.group_size
        rollouts: list[Rollout] = []
        kept: list[Group] = []
        wanted = recipe.batch_size
        for round_ in range(recipe.resample_rounds + 1):
            seed = f"{self._seed}/{self._number}/{round_}"
            if recipe.epochs and not recipe.warm_start and round_ == 0:
                tasks = context.ranks.each(lambda: self._epochs.tasks(self._epochs.span(own_step)))[0]
                wanted = len(tasks)
            else:
                tasks = context.draw("train", seed, wanted - len(kept))
            played = context.play_tasks(tasks, seed, samples=size, horizon=horizon, temperature=recipe.temperature)
            rollouts += played
            if recipe.algorithm in ("reinforce++", "ppo"):
                size = len(played)
            groups = [_scored(played[start : start + size]) for start in range(0, len(played), size)]
            last = round_ == recipe.resample_rounds
            kept += [group for group in groups if last or self._has_signal(group)]
            if len(kept) == wanted:
                break
        return context.checked(rollouts), kept

    def _has_signal(self, group: Group) -> bool:
        compared = advantages.against_peers(
            failures.penalised_rewards(group), self._recipe.discount, advantages.normalized
        )
        return any(map(any, compared))

    def _credit(self, groups: list[Group]) -> list[Example]:
        recipe = self._recipe
        turns = [turn for group in groups for rollout in group for turn in rollout.turns]
        if recipe.algorithm != "ppo":
            estimate = advantages.leave_one_out if recipe.algorithm == "rloo" else advantages.normalized
            rewards_by_group = map(failures.penalised_rewards, groups)
            episodes = (advantages.against_peers(rewards, recipe.discount, estimate) for rewards in rewards_by_group)
            credits = [credit for group in episodes for episode in group for credit in episode]
            return [Example(turn, credit) for turn, credit in zip(turns, credits, strict=True)]

        values, credits = self._learner.values(turns), []
        for rewards in failures.penalised_rewards(groups[0]):
            expected = values[len(credits) : len(credits) + len(rewards)]
            credits += advantages.against_values(rewards, expected, recipe.discount, recipe.gae_lambda)
        scaled = advantages.normalized(credits)
        return [Example(turn, scaled[index], values[index] + credits[index]) for index, turn in enumerate(turns)]

    def conclude(self, steps: int, *, inherited: bool) -> None:
        self._validator.take_up_best()
        recipe, drought = self._recipe, self.drought
        gave_up = drought.steps >= recipe.patience or drought.always_raises
        if not (gave_up or drought.steps >= steps - recipe.warm_start > 0):
            return
        if gave_up and drought.steps == steps and not inherited:  # from the start, so the model is unchanged
            raise EvomeshError(f"Nothing was learnt. {drought.explain()}")
        solved_by_warm_start = recipe.warm_start and drought.successes == drought.episodes
        if not solved_by_warm_start:
            self.context.course.warn(drought.explain())

    def export(self, folder: Path) -> None:
        self.policy.export(folder)

    def save(self, folder: Path) -> None:
        self.policy.save(folder)
        self._learner.save(folder)
        self._validator.save(folder, self._number)
        state = _State(
            drought=self.drought, selection=self._validator.selection, peak_success_rate=self._peak_success_rate
        )
        (folder / "checkpoint.json").write_text(state.model_dump_json())

    def restore(self, folder: Path, *, inherited: bool = False) -> None:
        state = _State.model_validate_json((folder / "checkpoint.json").read_text())
        if state.format > _CHECKPOINT_FORMAT:
            raise Invalid(f"The checkpoint has format {state.format}, from a newer evomesh. Upgrade this worker.")
        self.policy.load(folder)
        self._learner.load(folder)
        self._validator.restore(folder, state.selection, inherited=inherited)
        self.drought = ZeroVarianceStreak() if inherited else state.drought
        self._peak_success_rate = 0.0 if inherited else state.peak_success_rate


def _scored(rollouts: Sequence[Rollout]) -> Group:
    """An episode that met an outage neither counts nor is trained."""
    return [rollout for rollout in rollouts if rollout.reward is not None and rollout.turns]
