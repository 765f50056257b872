"""What a run costs, counted in forward passes of one token, and how long that takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from evomesh.core.run_config import ALGORITHMS, ON_POLICY, RunConfig
from evomesh.model.profile import ModelProfile
from evomesh.train.planning.profiles import TaskProfile


@dataclass(frozen=True)
class Prices:
    """Relative to a token of a prompt."""

    sampled: float
    imitated: Mapping[str, float]  # by `tune`
    reinforced: Mapping[str, float]


# Measured on two CPU cores, with the default model. RL's update reuses the sampler's forward pass, and skips episodes
# without an advantage.
IN_TIME = Prices(sampled=2.2, imitated={"lora": 2.4, "all": 3.6}, reinforced={"lora": 1.2, "all": 1.8})
IN_TOKENS = Prices(sampled=1, imitated={"lora": 2, "all": 2}, reinforced={"lora": 2, "all": 2})  # as a budget counts

_FURTHER_PASSES = {"dpo": 2, "kto": 4}  # without gradients
# The rate of the operations that are counted here, relative to that of a large matrix product. Also measured.
_FP32_RATE = 1.0
_BF16_RATE = 0.4  # bf16 speeds up the matrix products, but hardly the rest
_KERNEL_RATE = 0.6
_STARTUP_SECONDS = 10
_CONCURRENT_EPISODES = 64  # which compute their shared prefix once
_SHORT_REPLY_TOKENS = 64  # a model is expected to use up a limit as low as this


@dataclass(frozen=True)
class Costs:
    tasks: TaskProfile
    max_new_tokens: int
    reasons: bool  # the model reasons before it replies
    offline_tokens: float | None = None  # of an epoch that is not over the tasks
    prices: Prices = IN_TIME

    def whole_run(self, config: RunConfig) -> float:
        """The training, its validations, and the tests before and after."""
        test_tasks = self.tasks.test_tasks(config)
        cost = self._playing(test_tasks, imitated=config.imitation_steps > 0)
        if ALGORITHMS[config.algorithm] != "evaluation" and config.eval_split == "test":  # the starting model's test
            cost += self._playing(test_tasks, imitated=False)
        return cost + sum(map(self._within_budget, config.all_stages))

    def _within_budget(self, config: RunConfig) -> float:
        cost = self._with_validations(config)
        if config.budget:
            tokens = replace(self, prices=IN_TOKENS)._with_validations(config)
            cost *= config.budget / max(tokens, config.budget)
        return cost

    def _with_validations(self, config: RunConfig) -> float:
        steps = config.warm_start + config.steps
        validations = math.ceil(steps / config.validate_every) if config.validate_every and config.total_steps else 0
        return self.training(config) + validations * self.validation(config)

    def training(self, config: RunConfig) -> float:
        rl_steps = config.steps if config.algorithm in ON_POLICY else 0
        return config.passes * self._imitation_pass(config) + rl_steps * self.rl_step(config)

    def validation(self, config: RunConfig) -> float:
        return self._playing(self.tasks.validation_tasks(config), imitated=config.imitation_steps > 0)

    def _imitation_pass(self, config: RunConfig) -> float:
        if self.offline_tokens and config.epochs:
            return config.epochs * self.offline_tokens * self.prices.imitated[config.tune]
        if config.epochs and config.imitation_steps:
            episodes = round(config.epochs * self.tasks.training_tasks(config))
        else:
            episodes = config.imitation_steps * config.imitation_batch_size
        return episodes * self.imitated_episode(config, config.imitation_batch_size)

    def imitated_episode(self, config: RunConfig, batch_size: int) -> float:
        episode = self.tasks.episode
        tokens = episode.shared / batch_size + episode.prompt + self._reply_tokens(imitated=True)
        return tokens * (self.prices.imitated[config.tune] + _FURTHER_PASSES.get(config.algorithm, 0))

    def _playing(self, tasks: float, *, imitated: bool, samples: int = 1) -> float:
        """`imitated` says whether the model has imitated the tasks' solutions by then."""
        episode = self.tasks.episode
        concurrent = min(max(tasks, 1), _CONCURRENT_EPISODES)
        prompt_tokens = episode.shared / concurrent + episode.prompt
        return tasks * (prompt_tokens + samples * self._reply_tokens(imitated) * self.prices.sampled)

    def rl_step(self, config: RunConfig) -> float:
        episode = self.tasks.episode
        imitated = bool(config.warm_start)
        sampling = self._playing(config.batch_size, imitated=imitated, samples=config.group_size)
        tokens_per_task = episode.prompt + config.group_size * self._reply_tokens(imitated)
        tokens = episode.shared + config.batch_size * tokens_per_task
        return sampling + config.passes * tokens * self.prices.reinforced[config.tune]

    def _reply_tokens(self, imitated: bool) -> float:
        """A model that has imitated the solutions is as brief as they are. Any other is assumed to write more."""
        episode = self.tasks.episode
        if episode.reply and imitated and not self.reasons:
            return episode.reply
        limit = self.max_new_tokens * episode.turns
        uses_whole_limit = self.max_new_tokens <= _SHORT_REPLY_TOKENS and episode.turns == 1
        expected = limit if uses_whole_limit else limit / 3
        return max(episode.reply or 0, expected)


def seconds_for(cost: float, model: ModelProfile) -> float:
    operations = cost * 2 * model.parameters
    return _STARTUP_SECONDS + operations / (model.flops * _relative_rate(model))


def _relative_rate(model: ModelProfile) -> float:
    if model.multiplies_by_kernels:
        return _KERNEL_RATE
    return _BF16_RATE if model.in_bf16 else _FP32_RATE


def duration_text(seconds: float) -> str:
    minutes = seconds / 60
    hours = minutes / 60
    if seconds < 90:
        return "about a minute"
    if minutes < 15:
        return f"about {round(minutes)} minutes"
    if minutes < 100:
        return f"about {5 * round(minutes / 5)} minutes"
    if hours < 48:
        return f"about {hours:.0f} hours"
    return f"about {hours / 24:,.0f} days"
