"""The routes that PMOVES's callers know from PMOVES's own controller."""

from datetime import datetime
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel
from sqlalchemy import Connection, func, select

from evo_controller import run_configs, store
from evo_controller.run_configs import RunFields
from evo_controller.tables import Agent, Population, agents, decisions, populations
from evomesh.contracts.controller import START_POPULATION, PopulationDetail
from evomesh.contracts.events.evolution import EvolutionRequested, Exploit, Explore
from evomesh.contracts.runs import OPEN_STATES
from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.infra.service.bodies import Body, openapi_body
from evomesh.infra.service.controller_routes import Call
from evomesh.infra.storage.database import Database
from evomesh.infra.storage.rows import first_row


class PopulationDefaults(BaseModel):
    population_size: int
    interval: int
    exploit: Exploit
    explore: Explore


class AgentGymConfig(BaseModel):
    base_model: str | None
    trigger_on_plateau: bool
    plateau_window: int
    target_fitness: float
    cooldown_seconds: float
    daily_runs: int
    enabled: bool
    trigger_on_new_constellation: bool
    periodic_training_interval: int
    horizon_schedule: list[list[int]]
    defaults: RunFields
    pbt: PopulationDefaults


class ControllerConfig(BaseModel):
    poll_seconds: float
    sample_limit: int
    namespace: str | None
    rest_url_configured: bool
    agentgym: AgentGymConfig


class SwarmStatus(BaseModel):
    """A summary of the population that is running, or else of the latest."""

    status: Literal["evolving", "idle"] = "idle"
    population_id: str | None = None
    current_generation: int = 0
    population_size: int = 0
    best_fitness: float | None = None
    last_evolution: datetime | None = None


def router(settings: Settings, database: Database, call: Call) -> APIRouter:
    routes = APIRouter()
    shown_config = _config_of(settings)  # built now, so that a wrong horizon schedule stops the start

    @routes.get("/config")
    def config() -> ControllerConfig:
        return shown_config

    @routes.get("/swarm/status")
    async def status() -> SwarmStatus:
        return await database.run(_swarm_status)

    @routes.post("/swarm/force-evolution", openapi_extra=openapi_body(EvolutionRequested))
    async def force(body: Body) -> PopulationDetail:
        """Takes the fields of `evolution.requested`. The default agent is the one with the latest decision."""
        if "environment" not in body:
            latest = select(agents).join(decisions).order_by(decisions.c.number.desc()).limit(1)
            agent = await database.run(lambda sql: first_row(sql, Agent, latest))
            if agent is None:
                raise Invalid("environment: required, since no agent has been heard of")
            body = store.name_of(agent) | body
        if "budget" not in body:  # PMOVES expects the population that `/config` describes
            body = {"method": "pbt"} | body
        return await call(START_POPULATION, validate(EvolutionRequested, body))

    return routes


def _config_of(settings: Settings) -> ControllerConfig:
    """The fields that are not named here have the name of their setting."""
    values = dict(settings)
    agentgym = values | {
        "enabled": settings.triggers_enabled,
        "trigger_on_new_constellation": settings.trigger_on_constellation,
        "periodic_training_interval": settings.periodic_cycles,
        "horizon_schedule": settings.horizon_schedule,
        "defaults": run_configs.operator_defaults(settings),
        "pbt": values,
    }
    derived = {"rest_url_configured": bool(settings.supabase_url), "agentgym": agentgym}
    return ControllerConfig.model_validate(values | derived)


def _swarm_status(sql: Connection) -> SwarmStatus:
    running_first = (populations.c.status == "running").desc()
    query = select(populations).order_by(running_first, populations.c.number.desc()).limit(1)
    population = first_row(sql, Population, query)
    if population is None:
        return SwarmStatus()
    return SwarmStatus(
        status="evolving" if population.status in OPEN_STATES else "idle",
        population_id=population.population_id,
        current_generation=population.generation,
        population_size=population.config.population_size,
        best_fitness=population.best_fitness,
        last_evolution=sql.scalar(select(func.max(populations.c.updated_at))),
    )
