"""What the two OpenAI endpoints share: reading a request, asking a worker, and the forms of responses and errors."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Literal, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic_core import to_json

from evomesh.chat import openai_responses
from evomesh.chat.openai_requests import ChatRequestBody, read_request
from evomesh.contracts.events.topics import worker_at
from evomesh.contracts.method import Method
from evomesh.contracts.workers import POLL_SECONDS, ChatReply
from evomesh.core.completions import CONTEXT_FULL, ChatError, ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import EvomeshError, Invalid, NotFound, Unavailable
from evomesh.core.validation import parse_json
from evomesh.infra.messaging.bus import Bus, max_body_bytes
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.bodies import read_body

Call = TypeVar("Call", bound=BaseModel)

_MAX_BODY_BYTES = 16 * 2**20
_STATUSES: dict[type[EvomeshError], Literal[404, 503]] = {NotFound: 404, Unavailable: 503}


class OpenAiRoute(APIRoute):
    """A route whose errors have OpenAI's form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_with_openai_errors(request: Request) -> Response:
            try:
                return await handle(request)
            except EvomeshError as error:
                chat_error = as_chat_error(error)
            return JSONResponse(openai_responses.error_body(chat_error), chat_error.status)

        return handle_with_openai_errors


def as_chat_error(error: EvomeshError) -> ChatError:
    if isinstance(error, ChatRequestError):
        return error.refusal
    return ChatError(message=str(error), status=_STATUSES.get(type(error), 400))


def refuse_other_paths(routes: APIRouter) -> None:
    """Call it after adding the endpoint's own routes."""

    @routes.api_route("/{rest:path}", methods=["GET", "POST"], include_in_schema=False)
    async def unknown_route(rest: str) -> None:
        message = "This endpoint has POST /chat/completions and GET /models."
        if rest.startswith(("responses", "completions", "messages")):
            message += " Switch the client to chat completions."
        raise ChatRequestError(message, status=404, code="unknown_url")


async def read_json(request: Request) -> Any:
    body = await read_body(request, _MAX_BODY_BYTES, f"The body is over the limit of {_MAX_BODY_BYTES:,} bytes.")
    return parse_json(body)


async def complete_request(
    request: Request, get_completion: Callable[[ChatRequestBody, ChatRequest], Awaitable[Completion]]
) -> tuple[list[Completion], Response]:
    """`get_completion` is called for each of the request's `n` choices."""
    document = await read_json(request)
    if not isinstance(document, dict):
        raise Invalid("The body must be a JSON object.")
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    body, choices = read_request(document, again=is_retry)

    results = await asyncio.gather(*(get_completion(body, choice) for choice in choices), return_exceptions=True)
    completions: list[Completion] = []
    for result in results:
        if isinstance(result, BaseException):
            raise result
        completions.append(result)

    whole = openai_responses.chat_completion(completions)
    if body.stream:
        events = openai_responses.stream_events(whole, usage=bool(body.stream_options.include_usage))
        response = Response(b"".join(events), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    else:
        response = Response(whole.model_dump_json(), media_type="application/json")
    return completions, response


async def ask_worker(bus: Bus, address: str, method: Method[Call, ChatReply], call: Call) -> Completion | None:
    """A long poll. Returns None while the worker is still sampling."""
    limit = max_body_bytes(bus.client)
    if len(to_json(call)) > limit:
        message = f"The messages are over the limit of {limit:,} bytes."
        raise ChatRequestError(message, code=CONTEXT_FULL, param="messages")
    reply = await call_method(bus, method, call, timeout=POLL_SECONDS + 5, service=worker_at(address))
    if reply.refusal:
        raise ChatRequestError(**reply.refusal.model_dump())
    return reply.answer


class ListedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "evomesh"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ListedModel]


def model_list(names: Iterable[str]) -> ModelList:
    return ModelList(data=[ListedModel(id=name) for name in names])
