"""From single pieces of feedback to ratings: what counts, what is held out, and the examples that a run gets."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, TypeVar

from pydantic import BaseModel

from evomesh.core.hashing import hash_fraction
from evomesh.data.trajectories.trajectory import Trajectory

K = TypeVar("K")

HELD_OUT_SHARE = 0.15
MIN_HELD_OUT = 5  # episodes that are rated better than the worst, and as many that are rated worse than the best
_MIN_CANARY_VOTES = 3  # of one person, which is too few to decide

Use = Literal["fresh", "earlier", "held_out"]


@dataclass(frozen=True, slots=True)
class Vote:
    """One source's rating of one call or episode."""

    number: int  # a later vote has a higher one
    target: str
    episode: str
    source: str  # a digest
    value: float
    correction: str | None = None  # its digest, if it differs from the reply
    source_name: str = ""
    is_judge: bool = False
    is_trusted: bool = False

    # Of the target's last call.
    call: int = 0
    run_id: str = ""
    canary: str | None = None  # the canary whose test the episode is in
    canary_share: float | None = None
    to_challenger: bool = False
    has_text: bool = True


class RatedCalls(BaseModel):
    """An example for a run: one call, or all calls of an episode that was rated as a whole."""

    use: Use
    episode: str
    rating: float
    calls: list[Trajectory]


def is_held_out(episode: str) -> bool:
    return hash_fraction("held out", episode) < HELD_OUT_SHARE


def grouped(votes: Iterable[Vote], key: Callable[[Vote], K]) -> dict[K, list[Vote]]:
    groups = defaultdict(list)
    for vote in votes:
        groups[key(vote)].append(vote)
    return groups


def without_overruled(votes: Sequence[Vote]) -> list[Vote]:
    """A judge only stands in for people."""
    rated_by_people = {vote.episode for vote in votes if not vote.is_judge}
    return [vote for vote in votes if not (vote.is_judge and vote.episode in rated_by_people)]


class SourceCap:
    """In any figure, no source keeps more votes than all others have together. It keeps its earliest.

    A trusted source is not capped. Nor does it cap others, or one correction by the operator would silence an
    application that sends all its feedback under one name. For the same reason the judge does not cap people.
    """

    def __init__(self, all_votes: Iterable[Vote]) -> None:
        self._people = Counter(vote.source for vote in all_votes if not (vote.is_trusted or vote.is_judge))

    def __call__(self, votes: Iterable[Vote]) -> list[Vote]:
        """A source that is alone among these votes is held to what the others have given in all."""
        kept = sorted(votes, key=lambda vote: vote.number)
        by_person = grouped((vote for vote in kept if not (vote.is_trusted or vote.is_judge)), lambda vote: vote.source)
        largest = max(by_person.values(), key=len, default=[])
        surplus = []
        people = sum(map(len, by_person.values()))
        if largest:
            others = people - len(largest) or self._people.total() - self._people[largest[0].source]
            surplus = largest[others:] if others else []
        allowed = people - len(surplus) or self._people.total()
        if allowed:
            surplus += [vote for vote in kept if vote.is_judge and not vote.is_trusted][allowed:]
        left_out = set(surplus)
        return [vote for vote in kept if vote not in left_out]

    def for_canary(self, votes: Iterable[Vote]) -> list[Vote]:
        """A reply shows which model gave it, so a few chosen ratings could decide. A person gets twice the average."""
        kept = self(votes)
        limit = max(2 * len(kept) // max(len(self._people), 1), _MIN_CANARY_VOTES)
        by_person = grouped((vote for vote in kept if not (vote.is_trusted or vote.is_judge)), lambda vote: vote.source)
        left_out = {vote for own in by_person.values() for vote in own[limit:]}
        return [vote for vote in kept if vote not in left_out]


def episode_ratings(votes: Iterable[Vote]) -> list[float]:
    """One for each episode, since its calls are not independent. The oldest episode comes first."""
    episodes = grouped(sorted(votes, key=lambda vote: vote.call), lambda vote: vote.episode)
    return [fmean(vote.value for vote in own) for own in episodes.values()]


def chosen_correction(votes: Sequence[Vote]) -> Vote | None:
    """Among one call's votes: a trusted correction, or else the commonest, if at least half of the votes have one."""
    correcting = [vote for vote in votes if vote.correction]
    trusted = [vote for vote in correcting if vote.is_trusted]
    if trusted:
        return max(trusted, key=lambda vote: vote.number)
    if not correcting or 2 * len(correcting) < len(votes):
        return None
    counts = Counter(vote.correction for vote in correcting)
    return max(correcting, key=lambda vote: (counts[vote.correction], vote.number))


def can_test_on(held_out: Iterable[Vote]) -> bool:
    """The test ranks better replies against worse ones, so it needs both. A correction is a good reply."""
    ratings = []
    for target in grouped(held_out, lambda vote: vote.target).values():
        ratings.append((target[0].episode, fmean(vote.value for vote in target)))
        if chosen_correction(target):
            ratings.append((target[0].episode, 1.0))
    lowest = min((rating for _, rating in ratings), default=0)
    highest = max((rating for _, rating in ratings), default=0)
    better = {episode for episode, rating in ratings if rating > lowest}
    worse = {episode for episode, rating in ratings if rating < highest}
    return min(len(better), len(worse)) >= MIN_HELD_OUT
