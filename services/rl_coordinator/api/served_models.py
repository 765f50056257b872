"""Which run and which weights a request's `model` names."""

from contextlib import suppress
from functools import partial

from sqlalchemy import Connection, select

from evomesh.contracts.controller import LIST_AGENTS, AgentsQuery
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


class ServedModels:
    def __init__(self, service: Service) -> None:
        self._database = service.database
        self._bus = service.bus
        self._last_champions: dict[str, list[str]] = {}  # by environment, for while the controller is away

    async def find(self, name: str) -> tuple[ServedModel, str | None]:
        """The model, and its run's system prompt. A run's id goes before an environment's name."""
        run = await self._database.run_grouped(partial(lifecycle.find, run_id=name))
        if run is None:
            run = await self._database.run_grouped(partial(lifecycle.get, run_id=await self._champion_of(name)))
        return _served_model(run), configs.config_with_best_prompt(run).system_prompt

    async def names(self) -> list[str]:
        environments: list[str] = []
        with suppress(Unavailable):
            environments = list(await self._champions(None))
        return [*environments, *await self._database.run(_newest_completed_runs)]

    async def _champion_of(self, name: str) -> str:
        message = f"There is no run {shorten(name, 100)!r}, and no champion in an environment of that name."
        try:
            run_ids = (await self._champions(name)).get(name, [])
        except Invalid:  # no environment can have that name
            run_ids = []
        except Unavailable as error:
            run_ids = self._last_champions.get(name, [])
            message += f" {error}"
        if len(run_ids) == 1:
            self._last_champions[name] = run_ids
            return run_ids[0]
        self._last_champions.pop(name, None)
        if run_ids:
            message = f"{name} has a champion for each of several base models. Name one: {', '.join(run_ids)}."
        raise ChatRequestError(message, status=404, code="model_not_found", param="model")

    async def _champions(self, environment: str | None) -> dict[str, list[str]]:
        """The champions' run ids, by environment."""
        query = validate(AgentsQuery, {"environment": environment, "limit": _MAX_AGENTS})
        reply = await call_method(self._bus, LIST_AGENTS, query, timeout=2)
        champions: dict[str, list[str]] = {}
        for agent in reply.agents:
            if agent.champion:
                champions.setdefault(agent.environment, []).append(agent.champion)
        return champions


def _newest_completed_runs(sql: Connection) -> list[str]:
    completed = select(runs.c.run_id).where(runs.c.status == "completed", runs.c.checkpoint.is_not(None))
    return list(sql.scalars(completed.order_by(runs.c.number.desc()).limit(100)))


def _served_model(run: Run) -> ServedModel:
    weights = lineage.weights_of(run)
    if not (run.setup or run.revision or weights):
        raise Conflict(f"Run {run.run_id} is {run.status}, and has not loaded its model.")
    if run.files_left or (run.step and not run.checkpoint):
        raise Conflict(f"Run {run.run_id} has no checkpoint any more.")
    config = RunConfig(
        **configs.training_config(run).model_dump(include=_LOADING_SETTINGS),
        max_new_tokens=run.setup.max_new_tokens if run.setup else None,
    )
    return ServedModel(
        run_id=run.run_id, base_model=run.config["base_model"], revision=run.revision, weights=weights, config=config
    )
