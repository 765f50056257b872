"""Whether an agent should be trained now. Numbers in, a decision out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean
from typing import Any, Literal

from evomesh.core.settings import Settings

Trigger = Literal["fitness_plateau", "new_constellation", "scheduled", "fitness_degradation"]

_LOOK_AGAIN = 5
_LEAST_BACK_OFF = 60
_LONGEST_BACK_OFF = 7 * 86_400


@dataclass(frozen=True)
class Situation:
    fitness: Sequence[float]  # the oldest first, and none from before its last run or champion
    target: float
    new_constellations: Sequence[str] = ()
    since_launch: float = 0  # in seconds
    since_end: float | None = None
    in_flight: str | None = None
    runs_today: int = 0
    fruitless: int = 0


@dataclass(frozen=True)
class Decision:
    action: Literal["train", "wait", "promote", "keep", "roll_back"]
    reason: str
    explanation: str
    numbers: dict[str, Any]


def decide(now: Situation, settings: Settings) -> Decision:
    window, pause = settings.plateau_window, rest(settings.cooldown_seconds, now.fruitless)
    newer, older = now.fitness[-window:], now.fitness[-2 * window : -window]
    numbers = {
        "window": list(newer),
        "mean": fmean(newer) if newer else None,
        "variance": _variance(newer) if newer else None,
        "earlier_mean": fmean(older) if len(older) == window else None,
        "target": now.target,
        "new_constellations": len(now.new_constellations),
        "seconds_since_launch": round(now.since_launch),
        "rest_seconds": pause,
        "runs_today": now.runs_today,
        "fruitless_runs": now.fruitless,
    }
    trigger, why = _trigger(now, settings)
    if trigger in ("at_target", "no_trigger"):
        return Decision("wait", trigger, why, numbers)
    left = pause - now.since_end if now.since_end is not None else 0
    obstacles = (
        (not settings.triggers_enabled, "disabled", "AGENTGYM_ENABLE is off."),
        (now.in_flight, "in_flight", f"{now.in_flight} is in flight."),
        (left > 0 and now.fruitless, "backing_off", f"Its last runs gained nothing, so it rests {left:.0f} s more."),
        (left > 0, "cooling_down", f"It rests {left:.0f} s more after its last run."),
        (now.runs_today >= settings.daily_runs, "daily_budget", f"It has had {now.runs_today} runs in 24 hours."),
    )
    for blocks, reason, words in obstacles:
        if blocks:
            return Decision("wait", reason, f"{why} {words}", numbers | {"trigger": trigger})
    return Decision("train", trigger, why, numbers)


def seconds_until_change(now: Situation, settings: Settings) -> float | None:
    """How long the decision stands without news. None if it stands for ever."""
    idle = ("at_target", "no_trigger")
    if not settings.triggers_enabled:
        return None
    if _trigger(now, settings)[0] not in idle:  # an obstacle may pass
        left = rest(settings.cooldown_seconds, now.fruitless) - now.since_end if now.since_end is not None else 0
        return max(left, min(settings.poll_seconds, _LOOK_AGAIN))
    period = settings.periodic_cycles * settings.poll_seconds
    if _trigger(replace(now, since_launch=period), settings)[0] in idle:
        return None
    return period - now.since_launch


def _trigger(now: Situation, settings: Settings) -> tuple[str, str]:
    """The first rule that matches."""
    window, period = settings.plateau_window, settings.periodic_cycles * settings.poll_seconds
    mean = fmean(now.fitness[-window:]) if now.fitness else 0
    flat = is_plateau(now.fitness, window)
    if flat and mean < now.target and settings.trigger_on_plateau:
        target = "and has no target" if now.target == inf else f"under the target of {now.target:g}"
        return "fitness_plateau", f"Fitness is flat at {mean:.3g}, {target}."
    if now.new_constellations and settings.trigger_on_constellation:
        return "new_constellation", f"Constellations are new: {', '.join(now.new_constellations[:3])}."
    if flat and mean >= now.target:
        return "at_target", f"Fitness is flat at {mean:.3g}, which meets the target of {now.target:g}."
    # Not for an agent of which nothing is heard any more, or nothing bad.
    if 0 < period <= now.since_launch and min(now.fitness[-window:], default=now.target) < now.target:
        return "scheduled", f"{now.since_launch:.0f} s have passed since the last launch."
    if has_degraded(now.fitness, window):
        return (
            "fitness_degradation",
            f"Fitness fell from {fmean(now.fitness[-2 * window : -window]):.3g} to {mean:.3g}.",
        )
    if len(now.fitness) < window:
        return "no_trigger", f"It has {len(now.fitness)} of the {window} reports that show a trend."
    return "no_trigger", f"No rule matches, at a fitness of {mean:.3g}."


def is_plateau(fitness: Sequence[float], window: int) -> bool:
    """Whether the last values, oldest first, are steady and went nowhere. A decline is no plateau."""
    if len(fitness) < window:
        return False
    first, *_, last = recent = fitness[-window:]
    # The margin keeps a change of exactly the limit, such as 0.50 to 0.51, inside it despite rounding.
    return _variance(recent) < 0.01 and abs(last - first) <= max(0.02 * abs(first), 0.01) + 1e-12


def has_degraded(fitness: Sequence[float], window: int) -> bool:
    """By over a tenth, also below zero."""
    if len(fitness) < 2 * window:
        return False
    older = fmean(fitness[-2 * window : -window])
    return fmean(fitness[-window:]) < older - 0.1 * abs(older)


def rest(cooldown: float, fruitless: int) -> float:
    """Seconds after a run. Each one in a row that gained nothing doubles them."""
    if not fruitless:
        return cooldown
    return max(cooldown, min(max(cooldown, _LEAST_BACK_OFF) * 2.0 ** min(fruitless, 30), _LONGEST_BACK_OFF))


def _variance(values: Sequence[float]) -> float:
    """statistics' own works in fractions, and would take most of a report's time."""
    mean = fmean(values)
    return fmean([(value - mean) ** 2 for value in values])
