"""Episodes that ended in an error: playing them again, and what they count as."""

import time
from collections.abc import Callable, Sequence

from evomesh.core.tasks import is_unjudged
from evomesh.rollout.record import EpisodeRecord

Play = Callable[[list[EpisodeRecord]], list[EpisodeRecord]]

_RETRY_DELAYS = (0.5, 2)  # seconds, before each retry of held-out tasks


def retry_held_out(episodes: list[EpisodeRecord], play: Play) -> list[EpisodeRecord]:
    """Held-out episodes, with the lost ones played again.

    The last retry also takes those that a reply seems to have broken, since an outage of an unknown kind would
    otherwise lower a baseline.
    """
    episodes = list(episodes)
    for delay in _RETRY_DELAYS:
        is_last = delay == _RETRY_DELAYS[-1]
        # Where every episode of an environment is lost, the run's whole attempt is retried instead.
        working = {episode.environment for episode in episodes if not episode.is_lost}
        failed = [
            index
            for index, episode in enumerate(episodes)
            if episode.environment in working and (episode.is_lost or (is_last and episode.error))
        ]
        if failed:
            time.sleep(delay)
            retries = _play_again([episodes[index] for index in failed], episodes if is_last else [], play)
            for index, retry in zip(failed, retries, strict=True):
                episodes[index] = retry
    return episodes


def find_causes(episodes: list[EpisodeRecord], play: Play) -> None:
    """Mark those unclear errors of a training batch that the reply caused. The other episodes stay lost."""
    working = {episode.environment for episode in episodes if not episode.error}
    unclear = [episode for episode in episodes if episode.cause == "unclear" and episode.environment in working]
    if unclear:
        for episode, retry in zip(unclear, _play_again(unclear, episodes, play), strict=True):
            if retry.cause == "reply":
                episode.cause = "reply"


def _play_again(failed: Sequence[EpisodeRecord], others: Sequence[EpisodeRecord], play: Play) -> list[EpisodeRecord]:
    """Play the failed episodes with their seeds, and so with the same replies.

    A finished episode among `others` is played beside them, as a control. If the control finishes again the environment
    works, and an error that recurs is the reply's. If not, the environment is down.
    """
    suspected = {episode.environment for episode in failed if episode.cause != "outage"}
    controls = {other.environment: other for other in others if other.environment in suspected and not other.error}
    played = play([episode.unplayed() for episode in (*controls.values(), *failed)])
    working = {control.environment for control in played[: len(controls)] if not control.error}
    retries = played[len(controls) :]
    for episode, retry in zip(failed, retries, strict=True):
        if retry.cause in ("reply", "unclear") and retry.environment in controls:
            if retry.environment not in working:
                retry.cause = "outage"
            elif episode.cause != "outage":
                retry.cause = "reply"
    return retries


def give_lowest_reward(episodes: Sequence[EpisodeRecord], lowest: float) -> None:
    """Where rewards can be negative, raising early or giving no answer would otherwise pay. `lowest` is 0 or less."""
    for episode in episodes:
        if episode.cause == "reply":
            episode.turn_rewards[-1] += min(0.0, lowest - sum(episode.turn_rewards))
        elif episode.turn_rewards and is_unjudged(episode.ending, episode.metadata):
            episode.turn_rewards[-1] += lowest
