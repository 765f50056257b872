"""How much better than its peers each episode did."""

from collections.abc import Sequence
from statistics import fmean, pstdev

# Rewards of 0 and 1 spread wider than this in groups of up to 14. Tiny differences stay tiny.
_LEAST_SPREAD = 0.25


def group_advantages(rewards: Sequence[float | None]) -> list[float]:
    """GRPO's advantages for the episodes of one task. An episode without a reward neither counts nor is trained."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    mean, spread = fmean(scored), max(pstdev(scored), _LEAST_SPREAD)
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]
