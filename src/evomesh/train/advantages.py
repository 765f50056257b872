"""Advantages: how much better than expected each turn did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean, pstdev
from typing import Protocol

from evomesh.core.run_config import RunConfig
from evomesh.train.base import Group
from evomesh.train.learner import Example, Learner
from evomesh.train.teacher import Teacher

Compare = Callable[[Sequence[float]], list[float]]  # the returns of a group's episodes in, their advantages out

# Rewards of 0 and 1 spread wider than this in groups of up to 14. Tiny differences stay small.
_MIN_STD = 0.25


class AdvantageEstimator(Protocol):
    def examples(self, groups: list[Group], config: RunConfig, learner: Learner) -> list[Example]:
        """Every turn of the groups' episodes, in order, with its advantage."""


@dataclass(frozen=True)
class Relative:
    """Each episode against the others of its group, with no critic."""

    compare: Compare

    def examples(self, groups: list[Group], config: RunConfig, learner: Learner) -> list[Example]:
        examples = []
        for group in groups:
            advantages = against_peers(penalised_rewards(group), config.discount, self.compare)
            turns = [turn for episode in group for turn in episode.turns]
            examples += [Example(turn, advantage) for turn, advantage in zip(turns, chain(*advantages), strict=True)]
        return examples


class Gae:
    """Each turn against what the value head expected."""

    def examples(self, groups: list[Group], config: RunConfig, learner: Learner) -> list[Example]:
        turns = [turn for group in groups for episode in group for turn in episode.turns]
        values = learner.values(turns)
        advantages: list[float] = []
        for group in groups:
            for rewards in penalised_rewards(group):
                expected = values[len(advantages) : len(advantages) + len(rewards)]
                advantages += against_values(rewards, expected, config.discount, config.gae_lambda)
        scaled = normalized(advantages)
        return [
            Example(turn, scaled[index], value_target=values[index] + advantages[index])
            for index, turn in enumerate(turns)
        ]


@dataclass(frozen=True)
class Distillation:
    """Each token against the teacher's probability of it. Rewards play no part."""

    teacher: Teacher

    def examples(self, groups: list[Group], config: RunConfig, learner: Learner) -> list[Example]:
        episodes = [episode for group in groups for episode in group]
        turns = [turn for episode in episodes for turn in episode.turns]
        scored = zip(turns, self.teacher.logprobs(episodes), strict=True)
        return [Example(turn, 0.0, teacher_T=teacher_T) for turn, teacher_T in scored if teacher_T is not None]


def normalized(values: Sequence[float]) -> list[float]:
    """GRPO's estimate within a group, and REINFORCE++'s within a batch."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean = fmean(values)
    std = max(pstdev(values), _MIN_STD)
    return [(value - mean) / std for value in values]


def leave_one_out(values: Sequence[float]) -> list[float]:
    """RLOO's estimate: each against the mean of the others."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean = fmean(values)
    return [(value - mean) * len(values) / (len(values) - 1) for value in values]


def returns(rewards: Sequence[float], discount: float) -> list[float]:
    """For each turn, the reward from there on. Discounting goes by turns, never by tokens."""
    backwards = []
    total = 0.0
    for reward in reversed(rewards):
        total = reward + discount * total
        backwards.append(total)
    return backwards[::-1]


def against_peers(rewards: Sequence[Sequence[float]], discount: float, compare: Compare) -> list[list[float]]:
    """Compare the episodes' returns turn by turn. Rewards and advantages have one list for each episode.

    An episode that has ended stays in the comparison with its last return. So each episode counts once, however long,
    and with a single reward at the end all of its turns get the same advantage.
    """
    episodes = [returns(turn_rewards, discount) for turn_rewards in rewards]
    longest = max(map(len, episodes), default=0)
    by_turn = [compare([episode[min(turn, len(episode) - 1)] for episode in episodes]) for turn in range(longest)]
    return [[by_turn[turn][index] for turn in range(len(episode))] for index, episode in enumerate(episodes)]


def against_values(
    rewards: Sequence[float], values: Sequence[float], discount: float, gae_lambda: float
) -> list[float]:
    """PPO's estimate for one episode: GAE over its turns."""
    next_values = [*values[1:], 0.0]
    td_errors = [
        reward + discount * next_value - value
        for reward, value, next_value in zip(rewards, values, next_values, strict=True)
    ]
    return returns(td_errors, discount * gae_lambda)


def penalised_rewards(group: Group) -> list[list[float]]:
    """Each episode's rewards by turn. A reply that caused an error ranks below every other, also if all have 0."""
    totals = [sum(episode.turn_rewards) for episode in group]
    spread = max(totals, default=0) - min(totals, default=0)
    rewards = [list(episode.turn_rewards) for episode in group]
    for episode, turn_rewards in zip(group, rewards, strict=True):
        if episode.error:
            turn_rewards[-1] -= spread or 1.0
    return rewards


def has_signal(group: Group, discount: float) -> bool:
    """Whether the episodes' returns differ at any turn."""
    advantages = against_peers(penalised_rewards(group), discount, normalized)
    return any(chain(*advantages))
