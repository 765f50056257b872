"""Messages as Anthropic, ShareGPT, OpenTelemetry and OpenAI's Responses write them, in OpenAI's chat form."""

from typing import Any

from evomesh.chat.messages import ROLES, JsonObject, parse_if_json, read_messages, read_objects, text_or_json
from evomesh.chat.responses_requests import items_as_messages
from evomesh.core.completions import ChatRequestError
from evomesh.core.errors import Invalid
from evomesh.core.messages import Message, is_text_part, text_message, text_of
from evomesh.core.text import shorten
from evomesh.core.validation import without_none

_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "ipython": "tool",
    "environment": "tool",
}
# Parts that are kept as they are, though a text model can't be trained on them.
_OTHER_PARTS = (
    *("image", "image_url", "input_image", "audio", "input_audio", "video"),
    *("file", "input_file", "document", "uri", "blob", "refusal"),
)
_OTHER_NAMES_FOR_CONTENT = ("text", "value", "message")
_RESPONSES_ITEMS = ("function_call", "function_call_output", "reasoning")


def looks_like_messages(value: object) -> bool:
    items = parse_if_json(value)
    first = parse_if_json(items[0]) if isinstance(items, list) and items else None
    return isinstance(first, dict) and ("role" in first or "from" in first or first.get("type") in _RESPONSES_ITEMS)


def read_conversation(value: object, field: str) -> list[Message]:
    """Raises for anything in it that would otherwise be lost."""
    items = read_objects(value, field)
    if any(item.get("type") in _RESPONSES_ITEMS for item in items):
        try:
            return read_messages(items_as_messages(items, field))
        except ChatRequestError as error:
            raise Invalid(str(error)) from error
    messages = []
    for index, item in enumerate(items):
        messages += _translate(item, f"{field}.{index}")
    return read_messages(messages)


def _translate(item: JsonObject, field: str) -> list[Message]:
    if "from" in item and item.get("role") is None:
        item = _from_sharegpt(item, field)
    role = _role(item.get("role"), field)
    if item.get("parts") is not None and item.get("content") is None:
        parts = read_objects(item["parts"], f"{field}.parts")
        return _from_blocks(role, [_as_block(part, f"{field}.parts") for part in parts], f"{field}.parts")

    message = _with_calls_and_refusal(item) | {"role": role}
    content = message.get("content")
    if content is None and (role == "user" or any(message.get(key) for key in _OTHER_NAMES_FOR_CONTENT)):
        raise Invalid(f"{field}.content: required (the message has {shorten(', '.join(without_none(item)), 100)})")
    if not isinstance(content, list) or all(map(_is_openai_part, content)):
        return [message]
    if role == "tool":  # a result that happens to be a list
        return [message | {"content": text_or_json(content)}]
    *results, last = _from_blocks(role, content, f"{field}.content")
    return [*results, message | last]


def _with_calls_and_refusal(item: JsonObject) -> JsonObject:
    match item:
        case {"additional_kwargs": {"tool_calls": [_, *_] as calls}} if not item.get("tool_calls"):  # LangChain's
            return item | {"tool_calls": calls}
        case {"refusal": str(refusal)} if not item.get("content"):
            return item | {"content": refusal}
    return item


def _role(given: object, field: str) -> str:
    if not isinstance(given, str) or not given.strip():
        raise Invalid(f"{field}.role: required, such as user or assistant")
    name = given.strip().lower()
    role = _ROLE_ALIASES.get(name, name)
    if role not in ROLES:
        raise Invalid(f"{field}.role: {shorten(given, 40)!r} is unknown. Use system, user, assistant or tool")
    return role


def _is_openai_part(part: object) -> bool:
    return is_text_part(part) or (isinstance(part, dict) and part.get("type") in _OTHER_PARTS)


def _from_sharegpt(item: JsonObject, field: str) -> Message:
    if item["from"] != "function_call":
        others = {key: value for key, value in item.items() if key not in ("from", "value")}
        return others | {"role": item["from"], "content": item.get("value")}
    value = parse_if_json(item.get("value"))
    calls = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise Invalid(f"{field}.value: a function_call must be JSON with `name` and `arguments`")
    return text_message("assistant", "") | {"tool_calls": calls}


def _as_block(part: JsonObject, field: str) -> JsonObject:
    """OpenTelemetry's part as Anthropic's block, which holds the same."""
    match part:
        case {"type": "text", "content": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "reasoning" | "thinking", "content": str(text)}:
            return {"type": "thinking", "thinking": text}
        case {"type": "text"} if "text" not in part:
            raise Invalid(f"{field}: a text has no `content`. Have the program record the content of messages")
        case {"type": "tool_call"}:
            return part | {"type": "tool_use", "input": part.get("arguments")}
        case {"type": "tool_call_response"}:
            result = text_or_json(part.get("response", part.get("result", "")))
            return {"type": "tool_result", "tool_use_id": part.get("id"), "content": result}
    return part


def _from_blocks(role: str, blocks: list[Any], field: str) -> list[Message]:
    """Each tool's result becomes a message of its own, before whatever else the user says."""
    results: list[Message] = []
    parts: list[JsonObject] = []
    thoughts: list[str] = []
    calls: list[JsonObject] = []
    for index, block in enumerate(blocks):
        match block:
            case {"type": "tool_result"}:
                content = _content(block.get("content") or "")
                results.append({"role": "tool", "content": content} | _id("tool_call_id", block.get("tool_use_id")))
            case {"type": "tool_use", "name": str(name)} if role == "assistant":
                calls.append(_id("id", block.get("id")) | {"name": name, "arguments": block.get("input")})
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:  # it is encrypted
                pass
            case str(text):
                parts.append({"type": "text", "text": text})
            case _ if _is_openai_part(block):
                parts.append(block)
            case _:
                kind = block.get("type", ", ".join(block)) if isinstance(block, dict) else block
                raise Invalid(f"{field}.{index}: a part of the kind {shorten(str(kind), 60)!r} can't be read")

    message: Message = {"role": role, "content": _content(parts)}
    if thoughts:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return results if results and not (parts or thoughts or calls) else [*results, message]


def _id(key: str, value: object) -> JsonObject:
    return {key: value} if value else {}


def _content(content: Any) -> Any:
    """One text, if it is all text."""
    if not isinstance(content, list):
        return content
    if all(map(is_text_part, content)):
        return text_of(content)
    return content if all(map(_is_openai_part, content)) else text_or_json(content)
