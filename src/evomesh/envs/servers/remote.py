"""What the clients of all servers share: numbered tasks, pooled connections and extra reward parts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import httpx2

from evomesh.core.env_dialects import Ranges
from evomesh.core.env_servers import EnvServer
from evomesh.core.errors import Fault, Outage
from evomesh.core.hosts import is_local_url
from evomesh.core.tasks import ONLY_SUCCESS, Split, Task
from evomesh.core.text import shorten
from evomesh.envs.base import FiniteTaskSource
from evomesh.envs.causes import OUTAGE_STATUSES

# Under uvicorn's five seconds, or a step could go out on a connection that the server is just closing.
_IDLE_SECONDS = 2


class TaskNumber(NamedTuple):
    server_split: str | None  # the name of the server's own list of tasks, if it has lists
    number: int


class ServerError(Fault):
    """The server answered, with an error."""


class RemoteEnvironment(FiniteTaskSource[TaskNumber]):
    """A subclass sets `splits` and `max_new_tokens`, at the latest in `open`, and implements `episode`."""

    def __init__(self, server: EnvServer, base_url: str) -> None:
        self.server = server
        self._base_url = base_url
        self.reward_weights = {**ONLY_SUCCESS, **server.reward_weights}
        self.is_local = is_local_url(server.url)

    async def open(self) -> None:
        # No timeout of its own: the episode runner bounds each wait.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=_IDLE_SECONDS)
        self._http = httpx2.AsyncClient(
            base_url=self._base_url, limits=limits, timeout=None, trust_env=not self.is_local
        )

    async def close(self) -> None:
        await self._http.aclose()

    def task(self, key: TaskNumber) -> Task:
        if key.server_split:
            return Task(f"{key.server_split}_{key.number}", {"index": key.number, "split": key.server_split})
        return Task(f"{self.server.dialect}_{key.number}", {"index": key.number})

    async def request(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Never retried: a step has no idempotency key, so the server could apply it twice."""
        try:
            response = await self._http.request(method, path, json=body, params=query)
        except httpx2.HTTPError as error:
            raise Outage(f"{path} got no answer from the server ({str(error) or type(error).__name__})") from error
        if not response.is_success:
            error_class = Outage if response.status_code in OUTAGE_STATUSES else ServerError
            raise error_class(f"{path} gave HTTP {response.status_code}: {shorten(response.text, 200)}")
        try:
            reply = response.json()
        except ValueError as error:
            raise ServerError(f"{path} gave no JSON: {shorten(response.text, 200)}") from error
        if isinstance(reply, dict) and reply.get("error"):
            raise ServerError(f"{path} gave the error: {shorten(str(reply['error']), 200)}")
        return reply

    def extra_reward_parts(self, *replies: object) -> dict[str, float]:
        """The parts that the operator has given weights, from these pieces of a step's reply."""
        fields: dict[str, Any] = {}
        for reply in replies:
            if isinstance(reply, dict):
                fields |= reply
        return {part: fields[part] for part in self.server.reward_weights if fields.get(part) is not None}


def numbered_tasks(ranges: Ranges, period: int | None = None) -> Iterator[tuple[TaskNumber, str, Split | None]]:
    """The input of TaskSplits. Numbers that differ by `period` are the same task."""
    for split, numbers in ranges.items():
        mark = None if split == "all" else split
        for number in numbers:
            content = str(number % period if period else number)
            yield TaskNumber(None, number), content, mark
