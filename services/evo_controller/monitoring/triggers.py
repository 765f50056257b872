"""Whether an agent should be trained now. Pure functions: an agent's state goes in, and a decision comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean
from typing import Literal

from evo_controller.store import Decision
from evomesh.contracts.traffic import Improvement, LiveState
from evomesh.core.settings import Settings
from evomesh.data.feedback import MIN_HELD_OUT

Trigger = Literal[
    "fitness_plateau", "new_constellation", "scheduled", "fitness_degradation", "new_feedback", "falling_score"
]

_NO_TRIGGER = ("at_target", "no_trigger")
_RECHECK_SECONDS = 5
_MIN_BACKOFF_SECONDS = 60
_MAX_BACKOFF_SECONDS = 7 * 86_400


@dataclass(frozen=True)
class AgentState:
    fitness: Sequence[float]  # the oldest first, and none from before the agent's last run or champion
    target: float
    new_constellations: Sequence[str] = ()
    since_launch: float = 0  # seconds since its last run was launched
    since_end: float | None = None  # and since that run ended
    in_flight: str | None = None
    runs_today: int = 0
    fruitless: int = 0  # runs in a row that failed or gained nothing


def decide(state: AgentState, settings: Settings) -> Decision:
    window = settings.plateau_window
    newer = state.fitness[-window:]
    numbers = {
        "window": list(newer),
        "mean": fmean(newer) if newer else None,
        "variance": _variance(newer) if newer else None,
        "earlier_mean": _earlier_mean(state.fitness, window),
        "target": state.target,
        "new_constellations": len(state.new_constellations),
        "seconds_since_launch": round(state.since_launch),
        "rest_seconds": cooldown_seconds(settings.cooldown_seconds, state.fruitless),
        "runs_today": state.runs_today,
        "fruitless_runs": state.fruitless,
    }
    trigger, explanation = _first_matching_rule(state, settings)
    if trigger in _NO_TRIGGER:
        return Decision("wait", trigger, explanation, numbers)
    obstacle = _blocker(state, settings)
    if obstacle:
        reason, details = obstacle
        return Decision("wait", reason, f"{explanation} {details}", numbers | {"trigger": trigger})
    return Decision("train", trigger, explanation, numbers)


def decide_on_feedback(state: AgentState, live: LiveState, improvement: Improvement, settings: Settings) -> Decision:
    needed = needed_episodes(live, improvement)
    numbers = {
        "new_episodes": live.new,
        "needed_episodes": needed,
        "recent_score": live.recent.score,
        "earlier_score": live.earlier.score,
        "runs_today": state.runs_today,
        "fruitless_runs": state.fruitless,
    }
    if not improvement.retrain:
        return Decision("wait", "recording_only", "Retraining is turned off.", numbers)
    if live.new >= needed:
        trigger = "new_feedback"
        explanation = f"{live.new:,} episodes are newly rated."
    elif has_fallen(live) and live.new >= score_window(improvement):
        trigger = "falling_score"
        explanation = f"The live score fell from {live.earlier.score:.1%} to {live.recent.score:.1%}."
    else:
        explanation = f"It has {live.new:,} of the {needed:,} newly rated episodes that start a retraining."
        return Decision("wait", "collecting_feedback", explanation, numbers)

    obstacle = _blocker(state, settings)
    if not (obstacle or live.is_testable):
        obstacle = "nothing_to_test_on", f"Of the held-out ones, {MIN_HELD_OUT} must be good and {MIN_HELD_OUT} bad."
    if obstacle:
        reason, details = obstacle
        return Decision("wait", reason, f"{explanation} {details}", numbers | {"trigger": trigger})
    return Decision("train", trigger, explanation, numbers)


def needed_episodes(live: LiveState, improvement: Improvement) -> int:
    """Twice as many as the last run had, within limits. Less would give a gain too small for a canary to show."""
    least = improvement.min_feedback
    return min(max(2 * (live.recorded - live.new), least), 10 * least)


def score_window(improvement: Improvement) -> int:
    """The number of episodes in the champion's recent score."""
    return max(improvement.min_feedback // 5, 20)


def has_fallen(live: LiveState) -> bool:
    """The intervals of the champion's recent and earlier scores are apart."""
    return live.recent.high is not None and live.earlier.low is not None and live.recent.high < live.earlier.low


def seconds_until_change(state: AgentState, settings: Settings) -> float | None:
    """How long the decision holds without a new report. None if it holds for ever."""
    if not settings.triggers_enabled:
        return None
    if _is_triggered(state, settings):  # an obstacle may pass
        return max(_cooldown_left(state, settings), min(settings.poll_seconds, _RECHECK_SECONDS))
    period = settings.periodic_cycles * settings.poll_seconds
    if _is_triggered(replace(state, since_launch=period), settings):
        return period - state.since_launch
    return None


def _is_triggered(state: AgentState, settings: Settings) -> bool:
    trigger, _ = _first_matching_rule(state, settings)
    return trigger not in _NO_TRIGGER


def _first_matching_rule(state: AgentState, settings: Settings) -> tuple[str, str]:
    """The rule's name, and an explanation."""
    window = settings.plateau_window
    period = settings.periodic_cycles * settings.poll_seconds
    recent = state.fitness[-window:]
    mean = fmean(recent) if recent else 0
    is_flat = is_plateau(state.fitness, window)
    if is_flat and mean < state.target and settings.trigger_on_plateau:
        target = "and has no target" if state.target == inf else f"under the target of {state.target:g}"
        return "fitness_plateau", f"Fitness is flat at {mean:.3g}, {target}."
    if state.new_constellations and settings.trigger_on_constellation:
        return "new_constellation", f"Constellations are new: {', '.join(state.new_constellations[:3])}."
    if is_flat and mean >= state.target:
        return "at_target", f"Fitness is flat at {mean:.3g}, which meets the target of {state.target:g}."
    # An agent with no recent report under its target gets no scheduled run.
    if 0 < period <= state.since_launch and any(value < state.target for value in recent):
        return "scheduled", f"{state.since_launch:.0f} s have passed since the last launch."
    earlier_mean = _earlier_mean(state.fitness, window)
    # A fall of over a tenth from one window to the next. This form works for negative values too.
    if earlier_mean is not None and mean < earlier_mean - 0.1 * abs(earlier_mean):
        return "fitness_degradation", f"Fitness fell from {earlier_mean:.3g} to {mean:.3g}."
    if len(state.fitness) < window:
        return "no_trigger", f"It has {len(state.fitness)} of the {window} reports that show a trend."
    return "no_trigger", f"No rule matches, at a fitness of {mean:.3g}."


def _blocker(state: AgentState, settings: Settings) -> tuple[str, str] | None:
    """Why a triggered run has to wait: a reason, and an explanation."""
    if not settings.triggers_enabled:
        return "disabled", "AGENTGYM_ENABLE is off."
    if state.in_flight:
        return "in_flight", f"{state.in_flight} is in flight."
    left = _cooldown_left(state, settings)
    if left > 0 and state.fruitless:
        return "backing_off", f"Its last runs gained nothing, so it backs off for {left:.0f} s more."
    if left > 0:
        return "cooling_down", f"The cooldown after its last run lasts {left:.0f} s more."
    if state.runs_today >= settings.daily_runs:
        return "daily_budget", f"It has had {state.runs_today} runs in 24 hours."
    return None


def is_plateau(fitness: Sequence[float], window: int) -> bool:
    """Whether the last values, oldest first, are steady and end where they began. A decline is not a plateau."""
    if len(fitness) < window:
        return False
    recent = fitness[-window:]
    # The margin keeps a change of exactly the limit, such as 0.50 to 0.51, within the limit despite rounding.
    max_change = max(0.02 * abs(recent[0]), 0.01) + 1e-12
    return _variance(recent) < 0.01 and abs(recent[-1] - recent[0]) <= max_change


def _earlier_mean(fitness: Sequence[float], window: int) -> float | None:
    """Of the window before the last. None until that is full."""
    older = fitness[-2 * window : -window]
    return fmean(older) if len(older) == window else None


def cooldown_seconds(configured: float, fruitless: int) -> float:
    """The pause after a run. Each run in a row that gained nothing doubles it."""
    if not fruitless:
        return configured
    backoff = max(configured, _MIN_BACKOFF_SECONDS) * 2.0 ** min(fruitless, 30)
    return max(configured, min(backoff, _MAX_BACKOFF_SECONDS))


def _cooldown_left(state: AgentState, settings: Settings) -> float:
    if state.since_end is None:
        return 0
    return cooldown_seconds(settings.cooldown_seconds, state.fruitless) - state.since_end


def _variance(values: Sequence[float]) -> float:
    """`statistics.pvariance` works in fractions, and would take most of the time that a report needs."""
    mean = fmean(values)
    return fmean([(value - mean) ** 2 for value in values])
