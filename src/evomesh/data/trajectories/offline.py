"""What imitation, DPO and KTO each take from a collection of episodes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from evomesh.data.trajectories.trajectory import PREFERENCE_PAIR, Trajectory

T = TypeVar("T")

_MIN_SHARE_OF_A_RATING = 0.1  # with fewer good or bad ones, KTO has little to compare


@dataclass(frozen=True)
class OfflineExample(Generic[T]):
    """A pair has both sides, and a rated episode has one. An episode to imitate is `good`."""

    good: T | None = None
    bad: T | None = None
    rating: float = 1.0  # in feedback, where an episode between 0 and 1 is both sides

    @property
    def sides(self) -> list[T]:
        return [side for side in (self.good, self.bad) if side is not None]


def examples_for(algorithm: str, episodes: Sequence[Trajectory]) -> list[OfflineExample[Trajectory]]:
    if algorithm == "dpo":
        return pairs_in(episodes)
    if algorithm == "kto":
        rated = [episode for episode in episodes if episode.is_good is not None]
        return [OfflineExample(good=episode) if episode.is_good else OfflineExample(bad=episode) for episode in rated]
    return [OfflineExample(good=episode) for episode in episodes if episode.is_good is not False]


def pairs_in(episodes: Iterable[Trajectory]) -> list[OfflineExample[Trajectory]]:
    """The imported pairs. Other episodes with one prompt are paired too: the best with the worst, and so on inwards."""
    alternatives: dict[str, list[Trajectory]] = defaultdict(list)
    for episode in episodes:
        if episode.is_good is not None:
            alternatives[str(episode.metadata.get(PREFERENCE_PAIR) or episode.prompt_digest())].append(episode)
    pairs = []
    for group in alternatives.values():
        ranked = sorted(group, key=_quality, reverse=True)
        for better, worse in zip(ranked[: len(ranked) // 2], reversed(ranked), strict=False):
            if _quality(better) > _quality(worse) and better.messages != worse.messages:
                pairs.append(OfflineExample(better, worse))
    return pairs


def _quality(episode: Trajectory) -> tuple[bool, float]:
    return bool(episode.is_good), episode.reward or 0.0


def suitable_algorithm(episodes: Sequence[Trajectory]) -> tuple[str, str]:
    """And the reason for it."""
    if 2 * sum(PREFERENCE_PAIR in episode.metadata for episode in episodes) > len(episodes):
        return "dpo", "Most of the import is pairs of a better and a worse reply."
    good = sum(episode.is_good is True for episode in episodes)
    bad = sum(episode.is_good is False for episode in episodes)
    if 2 * (good + bad) > len(episodes) and min(good, bad) >= _MIN_SHARE_OF_A_RATING * (good + bad):
        return "kto", f"Most of the import is rated: {good:,} training episodes are good, and {bad:,} bad."
    return "sft", "The import's episodes are imitated, unless they are rated bad."
