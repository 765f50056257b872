"""What the trainer needs from an environment of any kind: text or tool calls in, text and rewards out."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Any, Generic, TypeVar

from evomesh.core.messages import Message, Tool
from evomesh.core.tasks import ONLY_SUCCESS, Action, Split, Task
from evomesh.data.splits import TaskSplits

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Feedback:
    """An environment's answer to one action."""

    observation: str = ""
    _: KW_ONLY
    reward: float | Mapping[str, float] = 0.0  # a number is the part `task_success`
    done: bool = False
    success: bool | None = None  # by default: done, with `task_success` adding up to 1 or more
    understood: bool = True  # False when the reply was no valid action


CALL_A_TOOL = Feedback("Call one of the tools.", understood=False)


class Episode(ABC):
    """The environment's side of one play of one task. It is used once."""

    tools: Sequence[Tool] = ()  # known after `reset`
    response_format: dict[str, Any] | None = None  # in OpenAI's form, for every reply. Also known after `reset`

    @abstractmethod
    async def reset(self) -> list[Message]: ...

    @abstractmethod
    async def step(self, reply: str) -> Feedback:
        """Answer a reply that calls no tool. Its reasoning has been taken out."""

    async def call(self, name: str, arguments: dict[str, Any]) -> Feedback:
        """Answer a call to one of `tools`."""
        raise NotImplementedError

    async def close(self) -> None:  # noqa: B027 (most have nothing to free)
        """Called once, however the episode ended, and also after a `reset` that failed."""


class TaskSource(ABC):
    """A source of tasks and of their episodes."""

    max_new_tokens: int  # enough for any sensible reply
    reward_weights = ONLY_SUCCESS  # every part that it may report, with its weight unless a request sets another
    concurrency: int | None = None  # the most episodes at a time
    has_scorer = False  # a reply's text is its answer, so an unfinished reply is wrong without being scored
    has_foreign_prompts = False  # they were written for another model, so this one's chat template may refuse some
    is_instant = False  # its episodes wait for nothing, so a model may play many more of them in one batch

    @abstractmethod
    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        """Draw distinct tasks, or all if there are fewer. No task belongs to two splits."""

    def sizes(self) -> Mapping[Split, int] | None:
        """How many tasks each split has. None if it generates tasks without end."""
        return None

    @abstractmethod
    def episode(self, task: Task) -> Episode: ...

    def solution(self, task: Task) -> Sequence[Action] | None:
        """The actions that solve a task, if they are known."""
        return None

    async def open(self) -> None:  # noqa: B027 (most have nothing to connect to)
        """Called before all else, on the event loop that plays the episodes."""

    async def close(self) -> None:  # noqa: B027
        """Called last."""


class FiniteTaskSource(TaskSource, Generic[Key]):
    """A source with a fixed list of tasks. Its `splits` hold a key for each."""

    splits: TaskSplits[Key]

    @abstractmethod
    def task(self, key: Key, /) -> Task: ...

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        return [self.task(key) for key in self.splits.draw(split, count, rng)]

    def sizes(self) -> dict[Split, int]:
        return self.splits.sizes()
