"""What the trainer needs from an environment: text in, text and rewards out."""

from dataclasses import dataclass
from random import Random
from typing import Any, Literal, Protocol

Message = dict[str, Any]
Split = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class Task:
    id: str  # derived from the content, so that equal tasks have one id
    data: dict[str, Any]


@dataclass(frozen=True)
class Feedback:
    observation: str
    reward: float = 0.0
    done: bool = False
    success: bool = False
    understood: bool = True  # False when the reply was no valid action


class Episode(Protocol):
    """One play of one task, used once."""

    async def reset(self) -> list[Message]: ...

    async def step(self, reply: str) -> Feedback: ...


class Environment(Protocol):
    max_new_tokens: int  # enough for any sensible reply

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        """Draw distinct tasks. No task belongs to two splits."""

    def episode(self, task: Task) -> Episode: ...
