"""The environments, scorers and teachers that a request can name."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import Any, NamedTuple

from evomesh.contracts.environments import CatalogEntry, CatalogListing
from evomesh.core.env_protocols import PROTOCOL_OF_DIALECT
from evomesh.core.env_servers import PMOVES, EnvServer, with_pmoves
from evomesh.core.errors import Invalid, NotFound
from evomesh.core.extras import require_extra
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs import reasoning_gym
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
        if not kinds and _is_generator(name):
            return reasoning_gym.ReasoningGym(name)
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
        self, environment: str, config: RunConfig, uploaded: Mapping[str, TaskSet], logs: TaskSource | None = None
    ) -> dict[str, TaskSource]:
        """A run's environments. `logs` is the import that `environment` names, if it does."""
        if logs and self.has_environment(environment):
            raise Invalid(f"An import and an environment of the workers are both named {environment!r}. Rename one.")
        if logs:
            return {environment: logs}
        sources = {}
        for name in dict.fromkeys([environment, *(config.mix or ())]):
            tasks = uploaded.get(name)
            if tasks and tasks.free_text and (config.judge or config.teacher):  # no other reply matches to the letter
                tasks = tasks.model_copy(update={"scorer": NO_SCORER})
            sources[name] = self.load(name, tasks)
        return sources

    def scorer(self, name: str) -> Scorer:
        if name in SCORERS:
            if name in self._plugins.descriptions("scorers"):
                raise Invalid(f"Two scorers are named {name!r} (built-in and plug-in). Rename the plug-in.")
            return SCORERS[name]
        self.require(environments=(), scorers=[name])
        return self._plugins.function("scorers", name)

    def has_teacher(self, name: str) -> bool:
        return name in self._plugins.descriptions("teachers")

    def teacher(self, name: str) -> Callable[..., Any]:
        return self._plugins.function("teachers", name)

    def has_environment(self, name: str) -> bool:
        is_listed = name in BUILT_IN or name in self._servers or name in self._plugins.descriptions("environments")
        return is_listed or _is_generator(name)

    def require(self, environments: Iterable[str], scorers: Iterable[str]) -> None:
        """Raise NotFound unless this machine has all of them. Nothing is loaded."""
        for name in environments:
            if not self.has_environment(name):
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
        if tasks.scorer == NO_SCORER:
            return SingleTurnEnvironment(tasks, None)
        if tasks.corpus:
            return Search(tasks, self.scorer(tasks.scorer))
        return SingleTurnEnvironment(tasks, self.scorer(tasks.scorer))

    def _unknown_environment(self, name: str) -> NotFound:
        names = [entry.name for entry in self._entries()]
        nearest = get_close_matches(name, names, n=1)
        hint = ""
        if name == PMOVES:
            hint = " Set AGENTGYM_ENV_URL to its server."
        elif reasoning_gym.names_generator(name):
            hint = f" Install evomesh with `[{reasoning_gym.NAME}]` on the workers."
        elif nearest:
            hint = f" Did you mean {nearest[0]}?"
        return NotFound(
            f"There is no environment named {name!r}.{hint} Name one of: {', '.join(names)}; or uploaded tasks, "
            "an import's run id, or an agent whose runner has started once. "
            "The workers find more through EVOMESH_PLUGINS and EVOMESH_ENV_SERVERS."
        )


def _is_generator(name: str) -> bool:
    return reasoning_gym.names_generator(name) and reasoning_gym.is_installed()


def _client_for(server: EnvServer) -> TaskSource:
    protocol = PROTOCOL_OF_DIALECT[server.dialect]
    require_extra(*protocol.requires, extra="server", purpose=f"The {protocol.name} protocol")
    client_class: Callable[[EnvServer], TaskSource] = resolve_name(protocol.client)
    return client_class(server)
