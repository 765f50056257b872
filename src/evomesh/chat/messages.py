"""Chat messages and tools in OpenAI's form, with one spelling for what sources write in several."""

import json
from contextlib import suppress
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.messages import Message, is_text_part, text_of
from evomesh.core.text import storable


def read_messages(given: Any) -> list[Message]:
    """Tool calls get their arguments as objects, and reasoning goes under `reasoning_content`."""
    return [_message(message, f"messages.{index}") for index, message in enumerate(_objects(given, "messages"))]


def read_tools(given: Any) -> list[dict[str, Any]]:
    return [_wrapped(tool) for tool in _objects(given, "tools")]


def for_template(message: Message) -> Message:
    """Chat templates join strings, and take a key that is there for one that is set."""
    content = message.get("content")
    plain = not isinstance(content, list) or all(map(is_text_part, content))
    kept = {key: value for key, value in message.items() if value not in (None, [])}
    return kept | {"content": text_of(content) if plain else content}


def decoded(value: Any) -> Any:
    """Tables and APIs often hold JSON as a string. Any other string stays as it is."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and isinstance(inner := json.loads(value), dict | list):
            return storable(inner)
    return value


def _objects(given: Any, field: str) -> list[dict[str, Any]]:
    items = decoded(given) or []
    if isinstance(items, list):
        items = [decoded(item) for item in items]
        if all(isinstance(item, dict) for item in items):
            return items
    raise Invalid(f"{field}: must be a list of objects")


def _message(given: Message, field: str) -> Message:
    if not isinstance(given.get("role"), str) or not given["role"].strip():
        raise Invalid(f"{field}.role: required, such as user or assistant")
    message = given | {"role": given["role"].strip().lower()}
    if not isinstance(content := message.get("content"), str | list | None):
        message["content"] = json.dumps(content, ensure_ascii=False)  # a tool's result, as a rule
    if isinstance(message.get("reasoning"), str) and not message.get("reasoning_content"):
        message["reasoning_content"] = message.pop("reasoning")
    if isinstance(message.get("function_call"), dict) and not message.get("tool_calls"):  # the older API's form
        message["tool_calls"] = [message.pop("function_call")]
    if message.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in _objects(message["tool_calls"], f"{field}.tool_calls")]
    return message


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are no JSON object are the model's mistake, and are kept as it wrote them."""
    call = _wrapped(given)
    if not isinstance(function := call.get("function"), dict):
        return call
    written = function.get("arguments") or {}
    arguments = decoded(written)
    return call | {"function": function | {"arguments": arguments if isinstance(arguments, dict) else written}}


def _wrapped(given: dict[str, Any]) -> dict[str, Any]:
    """Older and newer APIs leave out the `function` level."""
    if "function" in given or "name" not in given or given.get("type", "function") != "function":
        return given
    outer = {key: given[key] for key in ("id",) if key in given} | {"type": "function"}
    return outer | {"function": {key: value for key, value in given.items() if key not in outer}}
