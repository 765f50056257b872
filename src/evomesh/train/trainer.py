"""The algorithms that train weights: on-policy steps with an advantage estimator, and offline steps before or alone."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from evomesh.contracts.events.fields import Metrics
from evomesh.core.batching import batched, even_batches
from evomesh.core.errors import EvomeshError
from evomesh.core.run_config import GROUP_RL, RL
from evomesh.core.run_metrics import METRICS
from evomesh.core.tasks import IMITATED
from evomesh.model.sampler import TokenSampler
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.advantages import AdvantageEstimator, has_signal
from evomesh.train.base import Algorithm, Group, StepBatch, check_format
from evomesh.train.budget import Spending
from evomesh.train.context import RunContext
from evomesh.train.demonstrations import offline_batch
from evomesh.train.epochs import Epochs
from evomesh.train.imitation import reply_tokens
from evomesh.train.learner import Learner
from evomesh.train.objectives import Demonstration, Objective, WeightedBatch, imitation
from evomesh.train.sampling_ahead import SamplingAhead
from evomesh.train.selection import Selection
from evomesh.train.validator import COLLAPSED, Validator
from evomesh.train.zero_variance import ZeroVarianceStreak

_CHECKPOINT_FORMAT = 1
_WARM_UP_UPDATES = 3
_WARM_UP_SHARE = 0.03  # of an imitation in epochs, if that is more
_STEPS_OF_A_COLLAPSE = 5


class _Stage(BaseModel):
    number: int = 0  # 0 has the run's own settings
    steps_before: int  # counting those of the runs that this run continues
    spending: Spending = Spending()


class _CheckpointState(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = _CHECKPOINT_FORMAT
    zero_variance: ZeroVarianceStreak = Field(default=ZeroVarianceStreak(), alias="drought")  # its key in format 1
    selection: Selection = Selection()
    peak_success_rate: float = 0.0
    stage: _Stage | None = None


class Trainer(Algorithm):
    """All randomness derives from the seed and the step, so a checkpoint holds no generator."""

    has_weights = True

    def __init__(
        self, context: RunContext, estimator: AdvantageEstimator | None = None, objective: Objective = imitation
    ) -> None:
        """Without an estimator, every step is offline, and follows the objective."""
        super().__init__(context)
        self.policy = context.policy
        self.learner = Learner(self.policy, self.config, context.ranks, context.check_cancelled, context.meter)
        self.zero_variance = ZeroVarianceStreak()
        self._estimator = estimator
        self._objective = objective
        self._validator = Validator(context)
        self._seed = f"{self.config.from_run or ''}/{self.config.seed}"  # a child does not repeat its parent's tasks
        self._latest_step = context.steps_before
        self._stages = self.config.all_stages
        self._stage = _Stage(steps_before=context.steps_before)
        self._metered = 0  # the meter's reading when spending was last noted
        self._peak_success_rate = 0.0  # in training
        self._ahead = SamplingAhead(context, self._play_groups) if self.config.sampling_lag else None

    # One step

    def collect(self, step: int) -> StepBatch:
        if self._is_stage_over and not self._is_last_stage:
            self._enter(_Stage(number=self._stage.number + 1, steps_before=step - 1))
        self._metered = self.context.meter.tokens
        return self._collect(step)

    def _collect(self, step: int) -> StepBatch:
        if self._estimator is None or self._own_step(step) <= self.config.warm_start:
            tasks = self._tasks_of_epochs(step) if self.config.epochs else None
            return offline_batch(self.context, step, tasks, f"{self._seed}/{step}")
        return self._ahead.collect(step) if self._ahead else self._play_groups(step, self.policy.sampler)

    def assign_advantages(self, batch: StepBatch) -> None:
        if batch.is_offline:
            return
        assert self._estimator
        batch.examples = self._estimator.examples(batch.groups, self.config, self.learner)
        if self.config.algorithm not in RL or any(has_signal(group, self.config.discount) for group in batch.groups):
            self.zero_variance = ZeroVarianceStreak()
        else:
            self.zero_variance.extend(batch.episodes)

    def update(self, batch: StepBatch) -> Metrics:
        if batch.is_offline and batch.demonstrations and self.config.epochs:
            metrics = self._imitate_in_epochs(batch)
        else:
            metrics = self._imitate_once(batch) if batch.is_offline else self._reinforce(batch)
            self._stage.spending.add_work(self._new_tokens())
        if batch.is_offline and batch.episodes:
            metrics["teacher_success_rate"] = fmean(episode.metadata[IMITATED] for episode in batch.episodes)
        return metrics

    def load_weights(self, step: int) -> None:
        self._latest_step = step
        self.policy.sampler.load_weights(step)

    # Stages and the budget

    def _enter(self, stage: _Stage) -> None:
        self._stage = stage
        self.config = self.learner.config = self._stages[stage.number]
        self.context.enter_stage(self.config)
        vars(self).pop("_epochs", None)

    @property
    def _is_last_stage(self) -> bool:
        return self._stage.number == len(self._stages) - 1

    @property
    def _is_stage_over(self) -> bool:
        has_had_steps = self._own_step(self._latest_step) >= self.config.warm_start + self.config.steps
        return has_had_steps or self._stage.spending.exhausts(self.config.budget)

    def _new_tokens(self) -> int:
        earlier = self._metered
        self._metered = self.context.meter.tokens
        return self._metered - earlier

    # RL

    def _play_groups(self, step: int, sampler: TokenSampler) -> StepBatch:
        """With `resample_rounds`, groups that give no signal are replaced by those of new tasks."""
        context = self.context
        config = self.config
        batch = StepBatch(step)
        wanted = config.batch_size
        for round_number in range(config.resample_rounds + 1):
            seed = f"{self._seed}/{step}/{round_number}"
            if config.epochs and not config.warm_start and round_number == 0:
                tasks = self._tasks_of_epochs(step)
                wanted = len(tasks)
            else:
                tasks = context.draw("train", wanted - len(batch.groups), seed)
            episodes = context.play(
                tasks,
                seed,
                samples=config.group_size,
                horizon=config.horizon_at(step),
                temperature=config.temperature,
                sampler=sampler,
            )
            if context.judge and config.algorithm in RL:
                context.judge.rank(list(batched(episodes, config.group_size)))
            batch.episodes += episodes

            size = config.group_size if config.algorithm in GROUP_RL else len(episodes)
            groups = [_trainable(episodes[start : start + size]) for start in range(0, len(episodes), size)]
            is_last_round = round_number == config.resample_rounds
            batch.groups += [group for group in groups if is_last_round or has_signal(group, config.discount)]
            if len(batch.groups) == wanted:
                break
        context.check_scorable(batch.episodes)
        return batch

    def _reinforce(self, batch: StepBatch) -> Metrics:
        config = self.config
        self.context.count_tokens_of(batch.episodes)
        metrics = self.context.summarize(batch.episodes) | {"horizon": config.horizon_at(batch.step)}
        if self.context.metric == "success_rate":
            self._watch_for_collapse(metrics["success_rate"])

        examples = batch.examples
        if self._ahead:
            metrics["sampling_lag"] = batch.sampling_lag
        tokens = reply_tokens([example.turn for example in examples])
        if config.algorithm in RL and not (config.kl_coef or config.entropy_coef):  # then only these have a gradient
            examples = [example for example in examples if example.advantage or example.value_target is not None]
        decay = 1.0 if config.warm_start else self._decay((self._own_step(batch.step) - 1) / config.steps)
        learning_rate = config.learning_rate * _warm_up(batch.step) * decay
        return metrics | self._optimize(lambda: WeightedBatch(examples, tokens), learning_rate)

    def _watch_for_collapse(self, success_rate: float) -> None:
        """Validation can't see a collapse that comes before the first validation."""
        self._peak_success_rate = max(self._peak_success_rate, success_rate)
        streak = self.zero_variance
        always_fails = streak.steps >= _STEPS_OF_A_COLLAPSE and not streak.successes
        if always_fails and self._peak_success_rate >= 0.5:
            self.context.mixture.warn(
                COLLAPSED,
                f"Its training success fell from {self._peak_success_rate:.0%} to 0% for {streak.steps} steps.",
            )

    # Offline steps

    def _imitate_once(self, batch: StepBatch) -> Metrics:
        if not batch.demonstrations:
            return {"trained_tokens": 0}
        decay = self._decay((self._own_step(batch.step) - 1) / self.config.imitation_steps)
        return self._imitate(batch.demonstrations, self.config.imitation_rate * _warm_up(batch.step) * decay)

    def _imitate_in_epochs(self, batch: StepBatch) -> Metrics:
        """One update for each mini-batch of the step, as far as the budget goes."""
        config = self.config
        epochs = self._epochs
        spending = self._stage.spending
        span = epochs.span(self._own_step(batch.step))
        warm_up_tasks = max(_WARM_UP_UPDATES * config.imitation_batch_size, _WARM_UP_SHARE * epochs.total)
        if self._stage.steps_before:  # the optimiser has its moments already
            warm_up_tasks = 1
        done = span.start
        end = span.stop
        updates: list[Metrics] = []
        for mini_batch in even_batches(batch.demonstrations, config.imitation_batch_size):
            if updates and spending.exhausts(config.budget):
                end = done
                break
            warm_up = min(1.0, (done + len(mini_batch)) / warm_up_tasks)
            learning_rate = config.imitation_rate * warm_up * self._decay(done / epochs.total)
            updates.append(self._imitate(mini_batch, learning_rate))
            spending.add_work(self._new_tokens())
            done += len(mini_batch)
        names = dict.fromkeys(name for update in updates for name in update)
        metrics = {name: fmean(update[name] for update in updates if name in update) for name in names}
        return metrics | {
            "trained_tokens": sum(update["trained_tokens"] for update in updates),
            "updates": len(updates) * config.passes,
            "epoch": end / epochs.size,
        }

    def _imitate(self, demonstrations: Sequence[Demonstration], learning_rate: float) -> Metrics:
        return self._optimize(lambda: self._objective(demonstrations, self.context), learning_rate)

    # Shared by both

    def _optimize(self, weigh: Callable[[], WeightedBatch], learning_rate: float) -> Metrics:
        metrics: Metrics = {"learning_rate": learning_rate}
        for _ in range(self.config.passes):
            batch = weigh()
            metrics["trained_tokens"] = reply_tokens([example.turn for example in batch.examples])
            if batch.examples:
                metrics |= self.learner.update(batch.examples, batch.divisor, learning_rate) | batch.metrics
                metrics["loss"] += batch.loss_offset
        return metrics

    def _tasks_of_epochs(self, step: int) -> Sequence[Any]:
        return self.context.ranks.on_all(lambda: self._epochs.tasks(self._own_step(step)))

    def _own_step(self, step: int) -> int:
        """Not counting the steps of earlier stages, or of the runs that this run continues."""
        return step - self._stage.steps_before

    def _decay(self, share_done: float) -> float:
        share_done = max(share_done, self._stage.spending.share_of(self.config.budget))
        return 1 - share_done if self.config.lr_schedule == "linear" else 1.0

    @cached_property
    def _epochs(self) -> Epochs[Any]:
        assert self.config.epochs
        steps = self.config.imitation_steps or self.config.steps
        return Epochs(self._draw_epoch, self.config.epochs, steps, f"{self._seed}/{self._stage.steps_before}")

    def _draw_epoch(self, seed: str) -> Sequence[object]:
        return self.context.mixture.every_training_task(seed)

    # Validation and stopping

    def measure(self, episodes: list[EpisodeRecord]) -> Metrics:
        turns = [turn for episode in episodes for turn in episode.turns]
        if turns and self.policy.has_reference and not self.config.kl_coef:  # with a penalty, the update reports it
            return _finite({"kl": self.learner.kl_from_reference(turns)})
        return {}

    def validate(self, step: int) -> Metrics:
        if self._ahead:
            self._ahead.wait()
        metrics = _finite(self._validator.validate(step))
        self._stage.spending.add_validation(self._new_tokens())
        return metrics

    def test_metrics(self) -> Metrics:
        """On a few validation tasks, the loss tells two models apart much better than their successes do."""
        config = self.config
        if config.eval_split != "validation" or config.algorithm != "sft" or not METRICS[self.context.metric].is_reward:
            return {}
        loss = self._validator.solution_loss()
        return {} if loss is None else _finite({"solution_loss": loss})

    @property
    def best_step(self) -> int | None:
        return self._validator.best_step

    @property
    def should_stop(self) -> bool:
        is_over = self._is_last_stage and self._is_stage_over
        return is_over or self._has_given_up or self._validator.has_stalled

    @property
    def _has_given_up(self) -> bool:
        return self.zero_variance.steps >= self.config.patience or self.zero_variance.always_raises

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()

    def finish(self, steps: int) -> None:
        self._validator.load_best_weights()
        streak = self.zero_variance
        warm_start = self._stages[0].warm_start
        rl_steps = steps - warm_start
        rl_had_no_signal = 0 < rl_steps <= streak.steps
        if not (self._has_given_up or rl_had_no_signal):
            return
        is_unchanged = streak.steps == steps and not self.context.steps_before
        if self._has_given_up and is_unchanged:
            raise EvomeshError(f"Nothing was learnt. {streak.explain()}")
        solved_by_warm_start = warm_start and streak.successes == streak.episodes
        if not solved_by_warm_start:
            self.context.mixture.warn(streak.explain())

    # Checkpoints

    def save(self, folder: Path) -> None:
        self.policy.save(folder)
        self.learner.save(folder)
        self._validator.save(folder, self._latest_step)
        if self._ahead:
            self._ahead.save(folder)
        state = _CheckpointState(
            zero_variance=self.zero_variance,
            selection=self._validator.selection,
            peak_success_rate=self._peak_success_rate,
            stage=self._stage,
        )
        (folder / "checkpoint.json").write_text(state.model_dump_json())

    def restore(self, folder: Path, *, inherited: bool = False) -> None:
        state = _CheckpointState.model_validate_json((folder / "checkpoint.json").read_text())
        check_format(state.format, _CHECKPOINT_FORMAT)
        self.policy.load(folder)
        self.learner.load(folder)
        if self._ahead and not inherited:
            self._ahead.restore(folder)
        self._validator.restore(folder, state.selection, inherited=inherited)
        self.zero_variance = ZeroVarianceStreak() if inherited else state.zero_variance
        self._peak_success_rate = 0.0 if inherited else state.peak_success_rate
        if state.stage and not inherited:
            self._enter(state.stage)


def _trainable(episodes: Sequence[EpisodeRecord]) -> Group:
    """An episode that met an outage neither counts nor is trained."""
    return [episode for episode in episodes if not episode.is_lost and episode.turns]


def _warm_up(step: int) -> float:
    return min(1.0, step / _WARM_UP_UPDATES)


def _finite(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
