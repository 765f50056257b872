"""The environments that a request can name."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Literal

from pydantic import BaseModel

from evomesh.core.env_servers import PMOVES, with_pmoves
from evomesh.core.errors import Invalid, NotFound
from evomesh.core.settings import Settings
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.agent_env import AgentEnvironment
from evomesh.envs.base import TaskSource
from evomesh.envs.fetch import Fetch
from evomesh.envs.plugins import Plugins
from evomesh.envs.search.environment import Search
from evomesh.envs.servers.agentgym import AgentGym
from evomesh.envs.servers.openenv import OpenEnv
from evomesh.envs.single_turn import SingleTurnEnvironment
from evomesh.scorers import NO_SCORER, SCORERS, Scorer

BUILT_IN: Mapping[str, tuple[Callable[[], TaskSource], str]] = {
    "fetch": (Fetch, "Find where a thing is, go there and take it."),
    "search": (Search.generated, "Answer two-hop questions with a search tool, over a generated corpus."),
}


class CatalogEntry(BaseModel):
    name: str
    kind: Literal["built-in", "plug-in", "server", "tasks", "agent"]
    description: str


class CatalogListing(BaseModel):
    """What one machine has."""

    environments: list[CatalogEntry]
    scorers: list[str]


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self._plugins = Plugins(settings.plugins)
        self._servers = with_pmoves(settings.env_servers, settings.env_url)

    def offer(self) -> CatalogListing:
        described = self._plugins.described("environments")
        entries = [
            *(CatalogEntry(name=name, kind="built-in", description=about) for name, (_, about) in BUILT_IN.items()),
            *(CatalogEntry(name=name, kind="plug-in", description=about) for name, about in described.items()),
            *(
                CatalogEntry(name=name, kind="server", description=one.describe())
                for name, one in self._servers.items()
            ),
        ]
        return CatalogListing(environments=entries, scorers=[*SCORERS, *self._plugins.described("scorers")])

    def load(self, name: str, uploaded: TaskSet | None = None) -> TaskSource:
        entries = self.offer().environments
        kinds = [entry.kind for entry in entries if entry.name == name] + ["tasks"] * bool(uploaded)
        if len(kinds) > 1:
            raise Invalid(f"Two environments are named {name!r} ({' and '.join(kinds)}). Rename one.")
        if uploaded and uploaded.agent:
            scoring = None if uploaded.scorer == NO_SCORER else self.scorer(uploaded.scorer)
            return AgentEnvironment(name, uploaded.agent, uploaded, scoring)
        if uploaded:
            scorer = self.scorer(uploaded.scorer)
            return Search(uploaded, scorer) if uploaded.corpus else SingleTurnEnvironment(uploaded, scorer)
        match kinds:
            case ["built-in"]:
                return BUILT_IN[name][0]()
            case ["plug-in"]:
                return self._plugins.environment(name)
            case ["server"]:
                server = self._servers[name]
                return OpenEnv(server) if server.dialect == "openenv" else AgentGym(server)
        raise self._unknown(name)

    def load_all(
        self, environment: str, mix: Iterable[str] | None, uploaded: Mapping[str, TaskSet]
    ) -> dict[str, TaskSource]:
        return {name: self.load(name, uploaded.get(name)) for name in dict.fromkeys([environment, *(mix or ())])}

    def require(self, environments: Iterable[str], scorers: Iterable[str]) -> None:
        """Raises NotFound unless all are here. Nothing is loaded."""
        for name in (name for name in environments if name not in BUILT_IN and name not in self._servers):
            if name not in self._plugins.described("environments"):
                raise self._unknown(name)
        for name in (name for name in scorers if name not in (*SCORERS, NO_SCORER)):
            if name not in (names := self.offer().scorers):
                raise NotFound(f"There is no scorer named {name!r}. Name one of: {', '.join(names)}.")

    def _unknown(self, name: str) -> NotFound:
        names = [entry.name for entry in self.offer().environments]
        hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, names, n=1))
        if name == PMOVES:
            hint = " Set AGENTGYM_ENV_URL to its server."
        return NotFound(
            f"There is no environment named {name!r}.{hint} Name one of: {', '.join(names)}; or uploaded tasks, "
            "or an agent whose runner has started once. "
            "The workers find more through EVOMESH_PLUGINS and EVOMESH_ENV_SERVERS."
        )

    def scorer(self, name: str) -> Scorer:
        if name in SCORERS:
            if name in self._plugins.described("scorers"):
                raise Invalid(f"Two scorers are named {name!r} (built-in and plug-in). Rename the plug-in.")
            return SCORERS[name]
        self.require((), [name])
        return self._plugins.scorer(name)
