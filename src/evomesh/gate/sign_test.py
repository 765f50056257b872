"""Whether a trained model beats the one it started from: an exact, one-sided sign test on paired tasks."""

from collections.abc import Mapping
from math import ceil, comb, log2

from evomesh.events.payloads import Gate

LEVEL = 0.05


def fewest_tasks(level: float) -> int:
    """With fewer, even winning every task could be luck."""
    return ceil(-log2(level))


def judge(before: Mapping[str, bool | None], after: Mapping[str, bool | None], level: float = LEVEL) -> Gate:
    """Compare each task's success. A task that met a fault (None) on either side is left out."""
    pairs = [(before[task], after[task]) for task in before if None not in (before[task], after.get(task))]
    won, lost = pairs.count((False, True)), pairs.count((True, False))
    p_value = sum(comb(won + lost, k) for k in range(won, won + lost + 1)) / 2 ** (won + lost)
    passed = p_value <= level
    return Gate(
        passed=passed,
        reason=(
            f"Of {len(pairs)} held-out tasks it solved {won} that the starting model failed, and failed {lost} that "
            f"the starting model solved: {'better' if passed else 'not shown to be better'} at the "
            f"{100 * level:.2g}% level (sign test, p = {p_value:.2g})."
        ),
        baseline=sum(bool(first) for first, _ in pairs) / max(len(pairs), 1),
        trained=sum(bool(second) for _, second in pairs) / max(len(pairs), 1),
        tasks=len(pairs),
        p_value=p_value,
        level=level,
        overridden=False,
    )
