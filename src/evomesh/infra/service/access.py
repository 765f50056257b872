"""Who may use a process's routes: whoever has the token, and no web page that the user happens to have open."""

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

_OPEN = ("/healthz", "/health", "/metrics")
_OWN_KEY = re.compile(endpoint_path("[^/]+", "[^/]+") + "/")  # a client sends one key, and there it is the attempt's


def refuse_open_door(settings: Settings) -> None:
    if not (is_loopback(settings.host) or settings.api_token or settings.private_network):
        raise Invalid(
            f"EVOMESH_HOST is {settings.host}, where others can reach it. Set EVOMESH_API_TOKEN, or, if you trust all "
            "who can, EVOMESH_PRIVATE_NETWORK=true."
        )


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._local = app, is_loopback(settings.host)
        self._token = settings.api_token.get_secret_value().encode() if settings.api_token else None
        self._hosts = [_host_of(f"//{host.rpartition('//')[2]}") for host in settings.allowed_hosts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, answer = scope["path"], self._app
        if refusal := self._refusal(path, Headers(scope=scope)):
            openai = error_body(refusal) if path.startswith("/v1/") or _OWN_KEY.match(path) else None
            challenge = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {}
            answer = JSONResponse(openai or {"detail": refusal.message}, refusal.status, challenge)
        await answer(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ChatError | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower() and not self._is_allowed(origin):
            words = f"A web page at {shorten(origin, 100)} may not use this mesh: it is not in EVOMESH_ALLOWED_HOSTS."
            return ChatError(message=words, status=403)
        # A page whose own name has been pointed at us passes for the same origin. It has no token, though.
        if not (self._token or self._is_ours(host) or (path in _OPEN and not self._local)):
            return ChatError(message=f"The host {shorten(host, 100)} is not in EVOMESH_ALLOWED_HOSTS.", status=403)
        if self._token and path not in (*_OPEN, "/") and not path.startswith(f"{STATIC}/") and not _OWN_KEY.match(path):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self._token):
                words = "This mesh needs its EVOMESH_API_TOKEN: set that, or send it as `Authorization: Bearer TOKEN`."
                return ChatError(
                    message=f"The token is wrong. {words}" if given else words, status=401, code="invalid_api_key"
                )
        return None

    def _is_ours(self, host: str) -> bool:
        """No stranger can own an address, localhost, or a name without dots such as a container's."""
        name = _host_of(f"//{host}")
        with suppress(ValueError):
            return bool(ip_address(name))
        plain = not self._local and bool(name) and ("." not in name or name.endswith(".internal"))
        return not host or f".{name}".endswith(".localhost") or plain or self._is_allowed(f"//{host}")

    def _is_allowed(self, url: str) -> bool:
        return any(pattern and fnmatchcase(_host_of(url), pattern) for pattern in self._hosts)


def _host_of(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""
