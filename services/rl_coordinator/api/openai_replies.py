"""What the two OpenAI endpoints share: the list of models and the form of errors."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel

from evomesh.chat import openai_responses
from evomesh.core.completions import ChatError, ChatRequestError
from evomesh.core.errors import EvomeshError, NotFound, Unavailable
from evomesh.core.validation import parse_json
from evomesh.infra.service.bodies import read_body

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
        message = "This endpoint has POST /chat/completions, POST /responses and GET /models."
        raise ChatRequestError(message, status=404, code="unknown_url")


async def read_json(request: Request) -> Any:
    body = await read_body(request, _MAX_BODY_BYTES, f"The body is over the limit of {_MAX_BODY_BYTES:,} bytes.")
    return parse_json(body)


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
