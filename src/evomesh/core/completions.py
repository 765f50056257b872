"""A chat request and its completion, for local and remote models alike."""

import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from evomesh.core.errors import EvomeshError
from evomesh.core.hashing import digest
from evomesh.core.messages import SYSTEM_ROLES, Message, Tool, text_message, text_of

HORIZON = "horizon_reached"
CONTEXT_FULL = "context_length_exceeded"
LIMITS = (HORIZON, CONTEXT_FULL)

TextField = Literal["reasoning_content", "content"]


class Delta(BaseModel):
    """More text of a reply that is being sampled."""

    model: str
    field: TextField
    start: int  # the length of the field's text before it, by which a lost delta shows
    text: str


class SamplingOptions(BaseModel):
    """How a served model samples. In a run they don't apply: the sampler would differ from the policy."""

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float = Field(default=1, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)  # 0 and -1 keep all tokens
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}


class ChatRequest(BaseModel):
    messages: list[Message]
    tools: list[Tool] = []
    parameters: dict[str, Any] = {}  # the rest of the request
    stop: list[str] = []
    max_tokens: int | None = None
    thinking: bool | None = None  # by default, as the run has it
    request: str = ""  # an id that all choices of one call share
    choices: int = 1
    choice: int = 0
    again: bool = False  # the client says that it is retrying
    on_delta: Callable[[Delta], None] | None = Field(default=None, exclude=True)  # called on the sampler's thread

    @property
    def reply_schema(self) -> dict[str, Any] | None:
        """The JSON schema that a reply's text must fit."""
        response_format = self.parameters.get("response_format") or {}
        if response_format.get("type") not in ("json_schema", "json_object"):
            return None
        return (response_format.get("json_schema") or {}).get("schema") or {"type": "object"}

    @property
    def forced_tools(self) -> list[Tool]:
        """The tools of which a reply must call one."""
        choice = self.parameters.get("tool_choice")
        if isinstance(choice, dict):
            return [tool for tool in self.tools if tool["function"]["name"] == choice["function"]["name"]]
        return self.tools if choice == "required" else []

    @property
    def callable_tools(self) -> list[Tool]:
        return [] if self.parameters.get("tool_choice") == "none" else self.forced_tools or self.tools

    @property
    def is_constrained(self) -> bool:
        return self.reply_schema is not None or bool(self.forced_tools)

    def digest(self) -> str:
        constraint = [self.reply_schema, self.forced_tools] if self.is_constrained else []
        return digest(self.messages, self.tools, self.stop, self.max_tokens, self.choice, *constraint)

    def with_system_prompt(self, system_prompt: str | None) -> "ChatRequest":
        """With the run's system prompt before the caller's, and the schema of its reply after."""
        response_format = self.parameters.get("response_format") or {}
        schema = (response_format.get("json_schema") or {}).get("schema")
        if not (system_prompt or schema):
            return self

        parts = [system_prompt]
        messages = self.messages
        if messages[0]["role"] in SYSTEM_ROLES:
            parts.append(text_of(messages[0].get("content")))
            messages = messages[1:]
        if schema:
            parts.append(f"Give your answer as JSON that fits this schema: {json.dumps(schema, ensure_ascii=False)}")
        system = text_message("system", "\n\n".join(filter(None, parts)))
        return self.model_copy(update={"messages": [system, *messages]})


class Completion(BaseModel):
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    model: str = ""
    cut_off: bool = False  # by the limit on tokens
    unclosed: bool = False  # its reasoning never closed
    turn: int = 0  # its number among the attempt's completions, from 0
    tokens: Any = Field(default=None, exclude=True)  # as sampled, if the model is ours
    sampled_ids: list[int] = []  # of a served call that is recorded
    logprobs: list[float] = []

    @property
    def unfinished(self) -> bool:
        return self.cut_off or self.unclosed

    def name_calls(self, salt: str) -> None:
        """Give its tool calls ids, unless they have some. Mistral's template insists on nine letters or digits."""
        for number, call in enumerate(self.message.get("tool_calls", ())):
            call["id"] = call.get("id") or f"c{digest(salt, number)[:8]}"


class ChatError(BaseModel):
    message: str
    status: Literal[400, 401, 403, 404, 429, 502, 503] = 400  # OpenAI's clients try again after the last three
    code: str | None = None
    param: str | None = None


class ChatRequestError(EvomeshError):
    def __init__(self, message: str, **more: Any) -> None:
        super().__init__(message)
        self.refusal = ChatError(message=message, **more)


ChatModel = Callable[[ChatRequest, str], Awaitable[Completion]]  # the second argument seeds its sampling
