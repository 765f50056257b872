"""Whether one model beats another on the same tasks: a one-sided paired test for each metric."""

import sys
from collections.abc import Sequence
from math import ceil, exp, fsum, log2
from statistics import fmean

from evomesh.contracts.events.payloads import Gate
from evomesh.core.number_format import p_value_text
from evomesh.core.run_metrics import METRICS, TIE, Metric, change_text, is_share, score_text
from evomesh.core.statistics import bonett_price, student, wilson

LEVEL = 0.05  # of significance
STARTING_MODEL = "the starting model"

_RESAMPLES = 9999
_MAX_VALUES_PER_BATCH = 1_000_000


def min_test_tasks(level: float) -> int:
    """The smallest test that can pass at this significance level. With fewer tasks, winning all could be luck."""
    return ceil(-log2(level))


def paired_test(
    before: Sequence[float],
    after: Sequence[float],
    level: float = LEVEL,
    metric: Metric = "success_rate",
    rival: str = STARTING_MODEL,
) -> Gate:
    """Compare two models by their scores on the same tasks, in the same order. `rival` names the earlier model."""
    tasks = len(before)
    changes = [round(new - old, 9) for old, new in zip(before, after, strict=True)]
    direction = -1 if metric == "loss" else 1
    gains = [direction * change for change in changes if change]  # without ties
    won = sum(gain > 0 for gain in gains)
    lost = len(gains) - won

    interval: tuple[float, float] | None
    if metric == "success_rate":
        test = "sign test"
        p_value = _sign_test(won, lost)
        interval = bonett_price(won, lost, tasks)
        counts = f"solved {won:,} that {rival} failed, and failed {lost:,} that {rival} solved"
    else:
        test = "permutation test"
        p_value = permutation_test(gains)
        interval = student(changes)
        if METRICS[metric].is_relative:  # Student's has no width if every task is won
            low, high = wilson(fmean(after), tasks)
            interval = (low - TIE, high - TIE)
        counts = f"did better than {rival} on {won:,}, and worse on {lost:,}"
    p_value = max(p_value, sys.float_info.min)  # with over a thousand wins it would underflow to 0
    passed = p_value <= level

    baseline = fmean(before)
    trained = fmean(after)
    effect = trained - baseline
    effect_text = change_text(metric, effect)
    if is_share(metric):
        effect_text += " points"
    if interval:
        low, high = interval
        effect_text += f" (95% interval {change_text(metric, low)} to {change_text(metric, high)})"
    verdict = "better" if passed else "not shown to be better"
    return Gate(
        passed=passed,
        reason=(
            f"The {METRICS[metric].title.lower()} went from {score_text(metric, baseline, tasks)} to "
            f"{score_text(metric, trained, tasks)}, by {effect_text}. "
            f"Of {tasks:,} held-out tasks it {counts}: {verdict} at the "
            f"{100 * level:.2g}% level ({test}, {p_value_text(p_value)})."
        ),
        metric=metric,
        baseline=baseline,
        trained=trained,
        effect=effect,
        effect_low=interval[0] if interval else None,
        effect_high=interval[1] if interval else None,
        tasks=tasks,
        p_value=p_value,
        level=level,
        overridden=False,
    )


def _sign_test(won: int, lost: int) -> float:
    from scipy.stats import binomtest  # scipy is slow to import, and the base install lacks it

    if not won:
        return 1.0
    return float(binomtest(won, won + lost, alternative="greater").pvalue)


def permutation_test(gains: Sequence[float]) -> float:
    """The probability of so large a sum if each gain had a random sign."""
    from scipy import stats

    total = fsum(gains)
    if total <= 0:
        return 1.0
    if len(gains) == 1:
        return 0.5
    # Resampling can't show a p-value below 1 in `_RESAMPLES`. Hoeffding's upper bound can.
    bound = exp(-(total**2) / (2 * fsum(gain**2 for gain in gains)))
    if bound < 1 / _RESAMPLES:
        return bound
    result = stats.permutation_test(
        (gains,),
        lambda sample, axis: sample.sum(axis),
        permutation_type="samples",
        alternative="greater",
        n_resamples=_RESAMPLES,
        batch=max(1, _MAX_VALUES_PER_BATCH // len(gains)),
        rng=0,
    )
    return float(result.pvalue)
