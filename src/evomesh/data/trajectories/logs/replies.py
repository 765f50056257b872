"""A reply that is logged beside its prompt: as a text, as messages, or as the response of an API."""

from evomesh.chat.messages import parse_if_json, read_objects, text_or_json
from evomesh.core.errors import Invalid
from evomesh.core.messages import Message, text_message, text_of
from evomesh.data.formats import Row
from evomesh.data.trajectories.logs.dialects import looks_like_messages, read_conversation

_ENVELOPE_KEYS = ("error", "choices", "candidates", "usage", "done", "body", "messages")


def opened(value: object, field: str) -> object:
    """A text that holds an API's response, or the model's messages, as JSON. Other JSON is the reply's own text."""
    parsed = parse_if_json(value)
    match parsed:
        case [{"role": "assistant"} | {"type": "function_call" | "reasoning"} | {"type": "text", "text": _}, *_]:
            return parsed
        case {"role": "assistant"} | {"choices": [{"message": dict()}, *_]} | {"output": [{"type": _}, *_]}:
            return parsed
        case dict() if field == "response" and not parsed.keys().isdisjoint(_ENVELOPE_KEYS):
            return parsed
    return value


def error_in(response: object) -> str | None:
    match response:
        case {"error": error} | {"body": {"error": error}} if error:
            return text_or_json(error)
    return None


def replies_in(value: object, field: str) -> list[list[Message]]:
    """The messages of each choice. Empty if the value is no reply."""
    match value:
        case str(text):
            return [[text_message("assistant", text)]]
        case {"body": dict(body)}:  # a batch's result
            return replies_in(body, f"{field}.body")
        case {"choices": [{"message": _}, *_] as choices} | ([{"message": _}, *_] as choices):
            return [read_conversation([choice.get("message")], field) for choice in read_objects(choices, field)]
        case {"output": list(items)} | {"messages": list(items)} | list(items) if looks_like_messages(items):
            return [read_conversation(items, field)]
        case {"message": {"role": "assistant"} as message} | ({"role": "assistant"} | {"from": _} as message):
            return [read_conversation([message], field)]
        case [{"type": "text" | "thinking" | "tool_use"}, *_]:
            return [read_conversation([{"role": "assistant", "content": value}], field)]
    return []


def continued(prompt: list[Message], reply: list[Message]) -> Row:
    """Earlier replies in the prompt may be another's, and a rating is not about them."""
    if reply[: len(prompt)] == prompt:
        reply = reply[len(prompt) :]
    elif prompt[-1]["role"] == "assistant":
        *prompt, start = prompt
        reply = [_after_prefill(start, reply[0]), *reply[1:]]
    return {"messages": [*prompt, *reply], "prompt_length": len(prompt)}


def _after_prefill(start: Message, reply: Message) -> Message:
    begun = text_of(start.get("content"))
    text = text_of(reply.get("content"))
    if begun == text:  # the conversation had its reply already
        return start
    if start.get("tool_calls") or reply["role"] != "assistant":
        raise Invalid("the prompt ends with a reply, and there is another beside it")
    return reply | {"content": begun + text}
