"""The coordinator's routes, as the commands use them."""

from typing import Any
from urllib.parse import quote, urlsplit

import httpx2
from pydantic_core import to_json

from evomesh.errors import EvomeshError, Invalid, Unavailable
from evomesh.settings import command_name


class Client:
    def __init__(self, url: str) -> None:
        self._url = url if "://" in url else f"http://{url}"
        try:
            local = urlsplit(self._url).hostname in ("127.0.0.1", "localhost", "::1")  # a proxy could not reach these
            self._http = httpx2.Client(base_url=self._url, timeout=15, trust_env=not local)
        except (ValueError, httpx2.InvalidURL) as error:
            raise Invalid(f"EVOMESH_URL is no URL: {error}") from error

    def start(self, request: dict[str, Any]) -> Any:
        return self.post("/agentgym/train/start", request)

    def status(self, run_id: str) -> Any:
        return self.get(f"/agentgym/train/status/{quote(run_id, safe='')}")

    def cancel(self, run_id: str) -> Any:
        return self.post(f"/agentgym/train/cancel/{quote(run_id, safe='')}", {})

    def get(self, path: str, **query: Any) -> Any:
        return self._request("GET", path, params={key: value for key, value in query.items() if value is not None})

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._request("POST", path, content=to_json(body), headers={"Content-Type": "application/json"})

    def _request(self, method: str, path: str, **options: Any) -> Any:
        try:
            response = self._http.request(method, path, **options)
            document = response.json()
        except httpx2.HTTPError as error:
            raise Unavailable(
                f"No coordinator answers at {self._url} ({error}). "
                f"Start one with `{command_name()} up`, or set EVOMESH_URL."
            ) from error
        except ValueError as error:
            raise Unavailable(
                f"{self._url} answered with HTTP {response.status_code}, and not as a coordinator."
            ) from error
        if response.is_error:
            raise (Unavailable if response.status_code == 503 else EvomeshError)(document.get("detail", document))
        return document
