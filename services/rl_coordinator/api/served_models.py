"""Which run and which weights a request's `model` names."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection, select

from evomesh.contracts.controller import LIST_AGENTS, AgentInfo, AgentsQuery
from evomesh.contracts.serving import ServedModel
from evomesh.core.completions import ChatRequestError
from evomesh.core.errors import Conflict, Invalid, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.service import Service
from rl_coordinator.runs import configs, lifecycle, lineage
from rl_coordinator.tables import Run, runs

_LOADING_SETTINGS = {"tune", "lora_rank", "lora_experts", "load_in_4bit", "memory_budget_gb", "thinking"}
_MAX_AGENTS = 500


@dataclass(frozen=True)
class Version:
    model: ServedModel
    system_prompt: str | None


class ServedModels:
    def __init__(self, service: Service) -> None:
        self._database = service.database
        self._bus = service.bus
        self._last_agents: dict[str, list[AgentInfo]] = {}  # by environment, for while the controller is away

    async def find(self, name: str) -> tuple[Version, AgentInfo | None]:
        """A run's id goes before an environment's name, which gives the champion and its agent."""
        run = await self._database.run_grouped(partial(lifecycle.find, run_id=name))
        if run:
            return _version(run), None
        agent = await self._agent_of(name)
        assert agent.champion
        return await self.version(agent.champion), agent

    async def version(self, run_id: str) -> Version:
        return _version(await self._database.run_grouped(partial(lifecycle.get, run_id=run_id)))

    async def names(self) -> list[str]:
        environments: list[str] = []
        with suppress(Unavailable):
            environments = list(dict.fromkeys(agent.environment for agent in await self._with_champions(None)))
        return [*environments, *await self._database.run(_newest_completed_runs)]

    async def _agent_of(self, name: str) -> AgentInfo:
        message = f"There is no run {shorten(name, 100)!r}, and no champion in an environment of that name."
        try:
            agents = await self._with_champions(name)
        except Invalid:  # no environment can have that name
            agents = []
        except Unavailable as error:
            agents = self._last_agents.get(name, [])
            message += f" {error}"
        if len(agents) == 1:
            self._last_agents[name] = agents
            return agents[0]
        self._last_agents.pop(name, None)
        if agents:
            run_ids = ", ".join(str(agent.champion) for agent in agents)
            message = f"{name} has a champion for each of several base models. Name one: {run_ids}."
        raise ChatRequestError(message, status=404, code="model_not_found", param="model")

    async def _with_champions(self, environment: str | None) -> list[AgentInfo]:
        query = validate(AgentsQuery, {"environment": environment, "limit": _MAX_AGENTS})
        reply = await call_method(self._bus, LIST_AGENTS, query, timeout=2)
        return [agent for agent in reply.agents if agent.champion]


def _newest_completed_runs(sql: Connection) -> list[str]:
    completed = select(runs.c.run_id).where(runs.c.status == "completed", runs.c.checkpoint.is_not(None))
    return list(sql.scalars(completed.order_by(runs.c.number.desc()).limit(100)))


def _version(run: Run) -> Version:
    weights = lineage.weights_of(run)
    if not (run.setup or run.revision or weights):
        raise Conflict(f"Run {run.run_id} is {run.status}, and has not loaded its model.")
    if run.files_left or (run.step and not run.checkpoint):
        raise Conflict(f"Run {run.run_id} has no checkpoint any more.")
    config = RunConfig(
        **configs.training_config(run).model_dump(include=_LOADING_SETTINGS),
        max_new_tokens=run.setup.max_new_tokens if run.setup else None,
    )
    model = ServedModel(
        run_id=run.run_id, base_model=run.config["base_model"], revision=run.revision, weights=weights, config=config
    )
    return Version(model, configs.config_with_best_prompt(run).system_prompt)
