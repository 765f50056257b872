"""How sure a success rate is."""

from math import sqrt

_Z = 1.959964  # 95%


def wilson(rate: float, tasks: float) -> tuple[float, float]:
    """Wilson's 95% interval, which stays honest near 0 and 1."""
    middle = (rate + _Z**2 / (2 * tasks)) / (1 + _Z**2 / tasks)
    reach = _Z * sqrt(rate * (1 - rate) / tasks + _Z**2 / (4 * tasks**2)) / (1 + _Z**2 / tasks)
    return max(0.0, min(rate, middle - reach)), min(1.0, max(rate, middle + reach))
