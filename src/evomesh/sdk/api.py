"""The coordinator's HTTP routes, under `Client` and the commands.

Its methods return a reply's JSON as it came, which `--json` prints. `parse_reply` turns that JSON into a model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from evomesh.core.errors import Conflict, EvomeshError, Full, Invalid, NotFound, TooLarge, Unavailable
from evomesh.core.hosts import dashboard_link, is_local_url, without_secrets
from evomesh.core.settings import Settings, command_name
from evomesh.core.validation import without_none

Json = dict[str, Any]
M = TypeVar("M", bound=BaseModel)

_TIMEOUT = httpx2.Timeout(15)
_NO_READ_TIMEOUT = httpx2.Timeout(None, connect=15)  # for files of any size, and for slow work
_CHUNK_BYTES = 2**20
_ERRORS: dict[int, Callable[[str], EvomeshError]] = {
    400: Invalid,
    404: NotFound,
    409: Conflict,
    413: TooLarge,
    422: Invalid,
    429: Full,
    503: Unavailable,
}


def parse_reply(model: type[M], document: Json) -> M:
    """Unknown fields are ignored, since the mesh may be newer than this client."""
    try:
        return model.model_validate(document, strict=False, extra="ignore")
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise EvomeshError(
            f"The coordinator's reply can't be read ({field}: {problem['msg']}). "
            "Install the same version of evomesh as the mesh has."
        ) from error


def path_segment(name: str) -> str:
    return quote(name, safe="")


class Api:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.url = settings.url if "://" in settings.url else f"http://{settings.url}"
        headers = {}
        if settings.api_token:
            headers["Authorization"] = f"Bearer {settings.api_token.get_secret_value()}"
        try:
            self._http = httpx2.Client(
                base_url=self.url, headers=headers, timeout=_TIMEOUT, trust_env=not is_local_url(self.url)
            )
        except (ValueError, httpx2.InvalidURL) as error:
            raise Invalid(f"EVOMESH_URL is no URL: {error}") from error

    def dashboard_url(self, *parts: str) -> str:
        return dashboard_link(self.url, *parts)

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, **query: Any) -> Json:
        return self._request("GET", path, query)

    def post(self, path: str, body: Json, *, slow: bool = False) -> Json:
        """A `slow` request waits for its reply without a limit."""
        headers = {"Content-Type": "application/json"}
        timeout = _NO_READ_TIMEOUT if slow else _TIMEOUT
        return self._request("POST", path, {}, content=to_json(body), headers=headers, timeout=timeout)

    def upload(self, path: str, file: IO[bytes], method: str = "POST", **query: Any) -> Json:
        chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
        return self._request(method, path, query, content=chunks, timeout=_NO_READ_TIMEOUT)

    def put_files(self, path: str, parts: Sequence[tuple[str, tuple[str, bytes]]], **query: Any) -> Json:
        """Send a multipart form. Each part is `(field, (file name, content))`."""
        return self._request("PUT", path, query, files=parts, timeout=_NO_READ_TIMEOUT)

    def download(self, path: str, **query: Any) -> Iterator[bytes]:
        with self._stream("GET", path, query, timeout=_NO_READ_TIMEOUT) as response:
            try:
                yield from response.iter_bytes()
            except httpx2.HTTPError as error:
                raise Unavailable("The download broke off. See the coordinator's log.") from error

    def _request(self, method: str, path: str, query: Json, **options: Any) -> Json:
        with self._stream(method, path, query, **options) as response:
            return self._read_json(response)

    @contextmanager
    def _stream(self, method: str, path: str, query: Json, **options: Any) -> Iterator[httpx2.Response]:
        params = without_none(query)
        try:
            with self._http.stream(method, path, params=params, **options) as response:
                if not response.is_success:
                    raise self._error_in(response)
                yield response
        except httpx2.HTTPError as error:
            raise Unavailable(
                f"No coordinator answers at {without_secrets(self.url)} ({error}). "
                f"Start one with `{command_name()} up`, or set EVOMESH_URL."
            ) from error

    def _read_json(self, response: httpx2.Response) -> Json:
        try:
            response.read()
            document: Json = response.json()
        except ValueError as error:
            raise self._not_a_coordinator(response) from error
        return document

    def _error_in(self, response: httpx2.Response) -> EvomeshError:
        match self._read_json(response):
            case {"detail": str(message)} | {"error": {"message": str(message)}}:
                error_type = _ERRORS.get(response.status_code, EvomeshError)
                return error_type(message)
        return self._not_a_coordinator(response)

    def _not_a_coordinator(self, response: httpx2.Response) -> Unavailable:
        url = without_secrets(self.url)
        return Unavailable(f"{url} answered with HTTP {response.status_code}, and not as a coordinator.")
