"""How sure a score, or a difference of two, is. All intervals are at 95%."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean, stdev

_Z = 1.959964


def wilson(rate: float, tasks: float) -> tuple[float, float]:
    """Wilson's interval, which stays honest near 0 and 1."""
    middle = (rate + _Z**2 / (2 * tasks)) / (1 + _Z**2 / tasks)
    reach = _Z * sqrt(rate * (1 - rate) / tasks + _Z**2 / (4 * tasks**2)) / (1 + _Z**2 / tasks)
    return max(0.0, min(rate, middle - reach)), min(1.0, max(rate, middle + reach))


def bonett_price(won: int, lost: int, tasks: int) -> tuple[float, float]:
    """For the difference of two success rates on the same tasks."""
    up = (won + 1) / (tasks + 2)
    down = (lost + 1) / (tasks + 2)
    reach = _Z * sqrt((up + down - (up - down) ** 2) / (tasks + 2))
    return max(-1.0, up - down - reach), min(1.0, up - down + reach)


def student(values: Sequence[float]) -> tuple[float, float] | None:
    """For their mean. One value has none."""
    from scipy.stats import t  # it is large, and most processes never judge a run

    if len(values) < 2:
        return None
    reach = float(t.ppf(0.975, len(values) - 1)) * stdev(values) / sqrt(len(values))
    return fmean(values) - reach, fmean(values) + reach
