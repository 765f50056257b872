"""The training loop's step, for every algorithm: get episodes, give each turn its credit, and update."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean

from pydantic import BaseModel

from evomesh.environments.referee import Transcript
from evomesh.errors import EvomeshError, Invalid
from evomesh.training import advantages
from evomesh.training.answering import as_text
from evomesh.training.baseline import Baseline
from evomesh.training.context import RunContext
from evomesh.training.learner import Example, Learner
from evomesh.training.policy import Policy
from evomesh.training.reports import Drought
from evomesh.training.rollout import Rollout
from evomesh.training.sampling import Turn
from evomesh.trajectories.record import Trajectory, replies_in, threads_of

_CHECKPOINT_FORMAT = 1
_WARM_UP_STEPS = 3
_VALIDATION_TASKS = 32

Group = list[Rollout]


class _State(BaseModel):
    format: int = _CHECKPOINT_FORMAT
    drought: Drought = Drought()


class Trainer(Baseline):
    """All randomness derives from the seed and the step, so a checkpoint holds no generator."""

    has_weights = True

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        assert isinstance(context.player, Policy)
        self.policy, self._recipe = context.player, context.recipe
        self._learner = Learner(self.policy, context.recipe, context.ranks, context.pulse)
        self.drought = Drought()

    @property
    def exhausted(self) -> bool:
        return self.drought.steps >= self._recipe.patience

    def step(self, number: int) -> tuple[list[Rollout], dict[str, float]]:
        recipe, started = self._recipe, time.monotonic()
        seed = f"{recipe.from_run or ''}/{recipe.seed}/{number}"  # a child does not repeat its parent's tasks

        if recipe.algorithm == "sft" or number <= recipe.warm_start:
            rollouts, metrics = list[Rollout](), dict[str, float]()
            examples = self._imitations(seed)
            tokens = sum(len(example.turn.sampled) for example in examples)
        else:
            rollouts, groups = self._collect(seed, recipe.horizon_at(number))
            metrics = self.context.summarize(rollouts) | {"horizon": recipe.horizon_at(number)}
            examples = self._credit(groups)
            tokens = sum(len(example.turn.sampled) for example in examples)
            if not (recipe.kl_coef or recipe.entropy_coef or recipe.algorithm == "ppo"):
                examples = [example for example in examples if example.advantage]  # the rest have no gradient
            if any(map(self._has_signal, groups)):
                self.drought = Drought()
            else:
                self.drought.extend(rollouts)

        learning_rate = recipe.learning_rate * min(1.0, number / _WARM_UP_STEPS)
        for _ in range(recipe.passes if examples else 0):
            metrics |= self._learner.update(examples, tokens, learning_rate)
        self.policy.engine.forget()
        metrics["trained_tokens"] = sum(len(example.turn.sampled) for example in examples)
        return rollouts, metrics | {"learning_rate": learning_rate, "seconds": time.monotonic() - started}

    def measure(self, rollouts: list[Rollout], *, validate: bool) -> dict[str, float]:
        metrics, turns = dict[str, float](), [turn for rollout in rollouts for turn in rollout.turns]
        if turns and self.policy.knows_its_start and not self._recipe.kl_coef:
            metrics["kl"] = self._learner.divergence(turns)
        tasks = min(_VALIDATION_TASKS, self._recipe.eval_tasks)
        if validate and (scored := _scored(self.context.play("validation", "validation", tasks))):
            metrics["validation_success_rate"] = fmean(rollout.success for rollout in scored)
        self.policy.engine.forget()  # a resumed run would not have what it remembers
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    def _collect(self, seed: str, horizon: int) -> tuple[list[Rollout], list[Group]]:
        """Every episode played, and the groups to learn from: the episodes that are compared with one another."""
        recipe, size = self._recipe, self._recipe.group_size
        rollouts, kept, tasks = list[Rollout](), list[Group](), recipe.batch_size
        for round_ in range(recipe.resample_rounds + 1):
            played = self.context.play(
                "train", f"{seed}/{round_}", tasks, samples=size, horizon=horizon, temperature=recipe.temperature
            )
            rollouts += played
            if recipe.algorithm in ("reinforce++", "ppo"):
                size = len(played)
            groups = [_scored(played[start : start + size]) for start in range(0, len(played), size)]
            last = round_ == recipe.resample_rounds
            kept += [group for group in groups if last or self._has_signal(group)]
            if not (tasks := recipe.batch_size - len(kept)):
                break
        return self.context.checked(rollouts), kept

    def _has_signal(self, group: Group) -> bool:
        compared = advantages.against_peers(_rewards(group), self._recipe.discount, advantages.normalized)
        return any(map(any, compared))

    def _credit(self, groups: list[Group]) -> list[Example]:
        recipe = self._recipe
        turns = [turn for group in groups for rollout in group for turn in rollout.turns]
        if recipe.algorithm != "ppo":
            estimate = advantages.leave_one_out if recipe.algorithm == "rloo" else advantages.normalized
            episodes = (advantages.against_peers(_rewards(group), recipe.discount, estimate) for group in groups)
            credits = [credit for group in episodes for episode in group for credit in episode]
            return [Example(turn, credit) for turn, credit in zip(turns, credits, strict=True)]

        values, credits = self._learner.values(turns), []
        for rewards in _rewards(groups[0]):
            expected = values[len(credits) : len(credits) + len(rewards)]
            credits += advantages.against_values(rewards, expected, recipe.discount, recipe.gae_lambda)
        scaled = advantages.normalized(credits)
        return [Example(turn, scaled[index], values[index] + credits[index]) for index, turn in enumerate(turns)]

    def _imitations(self, seed: str) -> list[Example]:
        """Another run's episodes, or else the tasks' own solutions. Their replies are tokenized anew."""
        context, chat, recipe, rng = self.context, self.policy.chat, self._recipe, Random(seed)
        chosen: Sequence[Trajectory | Transcript]
        if context.demonstrations:
            count = min(recipe.batch_size * recipe.group_size, len(context.demonstrations))
            chosen = sorted(rng.sample(context.demonstrations, count), key=lambda one: one.task_id)
        else:
            chosen = context.ranks.each(lambda: context.course.demonstrations(recipe.batch_size, seed))[0]
        threads = [thread for one in chosen for thread in threads_of(one)]
        replies = [
            (list(map(as_text, one.messages[:n])), as_text(one.messages[n]), one.tools)
            for one in threads
            for n in replies_in(one.messages, one.prompt_length)
        ]
        turns = [
            Turn(chat.encode(before, tools), rng, chat.encode_reply(before, reply, tools))
            for before, reply, tools in replies
        ]
        if not (fitting := [turn for turn in turns if len(turn.inputs) <= (self.policy.context_limit or 2**31)]):
            raise Invalid("The episodes to imitate don't fit in the model's context. Name another base_model.")
        return [Example(turn, None) for turn in fitting]

    def conclude(self, steps: int, *, inherited: bool) -> None:
        recipe = self._recipe
        if self.drought.steps >= min(steps - recipe.warm_start, recipe.patience) > 0:
            if steps == recipe.patience and not inherited:  # from the very start, so the model is unchanged
                raise EvomeshError(f"Nothing was learnt. {self.drought.explain()}")
            self.context.course.warn(self.drought.explain())

    def export(self, folder: Path) -> None:
        self.policy.export(folder)

    def save(self, folder: Path) -> None:
        self.policy.save(folder)
        self._learner.save(folder)
        (folder / "checkpoint.json").write_text(_State(drought=self.drought).model_dump_json())

    def restore(self, folder: Path, *, inherited: bool = False) -> None:
        state = _State.model_validate_json((folder / "checkpoint.json").read_text())
        if state.format > _CHECKPOINT_FORMAT:
            raise Invalid(f"The checkpoint has format {state.format}, from a newer evomesh. Upgrade this worker.")
        self.policy.load(folder)
        self._learner.load(folder)
        self.drought = Drought() if inherited else state.drought


def _scored(rollouts: Sequence[Rollout]) -> Group:
    """An episode that met a fault neither counts nor is trained."""
    return [rollout for rollout in rollouts if rollout.reward is not None and rollout.turns]


def _rewards(group: Group) -> list[list[float]]:
    return [rollout.turn_rewards for rollout in group]
