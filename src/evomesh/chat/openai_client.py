"""A client for a model on an outside, OpenAI-compatible server."""

import asyncio
from contextlib import suppress

import httpx2
from tenacity import RetryCallState, retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from evomesh.chat.messages import JsonObject, read_messages, without_empty_keys
from evomesh.chat.openai_responses import to_wire_format
from evomesh.chat.reasoning import separate
from evomesh.core.completions import CONTEXT_FULL, ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import Invalid
from evomesh.core.hosts import is_local_url
from evomesh.core.messages import text_of
from evomesh.core.model_servers import ModelServer
from evomesh.core.text import shorten, storable
from evomesh.core.validation import without_none

_MAX_ATTEMPTS = 5
_BACKOFF = wait_exponential(multiplier=0.5)  # 0.5, 1, 2 and 4 seconds
_MAX_RETRY_AFTER_SECONDS = 60.0
_TIMEOUT = httpx2.Timeout(600, connect=15)
# Ollama ignores the newer field. OpenAI's newer models refuse the older one, and say so.
_OLDER_LIMIT_FIELD = "max_tokens"
_NEWER_LIMIT_FIELD = "max_completion_tokens"
_CONTEXT_FULL_PHRASES = ("context length", "context_length", "context window", "context size", "prompt is too long")


class _RetryableError(Exception):
    def __init__(self, problem: str, retry_after: float | None = None) -> None:
        super().__init__(problem)
        self.retry_after = retry_after  # seconds, in place of the backoff


def _retry_delay(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, _RetryableError) and error.retry_after is not None:
        return error.retry_after
    return _BACKOFF(state)


class OpenAIClient:
    def __init__(self, name: str, server: ModelServer) -> None:
        self.name = name
        self._server = server
        self._slots = asyncio.Semaphore(server.concurrency)
        self._limit_field = _NEWER_LIMIT_FIELD if server.parameters.get(_NEWER_LIMIT_FIELD) else _OLDER_LIMIT_FIELD
        self._api_key = server.api_key.get_secret_value() if server.api_key else None
        self._http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_connections=server.concurrency),
            trust_env=not is_local_url(server.url),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def ask(self, request: ChatRequest, temperature: float, max_tokens: int | None) -> Completion:
        """Get one completion. The lower of `max_tokens` and the request's own limit applies."""
        limits = [limit for limit in (request.max_tokens, max_tokens) if limit]
        fields = request.parameters | {
            "model": self._server.model or self.name,
            "messages": [to_wire_format(message) for message in request.messages],
            "tools": request.tools or None,
            "stop": request.stop or None,
            "temperature": temperature,
        }
        try:
            async with self._slots:
                response = await self._post(fields, min(limits, default=None))
        except _RetryableError as error:  # of the last attempt
            raise self._server_error(str(error)) from None
        try:
            return self._read_completion(storable(response.json()))
        except (ValueError, LookupError, TypeError, AttributeError, Invalid) as error:
            raise self._server_error(f"answered with no chat completion: {self._error_text(response)}") from error

    @retry(
        retry=retry_if_exception_type(_RetryableError),
        stop=stop_after_attempt(_MAX_ATTEMPTS),
        wait=_retry_delay,
        reraise=True,
    )
    async def _post(self, fields: JsonObject, max_tokens: int | None) -> httpx2.Response:
        limit_field = self._limit_field  # a concurrent request may switch it
        body = fields | {limit_field: max_tokens} | self._server.parameters
        body = without_none(body)
        try:
            response = await self._http.post(f"{self._server.url}/chat/completions", json=body)
        except httpx2.HTTPError as error:
            raise _RetryableError(f"can't be reached ({type(error).__name__})") from error

        status = _effective_status(response)
        if status < 300:
            return response
        problem = f"answered with HTTP {status}: {self._error_text(response)}"
        if status < 500 and any(phrase in response.text.lower() for phrase in _CONTEXT_FULL_PHRASES):
            raise ChatRequestError(f"The model server {self.name} {problem}", code=CONTEXT_FULL, param="messages")
        if status == 400 and limit_field == _OLDER_LIMIT_FIELD and _NEWER_LIMIT_FIELD in response.text:
            self._limit_field = _NEWER_LIMIT_FIELD
            raise _RetryableError(problem, retry_after=0)
        if status >= 500 or status in (408, 429):
            raise _RetryableError(problem, _retry_after(response))
        raise self._server_error(problem, status=400)

    def _read_completion(self, body: JsonObject) -> Completion:
        choice = body["choices"][0]
        usage = body.get("usage") or {}
        (received,) = read_messages([choice["message"] | {"role": "assistant"}])
        message = without_empty_keys(received)
        calls = message.pop("tool_calls", [])
        if not all(isinstance(call["function"]["name"], str) for call in calls):
            raise TypeError("a tool call has no name")

        parts = separate(text_of(received.get("content")))
        message["content"] = parts.text
        if parts.reasoning and not message.get("reasoning_content"):  # a server without a reasoning parser
            message["reasoning_content"] = parts.reasoning
        # A server with a reasoning parser shows reasoning that never closed as reasoning and nothing else.
        only_reasoning = bool(message.get("reasoning_content")) and not received.get("content") and not calls

        finish_reason = choice.get("finish_reason") or "stop"
        cut_off = finish_reason == "length"
        if parts.unclosed:  # the server found the calls inside the reasoning
            calls = []
        elif cut_off:  # the last call may lack arguments, even if the server has made valid JSON of the rest
            calls = calls[:-1]
        if calls:
            message["tool_calls"] = calls
        elif finish_reason == "tool_calls":
            finish_reason = "stop"
        return Completion(
            message=message,
            finish_reason=finish_reason,
            prompt_tokens=usage.get("prompt_tokens") or 0,
            completion_tokens=usage.get("completion_tokens") or 0,
            model=self.name,
            cut_off=cut_off,
            unclosed=parts.unclosed or only_reasoning,
        )

    def _error_text(self, response: httpx2.Response) -> str:
        """The server's own message, shortened and without the API key."""
        text = error_message(response)
        if self._api_key:
            text = text.replace(self._api_key, "[key]")
        return shorten(storable(text), 500)

    def _server_error(self, problem: str, status: int = 502) -> ChatRequestError:
        return ChatRequestError(f"The model server {self.name} {problem}", status=status, code="model_server_error")


def error_message(response: httpx2.Response) -> str:
    """The message of an error in OpenAI's form, or else the whole body."""
    with suppress(ValueError, LookupError, TypeError):
        return str(response.json()["error"]["message"])
    return response.text


def _retry_after(response: httpx2.Response) -> float | None:
    try:
        seconds = float(response.headers["Retry-After"])
    except (KeyError, ValueError):
        return None
    return min(_MAX_RETRY_AFTER_SECONDS, max(0.0, seconds))


def _effective_status(response: httpx2.Response) -> int:
    """OpenRouter has sent its 200 before a provider fails, so the error's status is in the body."""
    if not response.is_success:
        return response.status_code
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        body = response.json()
        choice = (body.get("choices") or [{}])[0]
        error = body.get("error") or choice.get("error")
        if error or choice.get("finish_reason") == "error":
            code = error.get("code") if isinstance(error, dict) else None
            return code if isinstance(code, int) and 400 <= code < 600 else 502
    return response.status_code
