"""What the clients of all servers share: numbered tasks, pooled connections and further reward parts."""

from collections.abc import Iterator
from random import Random
from typing import Any

import httpx2

from evomesh.core.env_dialects import Ranges
from evomesh.core.env_servers import EnvServer
from evomesh.core.errors import Fault, Outage
from evomesh.core.hosts import is_local_url
from evomesh.core.tasks import ONLY_SUCCESS, Split, Task
from evomesh.core.text import shorten
from evomesh.data.splits import TaskSplits
from evomesh.envs.base import TaskSource
from evomesh.envs.causes import OUTAGE_STATUSES

# Under uvicorn's five seconds, or a step could go out on a connection that the server is just closing.
_IDLE_SECONDS = 2


class ServerError(Fault):
    """The server answered, with an error."""


class RemoteEnvironment(TaskSource):
    pool: TaskSplits[tuple[str | None, int]]  # each task is a number, in one of the server's own lists if it has them

    def __init__(self, server: EnvServer, base_url: str) -> None:
        self.server, self._base_url = server, base_url
        self.reward_weights = {**ONLY_SUCCESS, **server.reward_weights}
        self.local = is_local_url(server.url)

    async def open(self) -> None:
        # No timeout of its own: the referee bounds each wait.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=_IDLE_SECONDS)
        self._http = httpx2.AsyncClient(base_url=self._base_url, limits=limits, timeout=None, trust_env=not self.local)

    async def close(self) -> None:
        await self._http.aclose()

    def sizes(self) -> dict[Split, int]:
        return self.pool.sizes()

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        return [
            Task(f"{listed or self.server.dialect}_{index}", {"index": index} | ({"split": listed} if listed else {}))
            for listed, index in self.pool.draw(split, count, rng)
        ]

    async def request(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Sent once. A step has no idempotency key, so a second one could be applied too."""
        try:
            response = await self._http.request(method, path, json=body, params=query)
        except httpx2.HTTPError as error:
            raise Outage(f"{path} got no answer from the server ({str(error) or type(error).__name__})") from error
        if not response.is_success:
            kind = Outage if response.status_code in OUTAGE_STATUSES else ServerError
            raise kind(f"{path} gave HTTP {response.status_code}: {shorten(response.text, 200)}")
        try:
            reply = response.json()
        except ValueError as error:
            raise ServerError(f"{path} gave no JSON: {shorten(response.text, 200)}") from error
        if isinstance(reply, dict) and reply.get("error"):
            raise ServerError(f"{path} gave the error: {shorten(str(reply['error']), 200)}")
        return reply

    def further_parts(self, *places: Any) -> dict[str, Any]:
        found = {key: value for place in places if isinstance(place, dict) for key, value in place.items()}
        return {part: found[part] for part in self.server.reward_weights if found.get(part) is not None}


def numbered(ranges: Ranges, period: int | None = None) -> Iterator[tuple[tuple[None, int], str, Split | None]]:
    for split, numbers in ranges.items():
        for number in numbers:
            yield (None, number), str(number % period if period else number), None if split == "all" else split
