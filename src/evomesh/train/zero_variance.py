"""Steps whose rewards give nothing to learn from, and the advice for a run that has many in a row."""

from collections.abc import Sequence

from pydantic import BaseModel

from evomesh.rollout.record import EpisodeRecord

_STEPS_OF_ERRORS = 3
_NEVER_SUCCEEDS = "The model never succeeds. Try warm_start, worked_examples, a system_prompt or a stronger base_model."


class ZeroVarianceStreak(BaseModel):
    """The latest steps in a row whose rewards gave nothing to learn from."""

    steps: int = 0
    episodes: int = 0
    successes: int = 0
    unparsed: int = 0
    cut_off: int = 0
    out_of_room: int = 0  # of turns, or of context
    dropped: int = 0
    raised: int = 0  # the reply caused an error
    first_error: str | None = None

    def extend(self, episodes: Sequence[EpisodeRecord]) -> None:
        self.steps += 1
        self.episodes += len(episodes)
        for episode in episodes:
            self.successes += episode.success
            self.unparsed += episode.ending == "invalid_action"
            self.cut_off += bool(episode.cut_off)
            self.out_of_room += episode.ending in ("horizon", "context_full")
            self.dropped += episode.is_lost
            if episode.cause == "reply":
                self.raised += 1
                self.first_error = self.first_error or episode.error

    @property
    def always_raises(self) -> bool:
        """Then the environment probably has a bug, and waiting for a signal is pointless."""
        return self.steps >= _STEPS_OF_ERRORS and 0 < self.raised == self.episodes - self.dropped

    def explain(self) -> str:
        episodes_by_advice = {
            f"{self.raised} ended in an error after a reply. The first: {self.first_error}": self.raised,
            "The tasks are too easy for more to be learnt.": self.successes,
            "Raise max_new_tokens.": self.cut_off,
            "Try warm_start, worked_examples or a stronger base_model.": self.unparsed,
            "Raise horizon, or use a model with a longer context.": self.out_of_room,
            "Look for the environment's errors in the worker's log.": self.dropped,
        }
        advice = max(episodes_by_advice, key=lambda advice: episodes_by_advice[advice])
        if not episodes_by_advice[advice]:
            advice = _NEVER_SUCCEEDS
        return (
            f"In the last {self.steps} steps there was no variance in rewards to learn from. Of {self.episodes} "
            f"episodes, {self.successes} succeeded, {self.unparsed} ended in an unparsed action, {self.cut_off} had a "
            f"reply cut off, {self.out_of_room} ran out of turns or context, and {self.dropped} were dropped after an "
            f"error. {advice}"
        )
