"""Whether a trained model beats the one it started from: an exact, one-sided sign test on paired tasks."""

import sys
from collections.abc import Mapping
from math import ceil, log2

from evomesh.events.payloads import Gate
from evomesh.gate.figures import p_value_text

LEVEL = 0.05


def fewest_tasks(level: float) -> int:
    """With fewer, even winning every task could be luck."""
    return ceil(-log2(level))


def _p_value(won: int, lost: int) -> float:
    """The chance of losing no more than `lost` tosses of a fair coin."""
    tosses = won + lost
    ways = 1  # to lose exactly `losses` tosses
    total = 0
    for losses in range(lost + 1):
        total += ways
        ways = ways * (tosses - losses) // (losses + 1)
    return max(total / (1 << tosses), sys.float_info.min)  # with over a thousand wins it would underflow to 0


def judge(before: Mapping[str, bool | None], after: Mapping[str, bool | None], level: float = LEVEL) -> Gate:
    """Compare each task's success. A task that met a fault (None) on either side is left out."""
    pairs = [(before[task], after[task]) for task in before if None not in (before[task], after.get(task))]
    won, lost = pairs.count((False, True)), pairs.count((True, False))
    p_value = _p_value(won, lost)
    passed = p_value <= level
    return Gate(
        passed=passed,
        reason=(
            f"Of {len(pairs):,} held-out tasks it solved {won:,} that the starting model failed, and failed {lost:,} "
            f"that the starting model solved: {'better' if passed else 'not shown to be better'} at the "
            f"{100 * level:.2g}% level (sign test, {p_value_text(p_value)})."
        ),
        baseline=sum(bool(first) for first, _ in pairs) / max(len(pairs), 1),
        trained=sum(bool(second) for _, second in pairs) / max(len(pairs), 1),
        tasks=len(pairs),
        p_value=p_value,
        level=level,
        overridden=False,
    )
