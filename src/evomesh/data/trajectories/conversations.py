"""An agent's calls to the model, as conversations. A call that rewrites or branches its history opens a new one."""

from collections.abc import Iterable

from evomesh.core.hashing import digest
from evomesh.core.messages import Message, Tool, text_of
from evomesh.data.trajectories.trajectory import Branch


def group_into_branches(calls: Iterable[tuple[list[Message], list[Tool], Message]]) -> list[Branch]:
    """Each call is its messages, its tools and its reply, and ends up in exactly one branch."""
    branches: list[Branch] = []
    for turn, (messages, tools, reply) in enumerate(calls):
        continued = (branch for branch in reversed(branches) if _continues(branch, messages, tools))
        branch = next(continued, None)
        if branch is None:
            branch = Branch(tools=tools, messages=[], prompt_length=len(messages), turns=[])
            branches.append(branch)
        # Earlier replies stay as the model gave them: agents send them back without their reasoning.
        new_messages = messages[len(branch.messages) :]
        branch.messages += [*new_messages, reply]
        branch.turns.append(turn)
    return branches


def _continues(branch: Branch, messages: list[Message], tools: list[Tool]) -> bool:
    new_messages = messages[len(branch.messages) :]
    if branch.tools != tools or not new_messages:
        return False
    if any(message["role"] == "assistant" for message in new_messages):
        return False
    history = zip(branch.messages, messages, strict=False)
    return all(_comparable(stored) == _comparable(sent) for stored, sent in history)


def reply_digest(reply: Message) -> str:
    """Equal for replies that say the same, and make the same calls."""
    return digest(_comparable(reply))


def _comparable(message: Message) -> tuple[object, object]:
    """The parts of a message that stay the same when an agent sends it back."""
    if message["role"] != "assistant":
        return message["role"], message.get("content")
    functions = [call.get("function") or {"arguments": call} for call in message.get("tool_calls") or ()]
    calls = [(function.get("name"), function.get("arguments")) for function in functions]
    return text_of(message.get("content")).strip(), calls
