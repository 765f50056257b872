"""One HTTP request to a model, in either of OpenAI's protocols: reading it, and answering it whole or as a stream."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, Self

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from evomesh.chat.messages import JsonObject
from evomesh.chat.openai_requests import ChatRequestBody, read_request
from evomesh.chat.openai_responses import ChatCompletion, ChatWriter, ReplyWriter
from evomesh.chat.responses_requests import ResponsesBody, as_chat_body
from evomesh.chat.responses_writer import ResponseObject, ResponsesWriter
from evomesh.core.completions import Completion, Delta
from evomesh.core.errors import EvomeshError, Invalid
from evomesh.core.text import storable
from evomesh.infra.service.bodies import openapi_body
from rl_coordinator.api.openai_replies import as_chat_error, read_json

_CLIENT_CLOSED_REQUEST = 499
_RESPONSES = "/responses"

Answering = asyncio.Task[list[Completion]]


def add_model_routes(routes: APIRouter, endpoint: Callable[..., Awaitable[Response]]) -> None:
    """The endpoint reads its request with `ModelCall.read`."""
    routes.post("/chat/completions", response_model=ChatCompletion, openapi_extra=openapi_body(ChatRequestBody))(
        endpoint
    )
    routes.post(_RESPONSES, response_model=ResponseObject, openapi_extra=openapi_body(ResponsesBody))(endpoint)


class ModelCall:
    def __init__(self, request: Request, document: JsonObject) -> None:
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        is_responses = request.url.path.endswith(_RESPONSES)
        self.body, self.choices = read_request(as_chat_body(document) if is_responses else document, again=is_retry)
        with_usage = bool(self.body.stream_options.include_usage)
        self._writer: ReplyWriter = ResponsesWriter(document) if is_responses else ChatWriter(usage=with_usage)
        self.reply_id = self._writer.id
        self.own_fields = self._writer.own_fields  # of the reply, beside OpenAI's
        self.headers = request.headers
        self.has_streamed = False
        self._request = request
        self._events: list[bytes] = []
        self._has_news = asyncio.Event()
        if self.body.stream:
            for choice in self.choices:
                choice.on_delta = partial(self._on_delta, choice.choice)

    @classmethod
    async def read(cls, request: Request) -> Self:
        document = await read_json(request)
        if not isinstance(document, dict):
            raise Invalid("The body must be a JSON object.")
        return cls(request, storable(document))

    async def respond(self, answering: Answering, on_broken_stream: Callable[[], object]) -> Response:
        """An error before the first text gets its own HTTP status.

        If the client hangs up by then, the task is cancelled. If it hangs up later, `on_broken_stream` is called.
        """
        answering.add_done_callback(lambda _: self._has_news.set())
        waits: list[asyncio.Future[Any]] = [
            asyncio.ensure_future(self._has_news.wait()),
            asyncio.ensure_future(self._request.receive()),
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            if not self._has_news.is_set():
                answering.cancel()
        if not self._has_news.is_set():
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        if not self.body.stream:
            return Response(self._writer.whole(answering.result()), media_type="application/json")
        if not self._events:
            answering.result()  # raises its error
        return _EventStream(self._stream(answering), answering, on_broken_stream)

    def _on_delta(self, choice: int, delta: Delta) -> None:
        events = list(self._writer.delta(choice, delta))
        if events:
            self.has_streamed = True
            self._events += events
            self._has_news.set()

    async def _stream(self, answering: Answering) -> AsyncIterator[bytes]:
        while self._events or not answering.done():
            await self._has_news.wait()
            self._has_news.clear()
            events = b"".join(self._events)
            self._events = []
            if events:
                yield events
        try:
            yield b"".join(self._writer.finish(answering.result()))
        except EvomeshError as error:
            yield b"".join(self._writer.error(as_chat_error(error)))


class _EventStream(StreamingResponse):
    def __init__(self, events: AsyncIterator[bytes], answering: Answering, on_broken: Callable[[], object]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self._answering = answering
        self._on_broken = on_broken

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if not self._answering.done():
                self._on_broken()
