"""95% confidence intervals, for a score and for the difference of two scores."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean, stdev

_Z = 1.959964


def wilson(rate: float, tasks: float) -> tuple[float, float]:
    """Wilson's score interval. Unlike scipy's, it takes an effective number of tasks that is not whole."""
    center = (rate + _Z**2 / (2 * tasks)) / (1 + _Z**2 / tasks)
    half_width = _Z * sqrt(rate * (1 - rate) / tasks + _Z**2 / (4 * tasks**2)) / (1 + _Z**2 / tasks)
    return max(0.0, min(rate, center - half_width)), min(1.0, max(rate, center + half_width))


def bonett_price(won: int, lost: int, tasks: int) -> tuple[float, float]:
    """Bonett and Price's interval for the difference of two success rates on the same tasks. scipy has none."""
    up = (won + 1) / (tasks + 2)
    down = (lost + 1) / (tasks + 2)
    half_width = _Z * sqrt((up + down - (up - down) ** 2) / (tasks + 2))
    return max(-1.0, up - down - half_width), min(1.0, up - down + half_width)


def student(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's t interval for the mean, or None for a single value."""
    from scipy.stats import t  # scipy is large, and most processes never judge a run

    if len(values) < 2:
        return None
    half_width = float(t.ppf(0.975, len(values) - 1)) * stdev(values) / sqrt(len(values))
    return fmean(values) - half_width, fmean(values) + half_width
