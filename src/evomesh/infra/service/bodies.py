"""Reading a request's body whatever its content type, since `curl -d` sends the wrong one."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from evomesh.contracts.events.wire import MAX_BODY_BYTES
from evomesh.core.errors import Invalid, TooLarge
from evomesh.core.validation import inline_refs, parse_json


async def stream_body(request: Request, limit: int, too_large_message: str) -> AsyncIterator[bytes]:
    announced = request.headers.get("content-length", "")
    if announced.isdecimal() and int(announced) > limit:
        raise TooLarge(too_large_message)
    size = 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > limit:
                raise TooLarge(too_large_message)
            yield chunk
    except ClientDisconnect as error:
        raise Invalid("The connection closed before the body was complete.") from error


async def read_body(request: Request, limit: int, too_large_message: str) -> bytes:
    body = bytearray()
    async for chunk in stream_body(request, limit, too_large_message):
        body += chunk
    return bytes(body)


def openapi_body(model: type[BaseModel]) -> dict[str, Any]:
    """For `openapi_extra`, since FastAPI does not see a body that we read ourselves."""
    return {"requestBody": {"content": {"application/json": {"schema": inline_refs(model.model_json_schema())}}}}


async def json_value(request: Request) -> Any:
    """None for an empty body."""
    body = await read_body(request, MAX_BODY_BYTES, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")
    return parse_json(body) if body.strip() else None


async def json_object(request: Request) -> dict[str, Any]:
    document = await json_value(request)
    if not isinstance(document, dict | None):
        raise Invalid("The body must be a JSON object.")
    return document or {}


Body = Annotated[dict[str, Any], Depends(json_object)]
