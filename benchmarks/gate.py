"""How often the gate passes a model that is no better, and what gain it can show. The scores are drawn at random.

Exits with 1 if models that are no better pass more than 5% of the time, with faults, changed files and repeated tries.
"""

import argparse
import json
import sys
from random import Random
from typing import get_args

from evo_controller.champions.contests import gate_level_of_try
from evomesh.core.run_metrics import Metric
from evomesh.gate.paired import LEVEL, paired_test
from evomesh.infra.verdicts import Result, compare

FAULTS = 0.1  # of the episodes that would have scored badly
OUTAGES = 0.03
CHANGED = 0.2  # of the tasks
FLIPS = 0.05  # of the tasks each way, between two equal models
# By the number of tasks: a gain in the success rate, and one in standard deviations of a task's change.
GAINS = {100: (0.13, 0.26), 500: (0.045, 0.115), 3000: (0.016, 0.047)}


def score(metric: Metric, ease: float, rng: Random) -> float:
    if metric == "success_rate":
        return float(rng.random() < ease)
    if metric == "mean_reward":
        return 10 * rng.betavariate(0.2 + ease, 1.2 - ease)
    return rng.lognormvariate(1 - ease, 0.5)


def results(metric: Metric, eases: list[float], rng: Random, *, is_challenger: bool) -> dict[str, Result]:
    """Each kind of trouble is one that would favour the challenger, if such tasks were left out or scored 0."""
    found = {}
    for number, ease in enumerate(eases):
        has_changed = is_challenger and rng.random() < CHANGED
        value = score(metric, 1.0 if has_changed else ease, rng)
        is_bad = value > 2 if metric == "loss" else value < 1
        if not is_challenger and rng.random() < OUTAGES:
            result = Result(None, failed=True)
        else:
            result = Result(value, failed=is_challenger and is_bad and rng.random() < FAULTS)
        found[f"{number} changed" if has_changed else str(number)] = result
    return found


def false_promotions(metric: Metric, tasks: int, tries: int, trials: int) -> float:
    """The share of champions that any of their equal challengers displaces."""
    rng = Random(0)
    displaced = 0
    for _ in range(trials):
        eases = [rng.random() for _ in range(tasks)]
        champion = results(metric, eases, rng, is_challenger=False)
        displaced += any(
            compare(champion, results(metric, eases, rng, is_challenger=True), gate_level_of_try(number), metric).passed
            for number in range(1, tries + 1)
        )
    return displaced / trials


def false_passes(metric: Metric, tasks: int, trials: int) -> float:
    """The same for one try at the full level, with nothing going wrong."""
    rng = Random(0)
    passed = 0
    for _ in range(trials):
        eases = [rng.random() for _ in range(tasks)]
        before = [score(metric, ease, rng) for ease in eases]
        after = [score(metric, ease, rng) for ease in eases]
        passed += paired_test(before, after, LEVEL, metric).passed
    return passed / trials


def power(metric: Metric, tasks: int, gain: float, trials: int) -> float:
    rng = Random(0)
    passed = 0
    for _ in range(trials):
        if metric == "success_rate":
            outcomes = [(0, 1), (1, 0), (1, 1)]
            pairs = rng.choices(outcomes, [FLIPS + gain, FLIPS, 1 - 2 * FLIPS - gain], k=tasks)
        else:
            pairs = [(0, rng.gauss(-gain if metric == "loss" else gain, 1)) for _ in range(tasks)]
        before, after = zip(*pairs, strict=True)
        passed += paired_test(before, after, LEVEL, metric).passed
    return passed / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="a tenth of them are made for the power")
    trials = parser.parse_args().trials
    worst = 0.0
    for metric in get_args(Metric):
        in_trouble = false_promotions(metric, tasks=64, tries=5, trials=trials)
        figures = {"metric": metric, "one_try": false_passes(metric, 64, trials), "in_trouble": in_trouble}
        if metric != "loss":  # it has the test of the mean reward
            for tasks, gains in GAINS.items():
                gain = gains[metric != "success_rate"]
                figures[f"power for {gain} on {tasks}"] = power(metric, tasks, gain, trials // 10)
        print(json.dumps(figures), flush=True)
        worst = max(worst, in_trouble)
    sys.exit(worst > LEVEL)


if __name__ == "__main__":
    main()
