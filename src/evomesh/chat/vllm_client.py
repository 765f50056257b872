"""A client for vLLM's own API: token ids in and out, and adapters that come and go."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from ssl import SSLContext
from typing import Self

import httpx2
from pydantic import BaseModel, ValidationError

from evomesh.chat.messages import JsonObject
from evomesh.chat.openai_client import error_message
from evomesh.core.errors import Invalid, NotFound, Unavailable
from evomesh.core.hosts import is_local_url
from evomesh.core.model_servers import VllmServer
from evomesh.core.text import shorten, storable

_TIMEOUT = httpx2.Timeout(600, connect=15)
# Or the model's generation config would decide these.
_FULL_DISTRIBUTION = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "watermarking": False}
_PROBE_SAMPLES = 3
_PROBE_TOKENS = 8
_LOADING_ADVICE = (
    "It needs --enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, a --max-lora-rank of at least the adapter's, "
    "and to see `folder` as `server_folder`."
)

Sample = list[tuple[int, float]]  # each token with its log-probability


class ListedModel(BaseModel):
    id: str
    root: str | None = None  # an adapter's folder
    parent: str | None = None  # an adapter's base model
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[ListedModel]


class _Logprobs(BaseModel):
    token_logprobs: list[float]


class _Choice(BaseModel):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = []
    error: JsonObject | None = None


class VllmClient:
    """It raises `Unavailable` for what a retry may fix, and `NotFound` for a model that the server lacks."""

    def __init__(self, http: httpx2.AsyncClient, server: VllmServer) -> None:
        self._http = http
        self._server = server

    @classmethod
    @asynccontextmanager
    async def connect(cls, server: VllmServer) -> AsyncIterator[Self]:
        async with httpx2.AsyncClient(
            base_url=server.url,
            headers={"Authorization": f"Bearer {server.api_key.get_secret_value()}"} if server.api_key else {},
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_connections=None),
            trust_env=not is_local_url(server.url),
            verify=_ssl_context(),
        ) as http:
            yield cls(http, server)

    async def models(self) -> list[ListedModel]:
        with _translating_errors():
            response = await self._http.get("/models")
            if response.status_code == 404:
                raise Invalid("The vLLM server has no route /models. Its `url` must end in /v1.")
            return _Models.model_validate_json(_checked(response).content).data

    async def load(self, name: str, subfolder: str) -> None:
        """Idempotent. Other weights must come from another folder, or the server would keep its cached prefixes."""
        body = {"lora_name": name, "lora_path": self._server.path_on_server(subfolder), "load_inplace": True}
        with _translating_errors():
            response = await self._http.post("/load_lora_adapter", json=body)
            if response.status_code == 500:  # which a server also answers once its engine has crashed
                health = await self._http.get(self._http.base_url.join("../health"))
                if health.is_server_error:
                    _checked(response)
        if response.status_code in (400, 404, 500):  # it has tried, and would fail again
            raise Invalid(f"The vLLM server can't load an adapter: {_error_text(response)} {_LOADING_ADVICE}")
        _checked(response)

    async def unload(self, name: str) -> None:
        with _translating_errors(), suppress(NotFound):
            _checked(await self._http.post("/unload_lora_adapter", json={"lora_name": name}))

    async def probe(self, model: str, prompt: list[int], temperature: float) -> list[Sample]:
        """A few short, seeded samples, one after another, so that the later ones read the cached prompt.

        `prompt_logprobs` would be simpler, but crashes a busy server that has adapters on a CPU.
        """
        options = {"temperature": temperature, "max_tokens": _PROBE_TOKENS, "ignore_eos": True, "stop_token_ids": []}
        samples = []
        for seed in range(_PROBE_SAMPLES):
            sample = [pair async for pair in self.generate(model, prompt, options | {"seed": seed})]
            if len(sample) < _PROBE_TOKENS:
                raise Unavailable("The vLLM server ended a reply early.")
            samples.append(sample)
        return samples

    async def generate(
        self, model: str, prompt: list[int], options: JsonObject
    ) -> AsyncGenerator[tuple[int, float], None]:
        """Each token with its log-probability. Closing the iterator stops the server's sampling."""
        tokens_out = {"logprobs": 0, "return_token_ids": True, "stream": True}
        body = {"model": model, "prompt": prompt} | tokens_out | _FULL_DISTRIBUTION | options
        with _translating_errors():
            async with self._http.stream("POST", "/completions", json=body) as response:
                if not response.is_success:
                    await response.aread()
                    _checked(response)
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        for pair in _tokens_in(_Completion.model_validate_json(line.removeprefix("data:"))):
                            yield pair


def _tokens_in(chunk: _Completion) -> Iterator[tuple[int, float]]:
    if chunk.error:
        raise Unavailable(f"The vLLM server failed in a reply: {shorten(str(chunk.error.get('message')), 300)}")
    for choice in chunk.choices:
        logprobs = choice.logprobs.token_logprobs if choice.logprobs else []
        if len(choice.token_ids or ()) != len(logprobs):
            raise Invalid("The vLLM server does not give token ids with their log-probabilities. Upgrade it.")
        yield from zip(choice.token_ids or (), logprobs, strict=True)


@cache
def _ssl_context() -> SSLContext:
    """Making one takes longer than a short request."""
    return httpx2.create_ssl_context()


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        raise Unavailable(f"The vLLM server can't be reached ({type(error).__name__}).") from error
    except ValidationError as error:
        raise Invalid("The vLLM server's answer can't be read. Check its `url`.") from error


def _checked(response: httpx2.Response) -> httpx2.Response:
    status = response.status_code
    if response.is_success:
        return response
    message = f"The vLLM server answered with HTTP {status}: {_error_text(response)}"
    if status >= 500 or status in (408, 429):
        raise Unavailable(message)
    raise NotFound(message) if status == 404 else Invalid(message)


def _error_text(response: httpx2.Response) -> str:
    return shorten(storable(error_message(response)), 500)
