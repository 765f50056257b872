"""Writing completions and errors in the form of OpenAI's API."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal
from uuid import uuid4

from pydantic import BaseModel
from pydantic_core import to_json

from evomesh.chat.messages import JsonObject, text_or_json
from evomesh.core.completions import ChatError, Completion
from evomesh.core.messages import Message

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 502: "server_error", 503: "server_error"}


class Choice(BaseModel):
    index: int
    message: Message
    finish_reason: str
    logprobs: None


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ChatCompletion(BaseModel):
    """With `stream`, the response is server-sent events with its chunks."""

    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: Usage


def to_wire_format(message: Message) -> Message:
    """In the API a call's arguments are JSON text, and a reply of calls alone has null content."""
    if not message.get("tool_calls"):
        return message
    calls = [call | {"function": _with_arguments_as_text(call["function"])} for call in message["tool_calls"]]
    return message | {"content": message.get("content") or None, "tool_calls": calls}


def chat_completion(completions: Sequence[Completion]) -> ChatCompletion:
    """The body of a response, with one choice for each completion."""
    choices = [
        Choice(index=index, message=to_wire_format(choice.message), finish_reason=choice.finish_reason, logprobs=None)
        for index, choice in enumerate(completions)
    ]
    prompt_tokens = completions[0].prompt_tokens  # the choices share their prompt
    completion_tokens = sum(choice.completion_tokens for choice in completions)
    usage = Usage(
        prompt_tokens=prompt_tokens, completion_tokens=completion_tokens, total_tokens=prompt_tokens + completion_tokens
    )
    return ChatCompletion(
        id=f"chatcmpl-{uuid4().hex}",
        object="chat.completion",
        created=int(time.time()),
        model=completions[0].model,
        choices=choices,
        usage=usage,
    )


def stream_events(whole: ChatCompletion, *, usage: bool) -> Iterator[bytes]:
    """The body of a streamed response, as server-sent events."""
    header = {"id": whole.id, "object": "chat.completion.chunk", "created": whole.created, "model": whole.model}

    def event(**fields: object) -> bytes:
        return b"data: %s\n\n" % to_json(header | fields)

    for choice in whole.choices:
        for delta in _deltas(choice.message):
            yield event(choices=[{"index": choice.index, "delta": delta, "finish_reason": None}])
        yield event(choices=[{"index": choice.index, "delta": {}, "finish_reason": choice.finish_reason}])
    if usage:
        yield event(choices=[], usage=whole.usage)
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
