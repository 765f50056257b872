"""The canary's test, which stays valid however often it is read.

Each episode goes to the challenger by lot. If the models are equal, its rating says nothing about that lot, so no
bet on the lot can gain on average. By Ville's inequality, a fortune from such bets ever reaches 1 / level with a
chance of at most that level.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log, log1p
from statistics import fmean

PROMOTION_LEVEL = 0.05
WITHDRAWAL_LEVEL = 0.1

_STAKES = (0.1, 0.2, 0.35, 0.55, 0.8)  # as shares of the most that can be staked. The fortune is split among them
_MAX_LOG_FORTUNE = 100

Ratings = Sequence[tuple[float, int]]  # each with its number of episodes


@dataclass(frozen=True)
class Evidence:
    """Each is 1 where the test decides, and 0 where nothing speaks for it."""

    better: float
    worse: float


def expected_rating(live_score: float | None) -> float:
    """Bets are on ratings above or below this. It keeps away from the ends, so that complaints alone still count."""
    return 0.5 if live_score is None else min(max(live_score, 0.2), 0.8)


def weigh(challenger: Ratings, champion: Ratings, share: float, expected: float) -> Evidence:
    """`share` is the challenger's chance of getting an episode. `expected` must be fixed before the first one."""
    largest = max(share, 1 - share) * max(expected, 1 - expected)
    outcomes = [((1 - share) * (rating - expected) / largest, count) for rating, count in challenger]
    outcomes += [(-share * (rating - expected) / largest, count) for rating, count in champion]

    def progress(direction: int, level: float) -> float:
        logs = [sum(count * log1p(direction * stake * outcome) for outcome, count in outcomes) for stake in _STAKES]
        fortune = fmean(exp(min(each, _MAX_LOG_FORTUNE)) for each in logs)
        return min(log(max(fortune, 1)) / -log(level), 1)

    return Evidence(better=progress(1, PROMOTION_LEVEL), worse=progress(-1, WITHDRAWAL_LEVEL))
