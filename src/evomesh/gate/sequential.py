"""The canary's test, which stays valid however often it is read.

Each episode is assigned to a model at random. If the models are equal, its rating says nothing about the assignment,
so no bet on that can gain on average. By Ville's inequality, the wealth from such bets ever reaches 1 / level with a
chance of at most that level. The odds of the assignment may change with what is known so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log, log1p
from statistics import fmean

from evomesh.contracts.traffic import LiveScore, Tally

PROMOTION_LEVEL = 0.05
WITHDRAWAL_LEVEL = 0.1

_STAKES = (0.1, 0.2, 0.35, 0.55, 0.8)  # as shares of the most that can be staked. The wealth is split among them
_MAX_LOG_WEALTH = 100
_EPISODES_BEFORE_GROWTH = 50  # of the challenger
_MAX_SHARE = 0.5  # which gives the test the most power


@dataclass(frozen=True)
class Evidence:
    """Each is 1 where the test decides, and 0 where nothing speaks for it."""

    better: float
    worse: float


def expected_rating(live_score: float | None) -> float:
    """Bets are on ratings above or below this. It keeps away from the ends, so that complaints alone still count."""
    return 0.5 if live_score is None else min(max(live_score, 0.2), 0.8)


def grown_share(first_share: float, growth: float, challenger: LiveScore, champion: LiveScore) -> float:
    """A small share protects users from a bad model, but it takes very many episodes to show a modest gain."""
    if challenger.episodes < _EPISODES_BEFORE_GROWTH or challenger.score is None or champion.score is None:
        return first_share
    return min(growth * first_share, _MAX_SHARE) if challenger.score > champion.score else first_share


def weigh(tallies: Sequence[Tally], first_share: float, expected: float) -> Evidence:
    """A share is the challenger's chance of getting an episode. `expected` must be fixed before the first one."""
    largest = (1 - first_share) * max(expected, 1 - expected)
    outcomes = [
        ((tally.to_challenger - (tally.share or first_share)) * (tally.rating - expected) / largest, tally.episodes)
        for tally in tallies
    ]

    def progress(direction: int, level: float) -> float:
        logs = [sum(count * log1p(direction * stake * outcome) for outcome, count in outcomes) for stake in _STAKES]
        wealth = fmean(exp(min(each, _MAX_LOG_WEALTH)) for each in logs)
        return min(log(max(wealth, 1)) / -log(level), 1)

    return Evidence(better=progress(1, PROMOTION_LEVEL), worse=progress(-1, WITHDRAWAL_LEVEL))
