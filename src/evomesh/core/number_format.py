"""Writing scores and p-values, so that rounding claims nothing false."""

_SMALLEST_P_SHOWN = 1e-12
_FEW_TASKS = 100  # up to here, whole percents tell all scores apart


def percent(share: float, tasks: float | None = None) -> str:
    """With a decimal, unless the tasks are few. Rounding never gives 0% or 100%."""
    if share in (0, 1):
        return f"{share:.0%}"
    min_decimals = 0 if tasks is not None and tasks <= _FEW_TASKS else 1
    for decimals in range(min_decimals, 6):
        if 0 < round(100 * share, decimals) < 100:
            break
    return f"{share:.{decimals}%}"


def p_value_text(p_value: float) -> str:
    return f"p < {_SMALLEST_P_SHOWN:g}" if p_value < _SMALLEST_P_SHOWN else f"p = {p_value:.2g}"
