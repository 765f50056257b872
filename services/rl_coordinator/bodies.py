"""Reading a request's JSON body whatever its content type, since `curl -d` sends the wrong one."""

from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from evomesh.errors import Invalid
from evomesh.events.wire import MAX_BODY_BYTES
from evomesh.validation import parse_json


async def json_object(request: Request) -> dict[str, Any]:
    body = b""
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise Invalid(f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")
    except ClientDisconnect as error:
        raise Invalid("The connection closed before the body was complete.") from error
    document = parse_json(body) if body.strip() else {}
    if not isinstance(document, dict):
        raise Invalid("The body must be a JSON object.")
    return document
