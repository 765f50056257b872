"""Validating the body of a request to `/v1/chat/completions`."""

from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field

from evomesh.chat.messages import ROLES, JsonObject, read_messages
from evomesh.core.completions import ChatRequest, ChatRequestError, SamplingOptions
from evomesh.core.errors import Invalid
from evomesh.core.messages import Message
from evomesh.core.text import shorten, storable
from evomesh.core.validation import validate, without_none

# Every other field goes into a request's `parameters`.
_NOT_PASSED_ON = {
    "model",
    "messages",
    "tools",
    "stream",
    "stream_options",
    "n",
    "stop",
    "max_tokens",
    "max_completion_tokens",
}
_UNSUPPORTED = {
    "functions": "Use `tools`.",
    "logprobs": "The run's trajectories have the log-probabilities.",
    "audio": "The endpoint answers in text.",
}
# Those of a request's `parameters` that every model of ours honours, in a run too.
_HONOURED = {"response_format", "tool_choice", "parallel_tool_calls", "reasoning_effort"}
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"}  # they change no reply
# Values that ask for what happens anyway.
_NEUTRAL: JsonObject = {
    "top_p": 1,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "store": False,
    "modalities": ["text"],
    "truncation": "disabled",
    "verbosity": "medium",
}
_TokenCount = Annotated[int, Field(ge=1)]


class _OpenModel(BaseModel):
    """Frameworks send parameters of their own, so unknown ones pass."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class _Schema(_OpenModel):
    properties: dict[str, JsonObject | bool] = {}
    required: list[str] = []


class _Function(_OpenModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: _Schema = _Schema()


class _Tool(_OpenModel):
    function: _Function


class _JsonSchema(_OpenModel):
    content: JsonObject = Field(default={}, alias="schema")


class _ResponseFormat(_OpenModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _ToolName(_OpenModel):
    name: str


class _NamedTool(_OpenModel):
    function: _ToolName


class _StreamOptions(_OpenModel):
    include_usage: bool | None = None


class ChatRequestBody(_OpenModel):
    model: str = ""
    messages: list[JsonObject] = Field(min_length=1)
    tools: list[_Tool] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(default=1, ge=1, le=16)
    stop: Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=16)] = []
    max_tokens: _TokenCount | None = None
    max_completion_tokens: _TokenCount | None = None
    temperature: float = Field(default=1, ge=0, le=2)
    seed: int | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = Field(default=True, strict=True)
    response_format: _ResponseFormat | None = None
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: str | None = None


def read_request(body: JsonObject, *, again: bool) -> tuple[ChatRequestBody, list[ChatRequest]]:
    """The validated body, and one request for each of its `n` choices. `again` says that the client is retrying."""
    fields = _without_nulls(storable(body))
    for name, advice in _UNSUPPORTED.items():
        if fields.get(name):
            raise ChatRequestError(f"`{name}` is not supported. {advice}", code="unsupported_parameter", param=name)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if isinstance(fields.get("tools"), list):
        fields["tools"] = [_without_nulls(tool, "function", "parameters") for tool in fields["tools"]]

    validated = validate(ChatRequestBody, fields)
    messages = read_messages(fields.get("messages"))
    for index, message in enumerate(messages):
        _check_message(message, f"messages.{index}")
    request = ChatRequest(
        messages=messages,
        tools=fields.get("tools", []),
        parameters={key: value for key, value in fields.items() if key not in _NOT_PASSED_ON},
        stop=[stop for stop in validated.stop if stop],
        max_tokens=validated.max_completion_tokens or validated.max_tokens,
        thinking=_thinking(validated),
        request=uuid4().hex,
        choices=validated.n,
        again=again,
    )
    _check_constraint(validated, request)
    return validated, [request.model_copy(update={"choice": choice}) for choice in range(validated.n)]


def sampling_parameters(request: ChatRequest) -> set[str]:
    """The names of the parameters that ask for another way of sampling, or for something unknown."""
    names = set()
    for name, value in request.parameters.items():
        if name == "chat_template_kwargs":
            names |= {f"{name}.{key}" for key in value if key != "enable_thinking"}
        elif name not in _HONOURED | _LABELS and value != _NEUTRAL.get(name):
            names.add(name)
    return names


def read_sampling_options(request: ChatRequest) -> SamplingOptions:
    """For a served model, which refuses what it can't honour."""
    unknown = sorted(sampling_parameters(request) - {"seed", *SamplingOptions.model_fields})
    if unknown:
        names = shorten(", ".join(unknown), 300)
        message = f"The model can't honour these parameters, so leave them out: {names}."
        raise ChatRequestError(message, code="unsupported_parameter", param=shorten(unknown[0], 100))
    return validate(SamplingOptions, request.parameters)


def _check_constraint(body: ChatRequestBody, request: ChatRequest) -> None:
    if body.tool_choice not in ("auto", "none") and not request.forced_tools:
        raise ChatRequestError("`tool_choice` asks for a tool that is not in `tools`.", param="tool_choice")
    if body.response_format and body.response_format.type == "json_schema" and not body.response_format.json_schema:
        raise ChatRequestError("response_format.json_schema: required", param="response_format")


def _without_nulls(value: Any, *path: str) -> Any:
    """Drop an object's nulls, and those of each object down the path. Deeper in a schema, null may be meant."""
    if not isinstance(value, dict):
        return value
    kept = without_none(value)
    if path and path[0] in kept:
        kept[path[0]] = _without_nulls(kept[path[0]], *path[1:])
    return kept


def _check_message(message: Message, field: str) -> None:
    if message["role"] not in ROLES:
        raise Invalid(f"{field}.role: must be one of {', '.join(ROLES)}")
    for call in message.get("tool_calls") or ():
        function = call.get("function")
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise Invalid(f"{field}.tool_calls: each needs a `function` with a `name`")


def _thinking(body: ChatRequestBody) -> bool | None:
    """Whether the model is to reason. None if the caller leaves that to the run config."""
    enabled = body.chat_template_kwargs.get("enable_thinking")
    if enabled is not None:
        return bool(enabled)
    if body.reasoning_effort is not None:
        return body.reasoning_effort not in ("none", "minimal")
    return None
