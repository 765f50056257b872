"""Writing a completion in the form of `/v1/responses`, whole or as server-sent events."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal
from uuid import uuid4

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json

from evomesh.chat.messages import JsonObject
from evomesh.chat.openai_responses import ReplyWriter, to_wire_format
from evomesh.core.completions import ChatError, Completion, TextField
from evomesh.core.validation import without_none

# A response repeats these fields of its request.
_DEFAULTS: JsonObject = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class ResponseObject(BaseModel):
    """It also repeats the request's parameters. With `stream`, the response is server-sent events."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: JsonObject | None
    output: list[JsonObject]
    usage: JsonObject


@dataclass(frozen=True)
class _TextKind:
    id_prefix: str
    item: JsonObject
    part: JsonObject
    event_fields: JsonObject


_KINDS: dict[TextField, _TextKind] = {
    "reasoning_content": _TextKind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {}),
    "content": _TextKind(
        "msg",
        {"type": "message", "role": "assistant"},
        {"type": "output_text", "annotations": [], "logprobs": []},
        {"logprobs": []},
    ),
}


class ResponsesWriter(ReplyWriter):
    def __init__(self, request: JsonObject) -> None:
        super().__init__("resp_")
        given = without_none(request)
        self._response = {name: given.get(name, default) for name, default in _DEFAULTS.items()} | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._numbers = count()
        self._items: list[JsonObject] = []  # those that are done
        self._open_field: TextField | None = None
        self._open_id = ""
        self._open_text: list[str] = []

    def whole(self, completions: Sequence[Completion]) -> bytes:
        for _ in self.finish(completions):
            pass
        return to_json(ResponseObject.model_validate(self._response))

    def error(self, error: ChatError) -> Iterator[bytes]:
        details = {"code": error.code or "server_error", "message": error.message}
        yield self._event("error", param=error.param, error=details, **details)
        self._response |= {"status": "failed", "output": self._items, "error": details}
        yield self._event("response.failed", response=self._response)

    def _begin(self, model: str) -> Iterator[bytes]:
        self._response |= {"model": model, "status": "in_progress", "output": []} | self.own_fields
        yield self._event("response.created", response=self._response)
        yield self._event("response.in_progress", response=self._response)

    def _text(self, choice: int, field: TextField, text: str) -> Iterator[bytes]:
        kind = _KINDS[field]
        if self._open_field != field:
            yield from self._close_text("completed")
            self._open_field = field
            self._open_id = f"{kind.id_prefix}_{uuid4().hex}"
            self._open_text = []
            item = kind.item | {"id": self._open_id, "status": "in_progress", "content": []}
            yield self._event("response.output_item.added", output_index=len(self._items), item=item)
            yield self._part_event("response.content_part.added", part=kind.part | {"text": ""})
        if text:
            self._open_text.append(text)
            yield self._part_event(f"response.{kind.part['type']}.delta", delta=text, **kind.event_fields)

    def _end(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        (completion,) = completions
        status = "incomplete" if completion.cut_off else "completed"
        calls = to_wire_format(completion.message).get("tool_calls") or ()
        if not (calls or completion.message.get("content")):  # clients expect a message or a call
            yield from self._text(0, "content", "")
        yield from self._close_text(status)
        for call in calls:
            yield from self._call(call)

        self._response |= {"status": status, "output": self._items, "usage": _usage(completion)}
        if completion.cut_off:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(f"response.{status}", response=self._response)

    def _close_text(self, status: str) -> Iterator[bytes]:
        if self._open_field is None:
            return
        kind = _KINDS[self._open_field]
        text = "".join(self._open_text)
        part = kind.part | {"text": text}
        yield self._part_event(f"response.{kind.part['type']}.done", text=text, **kind.event_fields)
        yield self._part_event("response.content_part.done", part=part)
        self._open_field = None
        yield self._item_done(kind.item | {"id": self._open_id, "status": status, "content": [part]})

    def _call(self, call: JsonObject) -> Iterator[bytes]:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        item = {"type": "function_call", "id": f"fc_{uuid4().hex}", "call_id": call["id"], "name": name}
        place = {"output_index": len(self._items), "item_id": item["id"]}
        started = item | {"arguments": "", "status": "in_progress"}
        yield self._event("response.output_item.added", output_index=len(self._items), item=started)
        yield self._event("response.function_call_arguments.delta", delta=arguments, **place)
        yield self._event("response.function_call_arguments.done", name=name, arguments=arguments, **place)
        yield self._item_done(item | {"arguments": arguments, "status": "completed"})

    def _item_done(self, item: JsonObject) -> bytes:
        self._items.append(item)
        return self._event("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _part_event(self, kind: str, /, **fields: object) -> bytes:
        return self._event(kind, item_id=self._open_id, output_index=len(self._items), content_index=0, **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        data = {"type": kind, "sequence_number": next(self._numbers)} | fields
        return b"event: %s\ndata: %s\n\n" % (kind.encode(), to_json(data))


def _usage(completion: Completion) -> JsonObject:
    return {
        "input_tokens": completion.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": completion.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": completion.prompt_tokens + completion.completion_tokens,
    }
