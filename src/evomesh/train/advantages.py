"""How much better than expected each turn did. Rewards in, one list an episode; advantages out, in the same shape."""

from collections.abc import Callable, Sequence
from statistics import fmean, pstdev

Episodes = Sequence[Sequence[float]]

# Rewards of 0 and 1 spread wider than this in groups of up to 14. Tiny differences stay small.
_LEAST_SPREAD = 0.25


def normalized(values: Sequence[float]) -> list[float]:
    """GRPO's estimate within a group, and REINFORCE++'s within a batch."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean, spread = fmean(values), max(pstdev(values), _LEAST_SPREAD)
    return [(value - mean) / spread for value in values]


def leave_one_out(values: Sequence[float]) -> list[float]:
    """RLOO's estimate: each against the mean of the others."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean = fmean(values)
    return [(value - mean) * len(values) / (len(values) - 1) for value in values]


def returns(rewards: Sequence[float], discount: float) -> list[float]:
    """For each turn, the reward from there on. Discounting goes by turns, never by tokens."""
    ahead = [0.0]
    for reward in reversed(rewards):
        ahead.append(reward + discount * ahead[-1])
    return ahead[:0:-1]


def against_peers(
    episodes: Episodes, discount: float, estimate: Callable[[Sequence[float]], list[float]]
) -> list[list[float]]:
    """Compare the episodes' returns turn by turn.

    One that has ended stays in the comparison with its last return. So each episode counts once, however long, and
    with a single reward at the end all of its turns get the same advantage.
    """
    ahead = [returns(rewards, discount) for rewards in episodes]
    turns = range(max(map(len, ahead), default=0))
    columns = [estimate([episode[min(turn, len(episode) - 1)] for episode in ahead]) for turn in turns]
    return [[columns[turn][index] for turn in range(len(episode))] for index, episode in enumerate(ahead)]


def against_values(rewards: Sequence[float], values: Sequence[float], discount: float, trace: float) -> list[float]:
    """PPO's estimate for one episode: GAE over its turns."""
    following = [*values[1:], 0.0]
    surprises = [r + discount * later - now for r, now, later in zip(rewards, values, following, strict=True)]
    return returns(surprises, discount * trace)
