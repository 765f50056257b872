"""Asking a model on someone else's server."""

import asyncio
from contextlib import suppress
from typing import Any

import httpx2

from evomesh.chat.messages import read_messages
from evomesh.chat.openai_responses import on_the_wire
from evomesh.chat.reasoning import separate
from evomesh.core.completions import CONTEXT_FULL, ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import Invalid
from evomesh.core.hosts import is_local_url
from evomesh.core.messages import text_of
from evomesh.core.model_servers import ModelServer
from evomesh.core.text import shorten, storable

_TRIES, _FIRST_PAUSE, _LONGEST_PAUSE = 5, 0.25, 60.0
_TIMEOUT = httpx2.Timeout(600, connect=15)
_NEWER_LIMIT = "max_completion_tokens"
_TOO_LONG = ("context length", "context_length", "context window", "context size", "prompt is too long")


class OpenAIClient:
    def __init__(self, name: str, server: ModelServer) -> None:
        self.name, self._server, self._seats = name, server, asyncio.Semaphore(server.concurrency)
        # Ollama ignores the newer name. OpenAI's newer models refuse the older, and say so.
        self._limit_name = _NEWER_LIMIT if server.parameters.get(_NEWER_LIMIT) else "max_tokens"
        self._key = server.api_key.get_secret_value() if server.api_key else None
        self._http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_connections=server.concurrency),
            trust_env=not is_local_url(server.url),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def ask(self, question: ChatRequest, temperature: float, most_tokens: int | None) -> Completion:
        limit = min(filter(None, (question.max_tokens, most_tokens)), default=None)
        ours = {
            "model": self._server.model or self.name,
            "messages": list(map(on_the_wire, question.messages)),
            "tools": question.tools or None,
            "stop": question.stop or None,
            "temperature": temperature,
        }
        async with self._seats:
            response = await self._post(question.parameters | ours, limit)
        try:
            return self._answer(storable(response.json()))
        except (ValueError, LookupError, TypeError, AttributeError, Invalid) as error:
            raise self._fault(f"answered with no chat completion: {self._words(response)}") from error

    async def _post(self, fields: dict[str, Any], limit: int | None) -> httpx2.Response:
        for number in range(1, _TRIES + 1):
            limit_name = self._limit_name
            body = fields | {limit_name: limit} | self._server.parameters
            body = {key: value for key, value in body.items() if value is not None}
            pause = _FIRST_PAUSE * 2**number
            try:
                response = await self._http.post(f"{self._server.url}/chat/completions", json=body)
            except httpx2.HTTPError as error:
                trouble = f"can't be reached ({type(error).__name__})"
            else:
                status = _status_of(response)
                if status < 300:
                    return response
                trouble = f"answered with HTTP {status}: {self._words(response)}"
                if status < 500 and any(words in response.text.lower() for words in _TOO_LONG):
                    raise ChatRequestError(
                        f"The model server {self.name} {trouble}", code=CONTEXT_FULL, param="messages"
                    )
                if status == 400 and limit_name != _NEWER_LIMIT and _NEWER_LIMIT in response.text:
                    self._limit_name = _NEWER_LIMIT
                    continue
                if status < 500 and status not in (408, 429):
                    raise self._fault(trouble, status=400)
                with suppress(KeyError, ValueError):
                    pause = min(_LONGEST_PAUSE, max(0.0, float(response.headers["Retry-After"])))
            if number < _TRIES:
                await asyncio.sleep(pause)
        raise self._fault(trouble)

    def _answer(self, document: Any) -> Completion:
        choice, usage = document["choices"][0], document.get("usage") or {}
        (given,) = read_messages([choice["message"] | {"role": "assistant"}])
        message = {key: value for key, value in given.items() if value not in (None, [])}
        calls = message.pop("tool_calls", [])
        if not all(isinstance(call["function"]["name"], str) for call in calls):
            raise TypeError

        parts = separate(text_of(given.get("content")))
        message["content"] = parts.text
        if parts.reasoning and not message.get("reasoning_content"):  # a server without a parser for it
            message["reasoning_content"] = parts.reasoning
        # A server with one shows reasoning that never closed as reasoning and nothing else.
        only_reasoning = bool(message.get("reasoning_content")) and not given.get("content") and not calls

        cut_off = choice.get("finish_reason") == "length"
        if parts.unclosed:  # the server found them inside the reasoning
            calls = []
        elif cut_off:  # the last may lack arguments, even if the server has made valid JSON of the rest
            calls = calls[:-1]
        finish_reason = choice.get("finish_reason") or "stop"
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

    def _words(self, response: httpx2.Response) -> str:
        text = response.text
        with suppress(ValueError, LookupError, TypeError):
            text = str(response.json()["error"]["message"])
        return shorten(storable(text.replace(self._key, "[key]") if self._key else text), 500)

    def _fault(self, trouble: str, status: int = 502) -> ChatRequestError:
        return ChatRequestError(f"The model server {self.name} {trouble}", status=status, code="model_server_error")


def _status_of(response: httpx2.Response) -> int:
    """OpenRouter has sent its 200 before a provider fails, so the error is in the body."""
    if response.is_success:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            document = response.json()
            choice = (document.get("choices") or [{}])[0]
            error = document.get("error") or choice.get("error")
            if error or choice.get("finish_reason") == "error":
                code = error.get("code") if isinstance(error, dict) else None
                return code if isinstance(code, int) and 400 <= code < 600 else 502
    return response.status_code
