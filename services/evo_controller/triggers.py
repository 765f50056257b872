"""When an agent should be trained."""

from collections.abc import Sequence
from statistics import pvariance


def is_plateau(fitness: Sequence[float], window: int) -> bool:
    """Whether the last values, oldest first, are steady and went nowhere. A decline is no plateau."""
    if len(fitness) < window:
        return False
    first, *_, last = recent = fitness[-window:]
    # The margin keeps a change of exactly the limit, such as 0.50 to 0.51, inside it despite rounding.
    return pvariance(recent) < 0.01 and abs(last - first) <= max(0.02 * abs(first), 0.01) + 1e-12
