"""Chat messages and tools, in OpenAI's form."""

from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")


def function_tool(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def text_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def tool_call_message(calls: Sequence[dict[str, Any]], content: str = "") -> Message:
    """A reply that makes these calls, each given as `name` and `arguments`."""
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return text_message("assistant", content) | {"tool_calls": tool_calls}


def number_calls(reply: Message, earlier: Sequence[Message]) -> Message:
    """Give the reply's tool calls unique ids. Mistral's template insists on nine letters or digits."""
    earlier_calls = sum(len(message.get("tool_calls", ())) for message in earlier)
    calls = [
        {"id": f"call{number:05}"} | call for number, call in enumerate(reply.get("tool_calls", ()), earlier_calls)
    ]
    return reply | {"tool_calls": calls} if calls else reply


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if is_text_part(part))
    return content or ""


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
