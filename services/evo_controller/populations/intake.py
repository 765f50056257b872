"""Accepting a request for a population, and filling in its defaults."""

from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, func, select

from evo_controller import run_configs, store
from evo_controller.populations import pbt
from evo_controller.tables import Agent, Population, populations
from evomesh.contracts.controller import PopulationConfig
from evomesh.contracts.events.evolution import EvolutionRequested
from evomesh.contracts.events.wire import Origin
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid
from evomesh.core.settings import Settings
from evomesh.core.validation import validate

# A population does not take these from the agent's settings or the operator's defaults.
_NOT_INHERITED = ("steps", "epochs", "budget", "stages", "patience", "horizon_schedule", "learning_rate", "kl_coef")
_DEFAULT_BUDGET = 1_000_000
_DEFAULT_SIZES = {"evolution": 3, "halving": 4, "random_search": 4}
_TOKENS_PER_VALIDATION_TASK = 3000  # of the budget
_MIN_VALIDATION_TASKS = 32
_MAX_VALIDATION_TASKS = 256


def accept(sql: Connection, request: EvolutionRequested, origin: Origin, settings: Settings) -> Population:
    """Idempotent for a request with an id. The population stays pending while its agent is busy."""
    agent = store.get_or_add_agent(sql, request.environment, request.base_model or settings.base_model)
    sent = _as_sent(request)
    population_id = request.population_id or f"population-{uuid4().hex[:12]}"
    known = store.find(sql, Population, population_id=population_id)
    if known:
        differing = sorted(key for key in sent | known.request if sent.get(key) != known.request.get(key))
        if differing:
            raise Conflict(f"population_id: {population_id} exists with other settings ({', '.join(differing)})")
        return known

    created_at = now()
    return store.add(
        sql,
        Population,
        agent=agent.number,
        population_id=population_id,
        request=sent,
        config=_config(sql, request, agent, settings),
        correlation_id=origin.correlation_id or str(uuid4()),
        status="pending",
        generation=0,
        improved_in=0,
        created_at=created_at,
        updated_at=created_at,
    )


def _as_sent(request: EvolutionRequested) -> dict[str, Any]:
    return request.model_dump(exclude_unset=True, exclude_none=True, exclude={"population_id"})


def _config(sql: Connection, request: EvolutionRequested, agent: Agent, settings: Settings) -> PopulationConfig:
    operator_defaults = run_configs.operator_defaults(settings)
    geometry_config = operator_defaults.pop("geometry_config", None)
    inherited = {
        name: value for name, value in (operator_defaults | agent.training).items() if name not in _NOT_INHERITED
    }
    method = request.implied_method
    if not (request.method or request.budget) and settings.model_fields_set & {"interval", "exploit", "explore"}:
        method = "pbt"
    sent = _as_sent(request) | {"method": method, "training": inherited | request.training}
    filled = validate(EvolutionRequested, sent).model_dump(exclude_none=True)

    defaults = {
        "population_id": None,
        "base_model": None,
        "budget_steps": None,
        "population_size": settings.population_size,
        "interval": settings.interval,
        "exploit": settings.exploit,
        "explore": settings.explore,
        "seed": sql.scalar(select(func.count()).where(populations.c.agent == agent.number)),
    }
    if method != "pbt":
        budget = filled.setdefault("budget", _DEFAULT_BUDGET)
        if "population_size" not in settings.model_fields_set:
            defaults["population_size"] = _DEFAULT_SIZES[method]
        if "validation_tasks" not in sent:
            wanted = budget // _TOKENS_PER_VALIDATION_TASK
            filled["validation_tasks"] = min(max(wanted, _MIN_VALIDATION_TASKS), _MAX_VALIDATION_TASKS)
    config = PopulationConfig.model_validate(defaults | filled | {"geometry_config": geometry_config})
    if pbt.exceeds_budget(config, generations=1):
        raise Invalid(f"budget_steps: one generation alone takes {pbt.total_steps(config, generations=1)} steps")
    return config
