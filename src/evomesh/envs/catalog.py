"""The environments and scorers that a request can name."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import NamedTuple

from evomesh.contracts.environments import CatalogEntry, CatalogListing
from evomesh.core.env_protocols import PROTOCOL_OF_DIALECT
from evomesh.core.env_servers import PMOVES, EnvServer, with_pmoves
from evomesh.core.errors import Invalid, NotFound
from evomesh.core.extras import require_extra
from evomesh.core.settings import Settings
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.agent_env import AgentEnvironment
from evomesh.envs.base import TaskSource
from evomesh.envs.fetch import Fetch
from evomesh.envs.plugins import Plugins
from evomesh.envs.search.environment import Search
from evomesh.envs.single_turn import SingleTurnEnvironment
from evomesh.scorers import NO_SCORER, SCORERS, Scorer


class BuiltInEnvironment(NamedTuple):
    create: Callable[[], TaskSource]
    description: str


BUILT_IN: Mapping[str, BuiltInEnvironment] = {
    "fetch": BuiltInEnvironment(Fetch, "Find where a thing is, go there and take it."),
    "search": BuiltInEnvironment(
        Search.generated, "Answer two-hop questions with a search tool, over a generated corpus."
    ),
}


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self._plugins = Plugins(settings.plugins)
        self._servers = with_pmoves(settings.env_servers, settings.env_url)

    def listing(self) -> CatalogListing:
        return CatalogListing(environments=self._entries(), scorers=self._scorer_names())

    def load(self, name: str, uploaded: TaskSet | None = None) -> TaskSource:
        """The environment of this name. `uploaded` is the task set that is stored under the name, if there is one."""
        kinds = [entry.kind for entry in self._entries() if entry.name == name]
        if uploaded:
            kinds.append("tasks")
        if len(kinds) > 1:
            raise Invalid(f"Two environments are named {name!r} ({' and '.join(kinds)}). Rename one.")
        if uploaded:
            return self._load_uploaded(name, uploaded)
        match kinds:
            case ["built-in"]:
                return BUILT_IN[name].create()
            case ["plug-in"]:
                return self._plugins.environment(name)
            case ["server"]:
                return _client_for(self._servers[name])
        raise self._unknown_environment(name)

    def load_all(
        self, environment: str, mix: Iterable[str] | None, uploaded: Mapping[str, TaskSet]
    ) -> dict[str, TaskSource]:
        names = dict.fromkeys([environment, *(mix or ())])
        return {name: self.load(name, uploaded.get(name)) for name in names}

    def scorer(self, name: str) -> Scorer:
        if name in SCORERS:
            if name in self._plugins.descriptions("scorers"):
                raise Invalid(f"Two scorers are named {name!r} (built-in and plug-in). Rename the plug-in.")
            return SCORERS[name]
        self.require(environments=(), scorers=[name])
        return self._plugins.scorer(name)

    def require(self, environments: Iterable[str], scorers: Iterable[str]) -> None:
        """Raise NotFound unless this machine has all of them. Nothing is loaded."""
        for name in environments:
            if name in BUILT_IN or name in self._servers:
                continue
            if name not in self._plugins.descriptions("environments"):
                raise self._unknown_environment(name)
        for name in scorers:
            if name in SCORERS or name == NO_SCORER:
                continue
            known = self._scorer_names()
            if name not in known:
                raise NotFound(f"There is no scorer named {name!r}. Name one of: {', '.join(known)}.")

    def _entries(self) -> list[CatalogEntry]:
        entries = []
        for name, built_in in BUILT_IN.items():
            entries.append(CatalogEntry(name=name, kind="built-in", description=built_in.description))
        for name, description in self._plugins.descriptions("environments").items():
            entries.append(CatalogEntry(name=name, kind="plug-in", description=description))
        for name, server in self._servers.items():
            entries.append(CatalogEntry(name=name, kind="server", description=server.describe()))
        return entries

    def _scorer_names(self) -> list[str]:
        return [*SCORERS, *self._plugins.descriptions("scorers")]

    def _load_uploaded(self, name: str, tasks: TaskSet) -> TaskSource:
        if tasks.agent:
            scorer = None if tasks.scorer == NO_SCORER else self.scorer(tasks.scorer)
            return AgentEnvironment(name, tasks.agent, tasks, scorer)
        if tasks.corpus:
            return Search(tasks, self.scorer(tasks.scorer))
        return SingleTurnEnvironment(tasks, self.scorer(tasks.scorer))

    def _unknown_environment(self, name: str) -> NotFound:
        names = [entry.name for entry in self._entries()]
        nearest = get_close_matches(name, names, n=1)
        hint = ""
        if name == PMOVES:
            hint = " Set AGENTGYM_ENV_URL to its server."
        elif nearest:
            hint = f" Did you mean {nearest[0]}?"
        return NotFound(
            f"There is no environment named {name!r}.{hint} Name one of: {', '.join(names)}; or uploaded tasks, "
            "or an agent whose runner has started once. "
            "The workers find more through EVOMESH_PLUGINS and EVOMESH_ENV_SERVERS."
        )


def _client_for(server: EnvServer) -> TaskSource:
    protocol = PROTOCOL_OF_DIALECT[server.dialect]
    require_extra(*protocol.requires, extra="server", purpose=f"The {protocol.name} protocol")
    client_class: Callable[[EnvServer], TaskSource] = resolve_name(protocol.client)
    return client_class(server)
