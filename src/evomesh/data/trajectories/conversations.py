"""An agent's calls to the model, as conversations. A call that rewrites or branches its history opens a new one."""

from collections.abc import Iterable
from typing import Any

from evomesh.core.messages import Message, Tool, text_of
from evomesh.data.trajectories.trajectory import Branch


def threads(calls: Iterable[tuple[list[Message], list[Tool], Message]]) -> list[Branch]:
    """Each call is its messages, its tools and its reply, and ends up in exactly one."""
    found: list[Branch] = []
    for turn, (messages, tools, reply) in enumerate(calls):
        thread = next((one for one in reversed(found) if one.tools == tools and _goes_on(one.messages, messages)), None)
        if thread is None:
            found.append(thread := Branch(tools=tools, messages=[], prompt_length=len(messages), turns=[]))
        # The replies stay as the model gave them: agents send them back without their reasoning.
        thread.messages += [*messages[len(thread.messages) :], reply]
        thread.turns.append(turn)
    return found


def _goes_on(before: list[Message], messages: list[Message]) -> bool:
    added = messages[len(before) :]
    return (
        bool(added)
        and all(message["role"] != "assistant" for message in added)
        and all(_gist(one) == _gist(other) for one, other in zip(before, messages, strict=False))
    )


def _gist(message: Message) -> Any:
    if message["role"] != "assistant":
        return message["role"], message.get("content")
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return text_of(message.get("content")).strip(), [(one["name"], one.get("arguments")) for one in functions]
