"""Asking the mesh's processes how they are, and telling the user why one keeps them waiting."""

import time
from collections.abc import Callable, Mapping

import httpx2

from evomesh.core.errors import Unavailable

_QUIET_SECONDS = 10  # an ordinary start or restart needs no comment


class HealthWatch:
    def __init__(self, urls: Mapping[str, str], say: Callable[[str], None], patience: float | None) -> None:
        """With `patience`, a process that is unwell for that many seconds on end is an error."""
        self._urls, self._say, self._patience = urls, say, patience
        self._http = httpx2.Client(trust_env=False, timeout=5)  # a stuck database takes /healthz 3 seconds
        self._since: dict[str, float] = {}
        self._said: dict[str, str] = {}

    def close(self) -> None:
        self._http.close()

    def check(self, *, degraded_will_do: bool) -> bool:
        """Whether all are well."""
        reasons = {name: reason for name in self._urls if (reason := self._reason(name, degraded_will_do))}
        moment = time.monotonic()
        self._since = {name: self._since.get(name, moment) for name in reasons}
        self._said = {name: said for name, said in self._said.items() if name in reasons}
        for name, reason in reasons.items():
            waited = moment - self._since[name]
            if self._patience is not None and waited > self._patience:
                causes = " ".join(f"The {name}: {reason}." for name, reason in reasons.items())
                raise Unavailable(f"The mesh is not healthy after {self._patience:g} s. {causes}")
            if waited > _QUIET_SECONDS and self._said.get(name) != reason:
                self._said[name] = reason
                self._say(f"Waiting for the {name}: {reason}.")
        return not reasons

    def _reason(self, name: str, degraded_will_do: bool) -> str | None:
        url = f"{self._urls[name]}/healthz"
        try:
            health = self._http.get(url).json()
        except (httpx2.HTTPError, ValueError):
            return f"{url} does not answer"
        if health["status"] == "ok" or (health["status"] == "degraded" and degraded_will_do):
            return None
        return str(health["reason"]).rstrip(".")
