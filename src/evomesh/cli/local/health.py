"""Polling the health of the mesh's processes, and telling the user which one they are waiting for."""

import time
from collections.abc import Callable, Mapping

import httpx2

from evomesh.core.errors import Unavailable

_QUIET_SECONDS = 10  # an ordinary start or restart needs no comment


class HealthMonitor:
    def __init__(self, urls: Mapping[str, str], say: Callable[[str], None], timeout: float | None) -> None:
        """With a `timeout`, a process that stays unhealthy for that many seconds is an error."""
        self._urls = urls
        self._say = say
        self._timeout = timeout
        self._http = httpx2.Client(trust_env=False, timeout=5)  # with a stuck database, /healthz takes 3 seconds
        self._unhealthy_since: dict[str, float] = {}
        self._reported: dict[str, str] = {}

    def close(self) -> None:
        self._http.close()

    def check(self, *, allow_degraded: bool) -> bool:
        """Whether all processes are healthy."""
        problems: dict[str, str] = {}
        for name in self._urls:
            problem = self._problem(name, allow_degraded)
            if problem:
                problems[name] = problem
            else:
                self._unhealthy_since.pop(name, None)
                self._reported.pop(name, None)

        now = time.monotonic()
        for name, problem in problems.items():
            waited = now - self._unhealthy_since.setdefault(name, now)
            if self._timeout is not None and waited > self._timeout:
                causes = " ".join(f"The {process}: {cause}." for process, cause in problems.items())
                raise Unavailable(f"The mesh is not healthy after {self._timeout:g} s. {causes}")
            if waited > _QUIET_SECONDS and self._reported.get(name) != problem:
                self._reported[name] = problem
                self._say(f"Waiting for the {name}: {problem}.")
        return not problems

    def _problem(self, name: str, allow_degraded: bool) -> str | None:
        url = f"{self._urls[name]}/healthz"
        try:
            health = self._http.get(url).json()
        except (httpx2.HTTPError, ValueError):
            return f"{url} does not answer"
        if health["status"] == "ok" or (health["status"] == "degraded" and allow_degraded):
            return None
        return str(health["reason"]).rstrip(".")
