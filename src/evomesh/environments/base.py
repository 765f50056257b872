"""What the trainer needs from an environment: text in, text and rewards out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    rewards: Mapping[str, float] = field(default_factory=dict)  # by part, before weighting
    done: bool = False
    success: bool = False
    understood: bool = True  # False when the reply was no valid action


class Episode(Protocol):
    """One play of one task, used once."""

    async def reset(self) -> list[Message]: ...

    async def step(self, reply: str) -> Feedback: ...


class Environment(Protocol):
    max_new_tokens: int  # enough for any sensible reply

    @property
    def reward_weights(self) -> Mapping[str, float]:
        """Every reward part that it may report, with its weight unless a request sets another."""

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        """Draw distinct tasks. No task belongs to two splits."""

    def episode(self, task: Task) -> Episode: ...
