"""Keeping each champion's adapter on the vLLM server of its base model, under its environment's name.

It compares what a server lists with the champions, so it also mends a server that has restarted.
"""

import asyncio
import logging
import shutil
from functools import partial

from evomesh.chat.vllm_client import VllmClient
from evomesh.contracts.controller import LIST_AGENTS, AgentsQuery
from evomesh.core.errors import EvomeshError, Invalid
from evomesh.core.model_servers import VllmServer
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from rl_coordinator.runs import lifecycle
from rl_coordinator.tables import Run

log = logging.getLogger(__name__)

_EVERY_SECONDS = 5
_FOLDER_PREFIX = "evomesh-champion-"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_PROBE_PROMPT = list(range(10, 18))  # too short to be cached, which would change its rounding


class ChampionPush:
    def __init__(self, service: Service, artifacts: Artifacts) -> None:
        self.problem: str | None = None
        self._service = service
        self._artifacts = artifacts
        self._checked: dict[tuple[str, str], str] = {}  # by server and name: the subfolder whose adapter had an effect
        self._servers = {model: server for model, server in service.settings.vllm_servers.items() if server.champions}
        if self._servers:
            service.periodic(self._update_servers, every=_EVERY_SECONDS)

    async def _update_servers(self) -> None:
        agents = (await call_method(self._service.bus, LIST_AGENTS, AgentsQuery(limit=500))).agents
        champions = {
            (agent.environment, agent.champion): await self._service.database.run(
                partial(lifecycle.get, run_id=agent.champion)
            )
            for agent in agents
            if agent.champion
        }
        needed = {_subfolder(run) for run in champions.values()}  # of all servers, which may share a folder
        problems: list[str] = []
        for base_model, server in self._servers.items():
            runs = {name: run for (name, _), run in champions.items() if run.config["base_model"] == base_model}
            try:
                async with VllmClient.connect(server) as client:
                    problems += await self._update(client, server, runs)
                await asyncio.to_thread(_remove_folders, server, needed)
            except EvomeshError as error:
                problems.append(f"Champions can't be pushed for {base_model}. {error}")
        problem = " ".join(problems) or None
        if problem and problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem

    async def _update(self, client: VllmClient, server: VllmServer, runs: dict[str, Run]) -> list[str]:
        """`runs` are by environment. Returns why some could not be pushed."""
        models = await client.models()
        roots = {model.id: model.root or "" for model in models}
        ours = {name for name, root in roots.items() if root.startswith(server.path_on_server(_FOLDER_PREFIX))}
        base = next((model.id for model in models if model.parent is None), "")
        problems = []
        kept = set()
        for name, run in runs.items():
            try:
                if name in roots.keys() - ours:
                    raise Invalid("The server has another model of that name.")
                is_loaded = roots.get(name) == server.path_on_server(_subfolder(run))
                is_checked = self._checked.get((server.url, name)) == _subfolder(run)
                # vLLM reads the folder again when the adapter has dropped out of its memory.
                if not (is_loaded and is_checked and (server.folder / _subfolder(run)).exists()):
                    await self._push(client, server, name, run, base)
                kept.add(name)
            except Invalid as error:
                problems.append(f"The champion of {name} is not on its vLLM server. {error}")

        # An earlier champion must not go on answering for one that could not be pushed.
        for name in ours - kept:
            await client.unload(name)
        return problems

    async def _push(self, client: VllmClient, server: VllmServer, name: str, run: Run, base: str) -> None:
        self._checked.pop((server.url, name), None)
        await asyncio.to_thread(self._copy_adapter, server, run)
        await client.load(name, _subfolder(run))
        samples = await client.probe(name, _PROBE_PROMPT, temperature=1)
        if samples == await client.probe(base, _PROBE_PROMPT, temperature=1):
            await client.unload(name)
            raise Invalid("The server accepts its adapter, and ignores it.")
        self._checked[server.url, name] = _subfolder(run)
        log.info("The vLLM server answers for %s with run %s", name, run.run_id)

    def _copy_adapter(self, server: VllmServer, run: Run) -> None:
        key = run.result.model_key if run.result else None
        try:
            if (
                not key
                or not set(_ADAPTER_FILES) <= set(self._artifacts.files_of(key))
                or run.config.get("load_in_4bit")
            ):
                raise Invalid(f"Run {run.run_id} has published no adapter for the unquantised base model.")
            folder = server.folder / _subfolder(run)
            folder.mkdir(parents=True, exist_ok=True)
            with self._artifacts.reading(key) as stored:
                for name in _ADAPTER_FILES:
                    shutil.copyfile(stored / name, folder / name)
        except OSError as error:
            raise Invalid(f"Its adapter can't be copied to `folder`: {error.strerror}.") from error


def _remove_folders(server: VllmServer, needed: set[str]) -> None:
    for folder in server.folder.glob(f"{_FOLDER_PREFIX}*"):
        if folder.name not in needed:
            shutil.rmtree(folder, ignore_errors=True)


def _subfolder(run: Run) -> str:
    return f"{_FOLDER_PREFIX}{run.id}"
