"""What both kinds of endpoint share: OpenAI's forms for a request, a response and an error."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic_core import to_json

from evomesh.chat.openai_requests import ChatRequestBody, read_request
from evomesh.chat.openai_responses import completion, error_body, events
from evomesh.contracts.events.topics import worker_at
from evomesh.contracts.workers import POLL_SECONDS, Relayed
from evomesh.core.completions import CONTEXT_FULL, ChatError, ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import EvomeshError, Invalid, NotFound, Unavailable
from evomesh.core.validation import parse_json
from evomesh.infra.messaging.bus import Bus, largest_body
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.bodies import whole

_LARGEST_BODY = 16 * 2**20
_STATUSES: dict[type[EvomeshError], Any] = {NotFound: 404, Unavailable: 503}


class OpenAiRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def with_their_errors(request: Request) -> Response:
            try:
                return await handle(request)
            except EvomeshError as error:
                refusal = as_refusal(error)
            return JSONResponse(error_body(refusal), refusal.status)

        return with_their_errors


def as_refusal(error: EvomeshError) -> ChatError:
    return (
        error.refusal
        if isinstance(error, ChatRequestError)
        else ChatError(message=str(error), status=_STATUSES.get(type(error), 400))
    )


async def body_of(request: Request) -> Any:
    return parse_json(await whole(request, _LARGEST_BODY, f"The body is over the limit of {_LARGEST_BODY:,} bytes."))


async def complete(
    request: Request, answer: Callable[[ChatRequestBody, ChatRequest], Awaitable[Completion]]
) -> tuple[list[Completion], Response]:
    if not isinstance(body := await body_of(request), dict):
        raise Invalid("The body must be a JSON object.")
    asked, questions = read_request(body, again=request.headers.get("x-stainless-retry-count", "0") != "0")
    answers = list[Completion]()
    for outcome in await asyncio.gather(*(answer(asked, one) for one in questions), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        answers.append(outcome)
    if asked.stream:
        chunks = events(answers, usage=bool(asked.stream_options.include_usage))
        return answers, Response(
            b"".join(chunks), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
    return answers, Response(to_json(completion(answers)), media_type="application/json")


async def relay(bus: Bus, address: str, method: str, request: BaseModel) -> Completion | None:
    """None while the worker is still at it."""
    if len(to_json(request)) > (limit := largest_body(bus.client)):
        raise ChatRequestError(
            f"The messages are over the limit of {limit:,} bytes.", code=CONTEXT_FULL, param="messages"
        )
    relayed = Relayed.model_validate(await call(bus, worker_at(address), method, request, timeout=POLL_SECONDS + 5))
    if relayed.refusal:
        raise ChatRequestError(**relayed.refusal.model_dump())
    return relayed.answer


def model_list(names: Iterable[str]) -> dict[str, Any]:
    return {
        "object": "list",
        "data": [{"id": one, "object": "model", "created": 0, "owned_by": "evomesh"} for one in names],
    }


def no_such_route(rest: str) -> ChatRequestError:
    cure = (
        " Switch the client to chat completions." if rest.startswith(("responses", "completions", "messages")) else ""
    )
    return ChatRequestError(
        f"This endpoint has POST /chat/completions and GET /models.{cure}", status=404, code="unknown_url"
    )
