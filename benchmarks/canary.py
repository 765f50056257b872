"""Simulates canaries with the default settings, whose test is read after every few rated episodes.

Exits with 1 if an equal model is promoted more than 5% of the time, or one that is 10 points worse 0.5%.
Any other is withdrawn: by the test, or as undecided after the default number of episodes.
"""

import argparse
import json
import sys
from collections import Counter
from random import Random
from statistics import median, quantiles
from typing import Any

from evomesh.contracts.traffic import Improvement, LiveScore, Tally
from evomesh.gate.sequential import PROMOTION_LEVEL, expected_rating, grown_share, weigh

DEFAULTS = Improvement()
CHANGES = {"equal": 0.0, "10_worse": -0.1, "5_better": 0.05, "10_better": 0.1, "20_better": 0.2}


def side(tallies: list[Tally], to_challenger: bool) -> LiveScore:
    own = [tally for tally in tallies if tally.to_challenger == to_challenger]
    episodes = sum(tally.episodes for tally in own)
    total = sum(tally.rating * tally.episodes for tally in own)
    return LiveScore(episodes=episodes, score=total / episodes if episodes else None)


def simulate(score: float, change: float, rng: Random, read_every: int, drift: float = 0) -> tuple[str, int]:
    """The outcome, and the rated episodes that it took. `drift` moves both models' scores in the canary's time."""
    expected = expected_rating(score)
    share = first_share = DEFAULTS.canary_share
    counts = Counter[tuple[bool, float, float]]()
    for episode in range(1, DEFAULTS.canary_episodes + 1):
        to_challenger = rng.random() < share
        chance = score + drift * episode / DEFAULTS.canary_episodes + (change if to_challenger else 0)
        counts[to_challenger, share, float(rng.random() < chance)] += 1
        if episode % read_every == 0:
            tallies = [Tally(*key, episodes) for key, episodes in counts.items()]
            evidence = weigh(tallies, first_share, expected)
            if share == first_share:
                share = grown_share(share, DEFAULTS.canary_growth, side(tallies, True), side(tallies, False))
            if evidence.worse >= 1:
                return "withdrawn", episode
            if evidence.better >= 1:
                return "promoted", episode
    return "undecided", DEFAULTS.canary_episodes


def summarize(score: float, change: float, trials: int, read_every: int, drift: float = 0) -> dict[str, Any]:
    rng = Random(f"{score}/{change}/{drift}")
    outcomes = [simulate(score, change, rng, read_every, drift) for _ in range(trials)]
    counts = Counter(outcome for outcome, _ in outcomes)
    episodes = [taken for _, taken in outcomes]
    shares = {name: round(counts[name] / trials, 4) for name in ("promoted", "withdrawn", "undecided")}
    return shares | {"median_episodes": median(episodes), "episodes_for_95%": round(quantiles(episodes, n=20)[-1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--read-every", type=int, default=10, help="rated episodes")
    arguments = parser.parse_args()
    figures = {}
    for score in (0.5, 0.8):
        cases = {
            name: summarize(score, change, arguments.trials, arguments.read_every) for name, change in CHANGES.items()
        }
        cases["equal_with_drift"] = summarize(score, 0, arguments.trials, arguments.read_every, drift=-0.3)
        figures[f"champion_at_{score:.0%}"] = cases
    print(json.dumps(figures))
    equal = [cases[name]["promoted"] for cases in figures.values() for name in ("equal", "equal_with_drift")]
    worse = [cases["10_worse"]["promoted"] for cases in figures.values()]
    sys.exit(0 if max(equal) <= PROMOTION_LEVEL and max(worse) <= PROMOTION_LEVEL / 10 else 1)


if __name__ == "__main__":
    main()
