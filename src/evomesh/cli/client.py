"""The coordinator's routes, as the commands use them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any
from urllib.parse import quote

import httpx2
from pydantic_core import to_json

from evomesh.core.errors import EvomeshError, Invalid, NotFound, Unavailable
from evomesh.core.hosts import is_local_url, without_secrets
from evomesh.core.settings import Settings, command_name

_NO_HURRY = httpx2.Timeout(None, connect=15)  # for files of any size


class Client:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.url = settings, settings.url if "://" in settings.url else f"http://{settings.url}"
        headers = {"Authorization": f"Bearer {settings.api_token.get_secret_value()}"} if settings.api_token else {}
        try:
            self._http = httpx2.Client(
                base_url=self.url, headers=headers, timeout=15, trust_env=not is_local_url(self.url)
            )
        except (ValueError, httpx2.InvalidURL) as error:
            raise Invalid(f"EVOMESH_URL is no URL: {error}") from error

    def page(self, *parts: str) -> str:
        """Of the dashboard."""
        return f"{without_secrets(self.url).rstrip('/')}/#/{'/'.join(parts)}"

    def start(self, request: dict[str, Any]) -> Any:
        return self.post("/agentgym/train/start", request)

    def status(self, run_id: str) -> Any:
        return self.get(f"/agentgym/train/status/{quote(run_id, safe='')}")

    def cancel(self, run_id: str) -> Any:
        return self.post(f"/agentgym/train/cancel/{quote(run_id, safe='')}", {})

    def get(self, path: str, **query: Any) -> Any:
        return self._request("GET", path, query)

    def post(self, path: str, body: dict[str, Any], *, patient: bool = False) -> Any:
        options = {
            "headers": {"Content-Type": "application/json"},
            "timeout": _NO_HURRY if patient else self._http.timeout,
        }
        return self._request("POST", path, {}, content=to_json(body), **options)

    def upload(self, path: str, file: IO[bytes], method: str = "POST", **query: Any) -> Any:
        return self._request(method, path, query, content=iter(partial(file.read, 2**20), b""), timeout=_NO_HURRY)

    def put_files(self, path: str, parts: Sequence[tuple[str, tuple[str, bytes]]], **query: Any) -> Any:
        """As a multipart form. Each part has its name, and then its file's name and content."""
        return self._request("PUT", path, query, files=parts, timeout=_NO_HURRY)

    def download(self, path: str, **query: Any) -> Iterator[bytes]:
        with self._exchange("GET", path, query, timeout=_NO_HURRY) as response:
            try:
                yield from response.iter_bytes()
            except httpx2.HTTPError as error:
                raise Unavailable("The download broke off. See the coordinator's log.") from error

    def _request(self, method: str, path: str, query: dict[str, Any], **options: Any) -> Any:
        with self._exchange(method, path, query, **options) as response:
            return self._document(response)

    @contextmanager
    def _exchange(self, method: str, path: str, query: dict[str, Any], **options: Any) -> Iterator[httpx2.Response]:
        given = {key: value for key, value in query.items() if value is not None}
        try:
            with self._http.stream(method, path, params=given, **options) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx2.HTTPError as error:
            raise Unavailable(
                f"No coordinator answers at {self.url} ({error}). "
                f"Start one with `{command_name()} up`, or set EVOMESH_URL."
            ) from error

    def _document(self, response: httpx2.Response) -> Any:
        try:
            response.read()
            return response.json()
        except ValueError as error:
            raise self._stranger(response) from error

    def _refusal(self, response: httpx2.Response) -> EvomeshError:
        match self._document(response):
            case {"detail": str(words)} | {"error": {"message": str(words)}}:
                return {503: Unavailable, 404: NotFound}.get(response.status_code, EvomeshError)(words)
        return self._stranger(response)

    def _stranger(self, response: httpx2.Response) -> Unavailable:
        return Unavailable(f"{self.url} answered with HTTP {response.status_code}, and not as a coordinator.")
