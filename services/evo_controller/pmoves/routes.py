"""The routes that PMOVES's callers know from its controller."""

from typing import TYPE_CHECKING, Any

from fastapi import APIRouter
from sqlalchemy import select

from evo_controller import run_configs, views
from evo_controller.tables import agents, decisions
from evomesh.contracts.events.evolution import EvolutionRequested
from evomesh.core.errors import Invalid
from evomesh.core.validation import validate
from evomesh.infra.service.bodies import Body, described

if TYPE_CHECKING:
    from evo_controller.service import Controller

_SHOWN = {"base_model", "trigger_on_plateau", "plateau_window", "target_fitness", "cooldown_seconds", "daily_runs"}


def router(controller: "Controller") -> APIRouter:
    routes, settings = APIRouter(), controller.settings
    schedule = settings.horizon_schedule  # a wrong one stops the start

    @routes.get("/config")
    def config() -> Any:
        return settings.model_dump(include={"poll_seconds", "sample_limit", "namespace"}) | {
            "rest_url_configured": bool(settings.supabase_url),
            "agentgym": settings.model_dump(include=_SHOWN)
            | {
                "enabled": settings.triggers_enabled,
                "trigger_on_new_constellation": settings.trigger_on_constellation,
                "periodic_training_interval": settings.periodic_cycles,
                "horizon_schedule": schedule,
                "defaults": run_configs.operators(settings),
                "pbt": settings.model_dump(include={"population_size", "interval", "exploit", "explore"}),
            },
        }

    @routes.get("/swarm/status")
    async def status() -> Any:
        return await controller.database.run(views.swarm)

    @routes.post("/swarm/force-evolution", openapi_extra=described(EvolutionRequested))
    async def force(body: Body) -> Any:
        """The body may have the fields of `evolution.requested`. Without one, it is for the agent last heard of."""
        if "environment" not in body:
            latest = select(agents).join(decisions).order_by(decisions.c.number.desc()).limit(1)
            if (agent := await controller.database.run(lambda sql: sql.execute(latest).first())) is None:
                raise Invalid("environment: required, since no agent has been heard of")
            body = {"environment": agent.environment, "base_model": agent.base_model or None} | body
        return await controller.evolve(validate(EvolutionRequested, body))

    return routes
