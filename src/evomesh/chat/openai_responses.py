"""Writing completions and errors in the form of OpenAI's chat completions, whole or as server-sent events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal, get_args
from uuid import uuid4

from pydantic import BaseModel, Field
from pydantic_core import to_json

from evomesh.chat.messages import JsonObject, text_or_json
from evomesh.core.completions import ChatError, ChatRequestError, Completion, Delta, TextField
from evomesh.core.messages import Message

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    502: "server_error",
    503: "server_error",
}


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
    episode_id: str | None = Field(
        default=None, exclude_if=lambda value: value is None, description="Only while the agent's calls are recorded."
    )


def to_wire_format(message: Message) -> Message:
    """In the API a call's arguments are JSON text, and a reply of calls alone has null content."""
    if not message.get("tool_calls"):
        return message
    calls = [call | {"function": _with_arguments_as_text(call["function"])} for call in message["tool_calls"]]
    return message | {"content": message.get("content") or None, "tool_calls": calls}


def error_body(error: ChatError) -> JsonObject:
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": error.model_dump(exclude={"status"}) | {"type": error_type}}


class ReplyWriter(ABC):
    """The body of one response: `whole`, or else any number of `delta` and then `finish` or `error`."""

    def __init__(self, id_prefix: str) -> None:
        self.id = f"{id_prefix}{uuid4().hex}"
        self.own_fields: dict[str, str] = {}  # beside OpenAI's
        self._has_begun = False
        self._sent: dict[tuple[int, TextField], str] = {}  # by choice and field

    @abstractmethod
    def whole(self, completions: Sequence[Completion]) -> bytes: ...

    def delta(self, choice: int, delta: Delta) -> Iterator[bytes]:
        """A delta is skipped if it is a repeat, or if one before it was lost."""
        sent = self._sent.get((choice, delta.field), "")
        if delta.start == len(sent):
            yield from self._begin_once(delta.model)
            self._sent[choice, delta.field] = sent + delta.text
            yield from self._text(choice, delta.field, delta.text)

    def finish(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        """What the deltas have not brought."""
        rests = [
            (choice, field, self._rest(choice, field, completion.message))
            for choice, completion in enumerate(completions)
            for field in get_args(TextField)
        ]
        yield from self._begin_once(completions[0].model)
        for choice, field, rest in rests:
            if rest:
                yield from self._text(choice, field, rest)
        yield from self._end(completions)

    @abstractmethod
    def error(self, error: ChatError) -> Iterator[bytes]: ...

    @abstractmethod
    def _begin(self, model: str) -> Iterator[bytes]: ...

    @abstractmethod
    def _text(self, choice: int, field: TextField, text: str) -> Iterator[bytes]: ...

    @abstractmethod
    def _end(self, completions: Sequence[Completion]) -> Iterator[bytes]: ...

    def _begin_once(self, model: str) -> Iterator[bytes]:
        if not self._has_begun:
            self._has_begun = True
            yield from self._begin(model)

    def _rest(self, choice: int, field: TextField, message: Message) -> str:
        text: str = message.get(field) or ""
        sent = self._sent.get((choice, field), "")
        for start in (sent, sent.lstrip()):  # the text before a call loses its leading space
            if text.startswith(start):
                return text.removeprefix(start)
        if sent.strip() in (message.get("reasoning_content") or ""):  # a closing mark came, with no opening
            return f"\n\n{text}"
        raise ChatRequestError("The reply was sampled again after a failure, and came out differently.", status=502)


class ChatWriter(ReplyWriter):
    def __init__(self, *, usage: bool) -> None:
        """`usage` says whether a stream ends with it."""
        super().__init__("chatcmpl-")
        self._with_usage = usage
        self._created = int(time.time())
        self._model = ""
        self._started_choices: set[int] = set()

    def whole(self, completions: Sequence[Completion]) -> bytes:
        choices = [
            Choice(index=index, message=to_wire_format(each.message), finish_reason=each.finish_reason, logprobs=None)
            for index, each in enumerate(completions)
        ]
        body = ChatCompletion(
            id=self.id,
            object="chat.completion",
            created=self._created,
            model=completions[0].model,
            choices=choices,
            usage=_usage(completions),
            **self.own_fields,
        )
        return to_json(body)

    def error(self, error: ChatError) -> Iterator[bytes]:
        yield b"data: %s\n\n" % to_json(error_body(error))

    def _begin(self, model: str) -> Iterator[bytes]:
        self._model = model
        yield from ()

    def _text(self, choice: int, field: TextField, text: str) -> Iterator[bytes]:
        return self._choice_chunk(choice, {field: text})

    def _end(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        for choice, completion in enumerate(completions):
            message = to_wire_format(completion.message)
            # An outside server may add fields of its own.
            for field in message.keys() - {"role", "tool_calls", *get_args(TextField)}:
                yield from self._choice_chunk(choice, {field: message[field]})
            if message.get("content") == "":
                yield from self._choice_chunk(choice, {"content": ""})
            for index, call in enumerate(message.get("tool_calls") or ()):
                yield from self._choice_chunk(choice, {"tool_calls": [{"index": index} | call]})
            yield from self._choice_chunk(choice, {}, completion.finish_reason)
        if self._with_usage:
            yield self._chunk(choices=[], usage=_usage(completions))
        yield b"data: [DONE]\n\n"

    def _choice_chunk(self, choice: int, delta: JsonObject, finish_reason: str | None = None) -> Iterator[bytes]:
        if choice not in self._started_choices:
            self._started_choices.add(choice)
            yield from self._choice_chunk(choice, {"role": "assistant"})
        yield self._chunk(choices=[{"index": choice, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: object) -> bytes:
        header = {"id": self.id, "object": "chat.completion.chunk", "created": self._created, "model": self._model}
        return b"data: %s\n\n" % to_json(header | self.own_fields | fields)


def _usage(completions: Sequence[Completion]) -> Usage:
    prompt_tokens = completions[0].prompt_tokens  # the choices share their prompt
    completion_tokens = sum(completion.completion_tokens for completion in completions)
    return Usage(
        prompt_tokens=prompt_tokens, completion_tokens=completion_tokens, total_tokens=prompt_tokens + completion_tokens
    )


def _with_arguments_as_text(function: JsonObject) -> JsonObject:
    return function | {"arguments": text_or_json(function.get("arguments", {}))}
