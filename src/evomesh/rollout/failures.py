"""Episodes that ended in an error: playing them again, and what they count as."""

import time
from collections.abc import Callable, Sequence

from evomesh.core.tasks import is_unjudged
from evomesh.rollout.rollout import Rollout

Play = Callable[[list[Rollout]], list[Rollout]]

_PAUSES = (0.5, 2)  # seconds, before each further try at held-out tasks


def retried(rollouts: list[Rollout], play: Play) -> list[Rollout]:
    """Held-out episodes, with the lost ones played again.

    So are, once, those that a reply seems to have broken: an outage of an unknown kind would lower a baseline.
    """
    rollouts = list(rollouts)
    for pause in _PAUSES:
        is_last = pause == _PAUSES[-1]
        # Where every episode is lost, the run's whole attempt is made again.
        working = {rollout.environment for rollout in rollouts if not rollout.is_lost}
        failed = [
            index
            for index, rollout in enumerate(rollouts)
            if rollout.environment in working and (rollout.is_lost or (is_last and rollout.error))
        ]
        if failed:
            time.sleep(pause)
            again = _play_again([rollouts[index] for index in failed], rollouts if is_last else [], play)
            for index, rollout in zip(failed, again, strict=True):
                rollouts[index] = rollout
    return rollouts


def attribute(rollouts: list[Rollout], play: Play) -> None:
    """Find those unclear errors of a training batch that the reply caused. The others stay lost."""
    working = {rollout.environment for rollout in rollouts if not rollout.error}
    unclear = [rollout for rollout in rollouts if rollout.cause == "unclear" and rollout.environment in working]
    if unclear:
        for rollout, again in zip(unclear, _play_again(unclear, rollouts, play), strict=True):
            if again.cause == "reply":
                rollout.cause = "reply"


def _play_again(lost: Sequence[Rollout], others: Sequence[Rollout], play: Play) -> list[Rollout]:
    """With their seeds, and so with the same replies.

    A finished episode among `others` is played beside them. If it finishes again the environment works, and an error
    that recurs is the reply's. If it does not, the environment is down.
    """
    suspected = {rollout.environment for rollout in lost if rollout.cause != "outage"}
    controls = {one.environment: one for one in others if one.environment in suspected and not one.error}
    played = play([rollout.unplayed() for rollout in (*controls.values(), *lost)])
    working = {control.environment for control in played[: len(controls)] if not control.error}
    again = played[len(controls) :]
    for first, second in zip(lost, again, strict=True):
        if second.cause in ("reply", "unclear") and second.environment in controls:
            if second.environment not in working:
                second.cause = "outage"
            elif first.cause != "outage":
                second.cause = "reply"
    return again


def give_lowest_reward(rollouts: Sequence[Rollout], lowest: float) -> None:
    """Where rewards can be negative, raising early or giving no answer would otherwise pay. `lowest` is 0 or less."""
    for rollout in rollouts:
        if rollout.cause == "reply":
            rollout.turn_rewards[-1] += min(0.0, lowest - sum(rollout.turn_rewards))
        elif rollout.turn_rewards and is_unjudged(rollout.ending, rollout.metadata):
            rollout.turn_rewards[-1] += lowest


def penalised_rewards(group: Sequence[Rollout]) -> list[list[float]]:
    """Each episode's rewards by turn. A reply that caused an error ranks below every other, also if all have 0."""
    totals = [sum(rollout.turn_rewards) for rollout in group]
    penalty = max(totals, default=0) - min(totals, default=0) or 1.0
    return [
        [*rollout.turn_rewards[:-1], rollout.turn_rewards[-1] - penalty] if rollout.error else rollout.turn_rewards
        for rollout in group
    ]
