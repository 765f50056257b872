"""The record of an episode while it is played."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from evomesh.core.clock import now
from evomesh.core.messages import Message, Tool
from evomesh.core.tasks import SUCCESS, Cause, Ending, Task
from evomesh.data.trajectories.trajectory import Branch, replies_in


@dataclass
class Transcript:
    environment: str
    task: Task
    tools: list[Tool] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    prompt_length: int = 0  # the messages that it opened with
    branches: list[Branch] = field(default_factory=list)
    answer: str | None = None  # of an outside agent
    metadata: dict[str, Any] = field(default_factory=dict)
    turn_rewards: list[float] = field(default_factory=list)
    reward_parts: dict[str, float] = field(default_factory=dict)  # summed over the turns, unweighted
    success: bool = False
    states_success: bool = False  # the environment says itself what a success is
    unfinished: bool = False  # the reply to judge was cut off, or its reasoning never closed
    ending: Ending = "horizon"
    error: str | None = None
    cause: Cause | None = None  # of the error
    started_at: datetime = field(default_factory=now)
    elapsed: float = 0.0

    @property
    def is_lost(self) -> bool:
        """It ended in an error that is not known to be the model's doing, so it has no result."""
        return self.cause in ("outage", "unclear")

    @property
    def is_worth_imitating(self) -> bool:
        """Where rewards are graded and nothing says what a success is, even a solution may get less than 1."""
        if self.success or self.states_success:
            return self.success
        return self.ending == "done" and self.reward_parts.get(SUCCESS, sum(self.turn_rewards)) > 0

    @property
    def reward(self) -> float | None:
        return None if self.is_lost else sum(self.turn_rewards)

    def reply_indices(self) -> list[int]:
        return replies_in(self.messages, self.prompt_length)

    @property
    def final_output(self) -> str | None:
        last = next((self.messages[n]["content"] for n in reversed(self.reply_indices())), None)
        return last if self.answer is None else self.answer

    def fail(self, ending: Ending, error: str, cause: Cause) -> None:
        """An error before the first reply is never the model's."""
        self.ending = ending
        self.error = error
        self.cause = cause if self.reply_indices() else "outage"
        self.success = False

    def settle(self, success: bool | None) -> None:
        self.states_success |= success is not None
        self.success = self.reward_parts.get(SUCCESS, 0) >= 1 - 1e-9 if success is None else bool(success)
