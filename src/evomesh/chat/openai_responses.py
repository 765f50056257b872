"""Writing answers and errors as OpenAI does."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any
from uuid import uuid4

from pydantic_core import to_json

from evomesh.core.completions import ChatError, Completion
from evomesh.core.messages import Message

_KINDS = {401: "authentication_error", 403: "permission_error", 502: "server_error", 503: "server_error"}


def on_the_wire(message: Message) -> Message:
    """There a call's arguments are JSON text, and a reply of calls alone has no content."""
    if not message.get("tool_calls"):
        return message
    calls = [call | {"function": _with_text(call["function"])} for call in message["tool_calls"]]
    return message | {"content": message.get("content") or None, "tool_calls": calls}


def completion(answers: Sequence[Completion]) -> dict[str, Any]:
    choices = [
        {"index": index, "message": on_the_wire(one.message), "finish_reason": one.finish_reason, "logprobs": None}
        for index, one in enumerate(answers)
    ]
    return _head(answers, "chat.completion") | {"choices": choices, "usage": _usage(answers)}


def events(answers: Sequence[Completion], *, usage: bool) -> Iterator[bytes]:
    """The same, as server-sent events."""
    head = _head(answers, "chat.completion.chunk")
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": index, "delta": delta, "finish_reason": None if delta else answer.finish_reason}]}
        for index, answer in enumerate(answers)
        for delta in (*_deltas(on_the_wire(answer.message)), {})
    ]
    for chunk in [*chunks, *([{"choices": [], "usage": _usage(answers)}] if usage else [])]:
        yield b"data: %s\n\n" % to_json(head | chunk)
    yield b"data: [DONE]\n\n"


def error_body(refusal: ChatError) -> dict[str, Any]:
    kind = _KINDS.get(refusal.status, "invalid_request_error")
    return {"error": refusal.model_dump(exclude={"status"}) | {"type": kind}}


def _deltas(message: Message) -> Iterator[dict[str, Any]]:
    yield {"role": "assistant"}
    for part in sorted(message.keys() - {"role", "tool_calls"}, key=lambda part: part == "content"):
        if message[part] is not None:
            yield {part: message[part]}
    for index, call in enumerate(message.get("tool_calls") or ()):
        yield {"tool_calls": [{"index": index} | call]}


def _with_text(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments", {})
    return function | {
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    }


def _head(answers: Sequence[Completion], kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid4().hex}", "object": kind, "created": int(time.time()), "model": answers[0].model}


def _usage(answers: Sequence[Completion]) -> dict[str, int]:
    prompt, written = answers[0].prompt_tokens, sum(answer.completion_tokens for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
