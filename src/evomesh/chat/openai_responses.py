"""Writing completions and errors in the form of OpenAI's API."""

import time
from collections.abc import Iterator, Sequence
from typing import TypedDict
from uuid import uuid4

from pydantic_core import to_json

from evomesh.chat.messages import JsonObject, text_or_json
from evomesh.core.completions import ChatError, Completion
from evomesh.core.messages import Message

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 502: "server_error", 503: "server_error"}


class _Header(TypedDict):
    id: str
    object: str
    created: int
    model: str


class _Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


def to_wire_format(message: Message) -> Message:
    """In the API a call's arguments are JSON text, and a reply of calls alone has null content."""
    if not message.get("tool_calls"):
        return message
    calls = [call | {"function": _with_arguments_as_text(call["function"])} for call in message["tool_calls"]]
    return message | {"content": message.get("content") or None, "tool_calls": calls}


def completion_body(completions: Sequence[Completion]) -> JsonObject:
    """The body of a response, with one choice for each completion."""
    choices = [
        {
            "index": index,
            "message": to_wire_format(choice.message),
            "finish_reason": choice.finish_reason,
            "logprobs": None,
        }
        for index, choice in enumerate(completions)
    ]
    return {**_header(completions, "chat.completion"), "choices": choices, "usage": _usage(completions)}


def stream_events(completions: Sequence[Completion], *, usage: bool) -> Iterator[bytes]:
    """The body of a streamed response, as server-sent events."""
    header = _header(completions, "chat.completion.chunk")

    def event(**fields: object) -> bytes:
        return b"data: %s\n\n" % to_json({**header, **fields})

    for index, choice in enumerate(completions):
        for delta in _deltas(to_wire_format(choice.message)):
            yield event(choices=[{"index": index, "delta": delta, "finish_reason": None}])
        yield event(choices=[{"index": index, "delta": {}, "finish_reason": choice.finish_reason}])
    if usage:
        yield event(choices=[], usage=_usage(completions))
    yield b"data: [DONE]\n\n"


def error_body(error: ChatError) -> JsonObject:
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": error.model_dump(exclude={"status"}) | {"type": error_type}}


def _deltas(message: Message) -> Iterator[JsonObject]:
    """The role, then the reasoning and any other field, then the content, then each tool call."""
    yield {"role": "assistant"}
    before_content = message.keys() - {"role", "content", "tool_calls"}
    for field in (*before_content, "content"):
        if message.get(field) is not None:
            yield {field: message[field]}
    for index, call in enumerate(message.get("tool_calls") or ()):
        yield {"tool_calls": [{"index": index} | call]}


def _with_arguments_as_text(function: JsonObject) -> JsonObject:
    return function | {"arguments": text_or_json(function.get("arguments", {}))}


def _header(completions: Sequence[Completion], kind: str) -> _Header:
    return _Header(id=f"chatcmpl-{uuid4().hex}", object=kind, created=int(time.time()), model=completions[0].model)


def _usage(completions: Sequence[Completion]) -> _Usage:
    prompt_tokens = completions[0].prompt_tokens  # the choices share their prompt
    completion_tokens = sum(choice.completion_tokens for choice in completions)
    return _Usage(
        prompt_tokens=prompt_tokens, completion_tokens=completion_tokens, total_tokens=prompt_tokens + completion_tokens
    )
