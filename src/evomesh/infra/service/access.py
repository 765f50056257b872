"""Access control: the API token, and protection from web pages that the user has open (CSRF and DNS rebinding)."""

import hmac
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from evomesh.chat.openai_responses import error_body
from evomesh.contracts.rollouts import endpoint_path
from evomesh.core.completions import ChatError
from evomesh.core.errors import Invalid
from evomesh.core.hosts import is_loopback
from evomesh.core.settings import Settings
from evomesh.core.text import shorten

STATIC = "/dashboard/static"  # with the page at `/`, the same for everyone

_PUBLIC_PATHS = ("/healthz", "/health", "/metrics")
# A client sends one key, and under this path it is the attempt's.
_ATTEMPT_PATH = re.compile(endpoint_path("[^/]+", "[^/]+") + "/")


def require_token_off_loopback(settings: Settings) -> None:
    if not (is_loopback(settings.host) or settings.api_token or settings.private_network):
        raise Invalid(
            f"EVOMESH_HOST is {settings.host}, where others can reach it. Set EVOMESH_API_TOKEN, or, if you trust all "
            "who can, EVOMESH_PRIVATE_NETWORK=true."
        )


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._on_loopback = is_loopback(settings.host)
        self._token = settings.api_token.get_secret_value().encode() if settings.api_token else None
        self._hosts = [_host_of(f"//{host.rpartition('//')[2]}") for host in settings.allowed_hosts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        headers = Headers(scope=scope)
        error = self._check_origin(headers) or self._check_host(path, headers) or self._check_token(path, headers)
        if error is None:
            await self._app(scope, receive, send)
            return
        is_openai_route = path.startswith("/v1/") or _ATTEMPT_PATH.match(path)
        body = error_body(error) if is_openai_route else {"detail": error.message}
        challenge = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
        await JSONResponse(body, error.status, challenge)(scope, receive, send)

    def _check_origin(self, headers: Headers) -> ChatError | None:
        origin = headers.get("origin")
        if origin is None or self._is_allowed(origin):
            return None
        if origin.partition("://")[2].lower() == headers.get("host", "").lower():
            return None
        message = f"A web page at {shorten(origin, 100)} may not use this mesh: it is not in EVOMESH_ALLOWED_HOSTS."
        return ChatError(message=message, status=403)

    def _check_host(self, path: str, headers: Headers) -> ChatError | None:
        """Against DNS rebinding, by which a page passes for the same origin. Such a page has no token."""
        host = headers.get("host", "")
        if self._token or self._is_ours(host) or (path in _PUBLIC_PATHS and not self._on_loopback):
            return None
        return ChatError(message=f"The host {shorten(host, 100)} is not in EVOMESH_ALLOWED_HOSTS.", status=403)

    def _check_token(self, path: str, headers: Headers) -> ChatError | None:
        if (
            not self._token
            or path in (*_PUBLIC_PATHS, "/")
            or path.startswith(f"{STATIC}/")
            or _ATTEMPT_PATH.match(path)
        ):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._token):
            return None
        message = "This mesh needs its EVOMESH_API_TOKEN: set that, or send it as `Authorization: Bearer TOKEN`."
        if given:
            message = f"The token is wrong. {message}"
        return ChatError(message=message, status=401, code="invalid_api_key")

    def _is_ours(self, host: str) -> bool:
        """No stranger can own an address, localhost, or a name without dots such as a container's."""
        name = _host_of(f"//{host}")
        with suppress(ValueError):
            return bool(ip_address(name))
        is_internal = not self._on_loopback and bool(name) and ("." not in name or name.endswith(".internal"))
        return not host or f".{name}".endswith(".localhost") or is_internal or self._is_allowed(f"//{host}")

    def _is_allowed(self, url: str) -> bool:
        return any(pattern and fnmatchcase(_host_of(url), pattern) for pattern in self._hosts)


def _host_of(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""
