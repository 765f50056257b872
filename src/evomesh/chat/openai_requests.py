"""Reading the body of `/v1/chat/completions`."""

from typing import Annotated, Any
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field

from evomesh.chat.messages import read_messages
from evomesh.core.completions import ChatRequest, ChatRequestError
from evomesh.core.errors import Invalid
from evomesh.core.text import storable
from evomesh.core.validation import validate

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OURS = {"model", "messages", "tools", "stream", "stream_options", "n", "stop", "max_tokens", "max_completion_tokens"}
_UNSUPPORTED = {
    "functions": "Use `tools`.",
    "logprobs": "The run's trajectories have the log-probabilities.",
    "audio": "The endpoint answers in text.",
}
_Count = Annotated[int, Field(ge=1)]


class _Open(BaseModel):
    """Frameworks send parameters of their own, so unknown ones pass."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class _Schema(_Open):
    properties: dict[str, dict[str, Any] | bool] = {}
    required: list[str] = []


class _Function(_Open):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: _Schema = _Schema()


class _Tool(_Open):
    function: _Function


class _Format(_Open):
    json_schema: dict[str, Any] | None = None


class _Streaming(_Open):
    include_usage: bool | None = None


class ChatRequestBody(_Open):
    model: str = ""
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[_Tool] = []
    stream: bool = False
    stream_options: _Streaming = _Streaming()
    n: int = Field(default=1, ge=1, le=16)
    stop: Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=16)] = []
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: float = Field(default=1, ge=0, le=2)
    seed: int | None = None
    response_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None


def _without_nulls(value: Any, path: tuple[str, ...]) -> Any:
    """At each level down the path. Deeper in a schema, null may be meant."""
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if item is not None}
    return kept | {key: _without_nulls(kept[key], path[1:]) for key in path[:1] if key in kept}


def _thinking(request: ChatRequestBody) -> bool | None:
    """None if the caller leaves it to the run."""
    enabled = request.chat_template_kwargs.get("enable_thinking")
    if enabled is not None:
        return bool(enabled)
    if request.reasoning_effort is not None:
        return request.reasoning_effort not in ("none", "minimal")
    return None


def read_request(body: dict[str, Any], *, again: bool) -> tuple[ChatRequestBody, list[ChatRequest]]:
    """The request, and a question for each of its choices."""
    given = {key: value for key, value in storable(body).items() if value is not None}
    for name, cure in _UNSUPPORTED.items():
        if given.get(name):
            raise ChatRequestError(f"`{name}` is not supported. {cure}", code="unsupported_parameter", param=name)
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if isinstance(given.get("tools"), list):
        given["tools"] = [_without_nulls(tool, ("function", "parameters")) for tool in given["tools"]]
    request, messages = validate(ChatRequestBody, given), read_messages(given.get("messages"))
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:
            raise Invalid(f"messages.{index}.role: must be one of {', '.join(_ROLES)}")
        for call in message.get("tool_calls") or ():
            if not (isinstance(call.get("function"), dict) and isinstance(call["function"].get("name"), str)):
                raise Invalid(f"messages.{index}.tool_calls: each needs a `function` with a `name`")
    question = ChatRequest(
        messages=messages,
        tools=given.get("tools", []),
        parameters={key: value for key, value in given.items() if key not in _OURS},
        stop=list(filter(None, request.stop)),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        thinking=_thinking(request),
        request=uuid4().hex,
        choices=request.n,
        again=again,
    )
    return request, [question.model_copy(update={"choice": choice}) for choice in range(request.n)]
