"""The public API for writing an environment. Changes here must be backward compatible."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

from evomesh.core.messages import Message
from evomesh.core.tasks import ONLY_SUCCESS, Action
from evomesh.envs.base import CALL_A_TOOL, Feedback

F = TypeVar("F", bound=Callable[..., Any])

TOOL_MARK = "_evomesh_tool"


@overload
def tool(method: F, /) -> F: ...
@overload
def tool() -> Callable[[F], F]: ...
def tool(method: Any = None, /) -> Any:
    """Let the model call this method. Its name, annotations and docstring describe it to the model.

    It returns its result, as text or anything that JSON can hold, or a `Feedback` to give a reward or end the episode.
    """
    if method is None:
        return tool
    function = getattr(method, "__func__", method)  # inside a staticmethod or a classmethod
    setattr(function, TOOL_MARK, True)
    return method


class Environment:
    """Write `tasks`, `reset`, and `step` or methods marked with `@tool`. Each episode gets an instance of its own."""

    max_new_tokens: int = 64
    reward_weights: Mapping[str, float] = ONLY_SUCCESS  # every reward part, with its default weight
    concurrency: int | None = None  # the most episodes at a time

    def tasks(self) -> Iterable[Any] | Mapping[str, Iterable[Any]]:
        """All tasks, as values that JSON can hold, and the same on every call.

        They are split by content. To split them yourself, return them under `train`, `test` and `validation`.
        """
        raise NotImplementedError("it has no `tasks` method")

    async def reset(self, task: Any) -> str | list[Message]:
        """Begin an episode, and return the prompt: a text, or chat messages."""
        raise NotImplementedError("it has no `reset` method")

    async def step(self, reply: str) -> Feedback:
        """Answer a reply that calls no tool. Its reasoning has been taken out."""
        return CALL_A_TOOL

    async def close(self) -> None:
        """Free what the episode holds. Called once, however it ended, and also after a `reset` that failed."""

    def solution(self, task: Any) -> Sequence[Action] | None:
        """The replies that solve a task, for a warm start and worked examples.

        A reply is a text, or a call such as `{"name": "search", "arguments": {"query": "Oslo"}}`.
        """
        return None
