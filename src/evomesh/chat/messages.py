"""Normalizing chat messages and tools to OpenAI's form, since datasets and APIs write them in several ways."""

import json
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.messages import SYSTEM_ROLES, Message, Tool, is_text_part, text_of
from evomesh.core.text import storable

JsonObject = dict[str, Any]
Call = JsonObject  # a tool call's `name` and `arguments`

ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")


def read_messages(value: object) -> list[Message]:
    """Validate and normalize messages: tool arguments become objects, and reasoning goes under `reasoning_content`."""
    messages = read_objects(value, "messages")
    return [_read_message(message, f"messages.{index}") for index, message in enumerate(messages)]


def read_tools(value: object) -> list[Tool]:
    return [_with_function_level(tool) for tool in read_objects(value, "tools")]


def for_template(message: Message) -> Message:
    """Join the text parts and drop empty keys: chat templates expect strings, and take any key for one that is set."""
    content = message.get("content")
    is_text = not isinstance(content, list) or all(map(is_text_part, content))
    return without_empty_keys(message) | {"content": text_of(content) if is_text else content}


def without_empty_keys(message: Message) -> Message:
    return {key: value for key, value in message.items() if value not in (None, [])}


def parse_if_json(value: Any) -> Any:
    """Parse a string that holds a JSON object or list, as tables and APIs often do. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
        return storable(parsed) if isinstance(parsed, dict | list) else value
    except (ValueError, RecursionError):
        return value


def text_or_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_objects(value: object, field: str) -> list[JsonObject]:
    items = parse_if_json(value) or []
    if isinstance(items, list):
        items = [parse_if_json(item) for item in items]
        if all(isinstance(item, dict) for item in items):
            return items
    raise Invalid(f"{field}: must be a list of objects")


def _read_message(raw: Message, field: str) -> Message:
    role = raw.get("role")
    if not isinstance(role, str) or not role.strip():
        raise Invalid(f"{field}.role: required, such as user or assistant")
    message = raw | {"role": role.strip().lower()}

    content = message.get("content")
    if not isinstance(content, str | list | None):  # usually a tool's result
        message["content"] = json.dumps(content, ensure_ascii=False)
    if isinstance(message.get("reasoning"), str) and not message.get("reasoning_content"):
        message["reasoning_content"] = message.pop("reasoning")
    if isinstance(message.get("function_call"), dict) and not message.get("tool_calls"):  # the older API's form
        message["tool_calls"] = [message.pop("function_call")]
    if message.get("tool_calls"):
        calls = read_objects(message["tool_calls"], f"{field}.tool_calls")
        message["tool_calls"] = [_read_tool_call(call) for call in calls]
    return message


def _read_tool_call(raw: JsonObject) -> JsonObject:
    call = _with_function_level(raw)
    function = call.get("function")
    if not isinstance(function, dict):
        return call
    written = function.get("arguments") or {}
    arguments = parse_if_json(written)
    if not isinstance(arguments, dict):  # the model's mistake, which is kept as the model wrote it
        arguments = written
    return call | {"function": function | {"arguments": arguments}}


def _with_function_level(item: JsonObject) -> JsonObject:
    """Nest a tool or a call under `function`, a level that older and newer APIs leave out."""
    is_flat_function = "function" not in item and "name" in item and item.get("type", "function") == "function"
    if not is_flat_function:
        return item
    function = {key: value for key, value in item.items() if key not in ("id", "type")}
    if "input_schema" in function:  # Anthropic's name
        function["parameters"] = function.pop("input_schema")
    outer = {"id": item["id"]} if "id" in item else {}
    return outer | {"type": "function", "function": function}
