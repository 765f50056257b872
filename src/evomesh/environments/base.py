"""What the trainer needs from an environment of any kind: text or tool calls in, text and rewards out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from random import Random
from types import MappingProxyType
from typing import Any, Literal

from evomesh.errors import EvomeshError

Message = dict[str, Any]
Tool = dict[str, Any]  # in OpenAI's form
Action = str | dict[str, Any]  # a reply's text, or a call as `name` and `arguments`
Split = Literal["train", "validation", "test"]
Ending = Literal["done", "invalid_action", "unfinished", "horizon", "context_full", "error", "timeout"]
# Of an episode's error. An `unclear` one is the reply's if it recurs while other episodes finish.
Cause = Literal["reply", "outage", "unclear"]

SUCCESS = "task_success"
ONLY_SUCCESS: Mapping[str, float] = MappingProxyType({SUCCESS: 1.0})


def is_unjudged(ending: str | None, metadata: Mapping[str, Any]) -> bool:
    """The scorer got no answer, or the agent failed when its turns or its context ran out."""
    return ending == "unfinished" or bool(metadata.get("failed_at_limit"))


class Fault(EvomeshError):
    """The environment broke its contract, or its server gave an error. The model's reply may have caused that."""


class Outage(Fault):
    """Something is down, whatever the model replied."""


@dataclass(frozen=True)
class Task:
    id: str  # derived from the content, so that equal tasks have one id
    data: dict[str, Any]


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
    """One play of one task, used once."""

    tools: Sequence[Tool] = ()  # known after `reset`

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


class Gym(ABC):
    """A source of tasks and of their episodes."""

    max_new_tokens: int  # enough for any sensible reply
    reward_weights = ONLY_SUCCESS  # every part that it may report, with its weight unless a request sets another
    concurrency: int | None = None  # the most episodes at a time
    has_scorer = False  # a reply's text is its answer, so an unfinished reply is wrong without being scored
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


def function_tool(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def calling(calls: Sequence[dict[str, Any]], content: str = "") -> Message:
    """A reply that makes these calls, each given as `name` and `arguments`."""
    return said("assistant", content) | {"tool_calls": [{"type": "function", "function": call} for call in calls]}


def number_calls(reply: Message, earlier: Sequence[Message]) -> Message:
    """Give its calls ids that no earlier one has. Mistral's template insists on nine letters or digits."""
    made = sum(len(message.get("tool_calls", ())) for message in earlier)
    calls = [{"id": f"call{number:05}"} | call for number, call in enumerate(reply.get("tool_calls", ()), made)]
    return reply | {"tool_calls": calls} if calls else reply
