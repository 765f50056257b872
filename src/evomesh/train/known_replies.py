"""The replies of an agent that chooses among a few, such as labels, routes or commands.

A bad rating of such an agent says more than that one reply is wrong: one of the others is right.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from evomesh.model.sampling import Turn

Tokens = tuple[int, ...]

# Of the good replies, the share that is not known. It estimates the chance that the next is new (Good, 1953).
_MAX_NEW_SHARE = 0.05


class KnownReplies:
    """A prefix tree of whole replies, each with its stop token."""

    def __init__(self, replies: Collection[Tokens]) -> None:
        self.replies = replies
        self.max_length = max(map(len, replies))
        self._continuations: dict[Tokens, list[Tokens]] = defaultdict(list)
        for reply in replies:
            for length in range(len(reply)):
                self._continuations[reply[:length]].append(reply)

    def __contains__(self, reply: Sequence[int]) -> bool:
        return tuple(reply) in self.replies

    def mask_after(self, sampled: Sequence[int], without: Tokens = ()) -> bytes:
        allowed = {reply[len(sampled)] for reply in self._continuations[tuple(sampled)] if reply != without}
        return sum(1 << token for token in allowed).to_bytes(max(allowed) // 8 + 1, "little")

    def as_choice(self, turn: Turn) -> Turn:
        """The turn, to be scored as if the model could give only known replies."""
        masks = [self.mask_after(turn.sampled[:length]) for length in range(len(turn.sampled))]
        return Turn(turn.context, turn.rng, turn.sampled, masks=masks)


@dataclass(frozen=True)
class OtherReplies:
    """A constraint that allows every known reply but one."""

    known: KnownReplies
    rejected: Tokens

    def mask_after(self, sampled: Sequence[int]) -> bytes:
        return self.known.mask_after(sampled, without=self.rejected)


def find_known_replies(
    solutions: Iterable[Turn], well_rated: Iterable[Turn], stop_ids: Collection[int]
) -> KnownReplies | None:
    """None if the agent's replies are open-ended.

    They are taught for other prompts than their own. So none comes from the traffic alone, where it may be a user's
    own text, and none is particular to one prompt.
    """
    of_tasks = _prompts_and_replies(solutions)
    of_traffic = _prompts_and_replies(well_rated)
    prompts = Counter(reply for _, reply in of_tasks | of_traffic)
    known = {reply for _, reply in of_tasks if prompts[reply] > 1 and is_whole(reply, stop_ids)}
    if len(known) < 2 or len(of_traffic) < 1 / _MAX_NEW_SHARE:
        return None
    for pairs in (of_tasks, of_traffic):  # each by itself, since the traffic may be unlike the tasks
        if sum(reply not in known for _, reply in pairs) > _MAX_NEW_SHARE * len(pairs):
            return None
    return KnownReplies(known)


def _prompts_and_replies(turns: Iterable[Turn]) -> set[tuple[int, Tokens]]:
    return {(hash(tuple(turn.context)), tuple(turn.sampled)) for turn in turns}


def is_whole(reply: Sequence[int], stop_ids: Collection[int]) -> bool:
    """It has ended by itself, so it is no prefix of another."""
    stops = [place for place, token in enumerate(reply) if token in stop_ids]
    return stops == [len(reply) - 1]
