"""Translating the body of a request to `/v1/responses` into that of a chat completion. No state is kept."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from evomesh.chat.messages import JsonObject
from evomesh.core.completions import ChatRequestError
from evomesh.core.errors import Invalid
from evomesh.core.messages import Message, text_message
from evomesh.core.text import shorten
from evomesh.core.validation import validate, without_none

_SEND_HISTORY = "Responses are not stored, so send the whole conversation as `input`."
_UNSUPPORTED = {
    "previous_response_id": _SEND_HISTORY,
    "conversation": _SEND_HISTORY,
    "background": "Wait for the response, or stream it.",
    "prompt": "Send the prompt's text as `instructions`.",
    "top_logprobs": "The run's trajectories have the log-probabilities.",
}
_LOGPROBS = "message.output_text.logprobs"


class _OpenModel(BaseModel):
    model_config = ConfigDict(extra="allow")


class _Text(_OpenModel):
    format: JsonObject | None = None
    verbosity: str | None = None


class _Reasoning(_OpenModel):
    effort: str | None = None


class ResponsesBody(_OpenModel):
    """Other fields mean the same as in a chat completion."""

    input: str | Annotated[list[JsonObject], Field(min_length=1)]
    instructions: str | None = None
    tools: list[JsonObject] = []
    tool_choice: Literal["auto", "none", "required"] | JsonObject | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: int | None = Field(default=None, ge=1)
    include: list[str] = []


class _Message(_OpenModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[JsonObject]


class _FunctionCall(_OpenModel):
    call_id: str
    name: str
    arguments: str = ""


class _FunctionOutput(_OpenModel):
    call_id: str
    output: str | list[JsonObject]


class _TextPart(_OpenModel):
    text: str


class _ReasoningItem(_OpenModel):
    content: list[_TextPart] = []
    summary: list[_TextPart] = []


def as_chat_body(document: JsonObject) -> JsonObject:
    fields = without_none(document)
    for name, advice in _UNSUPPORTED.items():
        if fields.get(name):
            raise _unsupported(name, f"`{name}` is not supported. {advice}")
    body = validate(ResponsesBody, fields)
    if _LOGPROBS in body.include:
        raise _unsupported("include", f"`{_LOGPROBS}` is not supported. {_UNSUPPORTED['top_logprobs']}")

    messages = [text_message("system", body.instructions)] if body.instructions else []
    items = [text_message("user", body.input)] if isinstance(body.input, str) else body.input
    messages += items_as_messages(items, "input")
    translated = {
        "messages": messages,
        "tools": [_tool(tool, f"tools.{index}") for index, tool in enumerate(body.tools)],
        "tool_choice": _tool_choice(body.tool_choice),
        "response_format": _response_format(body.text.format),
        "verbosity": body.text.verbosity,
        "reasoning_effort": body.reasoning.effort,
        "max_completion_tokens": body.max_output_tokens,
        "n": 1,
    }
    others = {name: value for name, value in (body.model_extra or {}).items() if name not in _UNSUPPORTED}
    return others | without_none(translated)


def items_as_messages(items: list[JsonObject], field: str) -> list[Message]:
    messages: list[Message] = []
    for index, item in enumerate(items):
        _add_item(messages, without_none(item), f"{field}.{index}")
    return messages


def _add_item(messages: list[Message], item: JsonObject, field: str) -> None:
    """The reasoning, the text and the calls of one reply are items of their own, and become one message again."""
    kind = item.get("type", "message")
    if kind == "message":
        message = validate(_Message, item, field)
        content = _content(message.content, f"{field}.content")
        if message.role == "assistant":
            _open_reply(messages, unless_it_has=("content",))["content"] = content
        else:
            messages.append({"role": message.role, "content": content})
    elif kind == "reasoning":
        reasoning = validate(_ReasoningItem, item, field)
        text = "\n\n".join(part.text for part in reasoning.content or reasoning.summary)
        if text:
            _open_reply(messages, unless_it_has=("reasoning_content", "content", "tool_calls"))["reasoning_content"] = (
                text
            )
    elif kind == "function_call":
        call = validate(_FunctionCall, item, field)
        function = {"name": call.name, "arguments": call.arguments}
        calls = _open_reply(messages, unless_it_has=()).setdefault("tool_calls", [])
        calls.append({"id": call.call_id, "type": "function", "function": function})
    elif kind == "function_call_output":
        result = validate(_FunctionOutput, item, field)
        content = _content(result.output, f"{field}.output")
        messages.append({"role": "tool", "tool_call_id": result.call_id, "content": content})
    elif kind == "item_reference":
        raise _unsupported("input", f"{field}: an `item_reference` is not supported. {_SEND_HISTORY}")
    else:
        raise _unsupported("input", f"{field}: items of type {shorten(str(kind), 60)!r} are not supported.")


def _open_reply(messages: list[Message], unless_it_has: tuple[str, ...]) -> Message:
    """The reply that the messages end with, or else a new one."""
    if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
        messages.append(text_message("assistant", ""))
    return messages[-1]


def _content(content: str | list[JsonObject], field: str) -> str | list[JsonObject]:
    if isinstance(content, str):
        return content
    parts = [_part(part, f"{field}.{index}") for index, part in enumerate(content)]
    return "\n".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def _part(part: JsonObject, field: str) -> JsonObject:
    kind = part.get("type")
    if kind in ("input_text", "output_text", "text"):
        return {"type": "text", "text": validate(_TextPart, part, field).text}
    if kind == "input_image" and part.get("image_url"):  # an outside server may read it
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    message = f"{field}: parts of type {shorten(str(kind), 60)!r} are not supported."
    raise ChatRequestError(message, code="unsupported_content", param="input")


def _tool(tool: JsonObject, field: str) -> JsonObject:
    if tool.get("type") != "function":
        raise _unsupported("tools", f"{field}: only tools of type `function` are supported.")
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "function" or not isinstance(choice.get("name"), str):
        raise Invalid("tool_choice: must be auto, none, required, or an object with type `function` and a `name`")
    return {"type": "function", "function": {"name": choice["name"]}}


def _response_format(text_format: JsonObject | None) -> JsonObject | None:
    if text_format and text_format.get("type") == "json_schema":
        json_schema = {key: value for key, value in text_format.items() if key != "type"}
        return {"type": "json_schema", "json_schema": json_schema}
    return text_format


def _unsupported(param: str, message: str) -> ChatRequestError:
    return ChatRequestError(message, code="unsupported_parameter", param=param)
