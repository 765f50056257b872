"""Population-based training, as changes to stored rows. Each member of each generation is one run.

A population is accepted, started, advanced one generation at a time, and ended after its winner's test and contest.
"""

import math
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, func, select, update

from evo_controller import run_configs, store
from evo_controller.champions.contests import add_challenger, next_level
from evo_controller.populations.rules import (
    NewMember,
    breed,
    check_metric,
    exceeds_budget,
    first_generation,
    reason_to_stop,
    run_fields,
    total_steps,
)
from evo_controller.store import Decision
from evo_controller.tables import OPEN_CONTESTS, Agent, Launch, Population, contests, launches, populations
from evomesh.contracts.controller import PopulationConfig
from evomesh.contracts.events.evolution import (
    EvolutionCompleted,
    EvolutionGeneration,
    EvolutionRequested,
    Member,
    PopulationState,
)
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import OPEN_STATES, RunRecord
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.run_metrics import METRICS, fitness_of
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.storage.rows import all_rows

# A population does not take these from the agent's settings or the operator's defaults.
_NOT_INHERITED = ("steps", "epochs", "patience", "horizon_schedule", "learning_rate", "kl_coef")


def get(sql: Connection, population_id: str) -> Population:
    population = store.find(sql, Population, population_id=population_id)
    if population is None:
        raise NotFound(f"There is no population {population_id!r}.")
    return population


def current_members(sql: Connection, population: Population) -> list[Launch]:
    query = select(launches).filter_by(population=population.number, kind="member", generation=population.generation)
    return all_rows(sql, Launch, query.order_by(launches.c.slot))


def as_member(launch: Launch) -> Member:
    assert launch.slot is not None
    return Member(
        slot=launch.slot,
        run_id=launch.run_id,
        parent=launch.request.get("resume_run"),
        genes=launch.genes or {},
        status=launch.outcome or "running",
        fitness=launch.fitness,
    )


def accept(sql: Connection, request: EvolutionRequested, origin: Origin, settings: Settings) -> Population:
    """Idempotent for a request with an id. The population stays pending while its agent is busy."""
    agent = store.get_or_add_agent(sql, request.environment, request.base_model or settings.base_model)
    sent = request.model_dump(exclude_unset=True, exclude_none=True, exclude={"population_id"})
    population_id = request.population_id or f"population-{uuid4().hex[:12]}"
    known = store.find(sql, Population, population_id=population_id)
    if known:
        differing = sorted(key for key in sent | known.request if sent.get(key) != known.request.get(key))
        if differing:
            raise Conflict(f"population_id: {population_id} exists with other settings ({', '.join(differing)})")
        return known

    operator_defaults = run_configs.operator_defaults(settings)
    geometry_config = operator_defaults.pop("geometry_config", None)
    inherited = {
        name: value for name, value in (operator_defaults | agent.training).items() if name not in _NOT_INHERITED
    }
    defaults = {
        "population_size": settings.population_size,
        "interval": settings.interval,
        "exploit": settings.exploit,
        "explore": settings.explore,
        "seed": sql.scalar(select(func.count()).where(populations.c.agent == agent.number)),
    }
    filled = validate(EvolutionRequested, defaults | sent | {"training": inherited | request.training})
    config = PopulationConfig(**filled.model_dump(), geometry_config=geometry_config)
    if exceeds_budget(config, generations=1):
        raise Invalid(f"budget_steps: one generation alone takes {total_steps(config, generations=1)} steps")

    created_at = now()
    return store.add(
        sql,
        Population,
        agent=agent.number,
        population_id=population_id,
        request=sent,
        config=config,
        correlation_id=origin.correlation_id or str(uuid4()),
        status="pending",
        generation=0,
        improved_in=0,
        created_at=created_at,
        updated_at=created_at,
    )


def advance(tx: Transaction, number: int) -> None:
    """Takes the population's next step, if one is due."""
    population = store.get(tx.sql, Population, number)
    agent = store.get(tx.sql, Agent, population.agent)
    try:
        with tx.sql.begin_nested():
            if population.status == "pending" and not store.in_flight(tx.sql, agent, count_pending_populations=False):
                _start(tx, population, agent)
            elif population.status == "running" and population.final_run:
                _finish(tx, population, store.get_launch(tx.sql, population.final_run))
            elif population.status == "running":
                _end_generation(tx, population, agent)
    except Invalid as error:
        _end(tx, population, "failed", f"The settings for its runs don't go together: {error}")


def cancel(tx: Transaction, population_id: str) -> Population:
    population = get(tx.sql, population_id)
    is_winner_tested = population.status == "running" and population.result is not None
    if population.status in ("completed", "failed") or is_winner_tested:
        raise Conflict(f"Population {population_id} has ended already.")
    if population.status in OPEN_STATES:
        tx.sql.execute(update(launches).filter_by(population=population.number, outcome=None).values(to_cancel=True))
        _end(tx, _update_best(tx.sql, population), "cancelled", "Cancelled on request.")
    return get(tx.sql, population_id)


def member_ended(sql: Connection, launch: Launch, run: RunRecord | None) -> None:
    """Only a member with a finished checkpoint has a fitness, and can be a parent."""
    assert launch.population
    population = store.get(sql, Population, launch.population)
    fitness = None
    if run and run.result and run.checkpoint:
        metric = population.config.metric
        if metric is None:  # the first member to end decides the metric for all
            metric = run.metric
            training = population.config.training | {"metric": metric}
            _change(sql, population, config=population.config.model_copy(update={"training": training}))
        scores = run.result.fitness_metrics or {}
        if METRICS[metric].after in scores:
            fitness = fitness_of(metric, scores)
    to_release = None if population.status in OPEN_STATES else True
    store.change(sql, Launch, launch.number, fitness=fitness, to_release=to_release)


def winner_tested(sql: Connection, launch: Launch, run: RunRecord | None) -> None:
    assert launch.population
    if run is None or run.result is None or store.get(sql, Population, launch.population).status != "running":
        return
    scores = run.result.fitness_metrics or {}
    result = {
        "task_success_rate": scores.get("task_success_rate"),
        "baseline_success_rate": scores.get("baseline_success_rate"),
        "score": scores[METRICS[run.metric].after],
        "baseline_score": scores[METRICS[run.metric].before],
    }
    store.change(sql, Population, launch.population, result=result)
    add_challenger(sql, store.get(sql, Agent, launch.agent), run)


def _start(tx: Transaction, population: Population, agent: Agent) -> None:
    champion = store.champion_of(tx.sql, agent)
    config = population.config.model_copy(deep=True)
    config.training = run_configs.from_champion(champion.config if champion else None, config.training)
    if champion and "horizon" not in config.training and "horizon_schedule" not in config.training:
        # The contest gives both models at least the champion's turns, so the winner is tested with as many.
        min_turns, max_turns = config.gene_ranges["horizon"]
        config.genes["horizon"] = [min_turns, max_turns]
        config.training["horizon"] = max(int(max_turns), champion.config.horizon)
    from_run = champion.run_id if champion else None
    population = _change(tx.sql, population, status="running", config=config, from_run=from_run)

    _launch_generation(tx, population, agent, first_generation(population))
    store.change(tx.sql, Agent, agent.number, launched_at=now())
    explanation = f"The population {population.population_id} begins, with {config.population_size} members."
    numbers = {"steps": total_steps(config, config.generations)}
    store.add_decision(tx.sql, agent, Decision("train", "evolution", explanation, numbers))


def _end_generation(tx: Transaction, population: Population, agent: Agent) -> None:
    """Once every member has ended, launches the next generation or the winner's test."""
    members = current_members(tx.sql, population)
    if not all(member.outcome for member in members):
        return
    check_metric(population.config)
    population = _update_best(tx.sql, population)
    scores = [member.fitness for member in members if member.fitness is not None]
    event = EvolutionGeneration(
        population_id=population.population_id,
        environment=agent.environment,
        generation=population.generation,
        best_fitness=max(scores, default=None),
        members=[as_member(member) for member in members],
        timestamp=now(),
    )
    tx.send(event, Origin(population.correlation_id))

    if population.best_run is None:
        first_error = next((member.error for member in members if member.error), "Their runs were cancelled.")
        _end(tx, population, "failed", f"Every member failed. {first_error}")
        return
    reason = reason_to_stop(population, any_scored=bool(scores))
    if reason:
        _test_winner(tx, population, agent, store.get_launch(tx.sql, population.best_run), reason)
        return
    children = breed(population, members)
    _release_checkpoints(tx.sql, population, keep={population.best_run, *(child.parent for child in children)})
    _launch_generation(tx, population, agent, children)


def _update_best(sql: Connection, population: Population) -> Population:
    """In a tie between generations, the member that has trained longer is the best."""
    scores = {
        member.run_id: member.fitness for member in current_members(sql, population) if member.fitness is not None
    }
    if not scores:
        return population
    leader = max(scores, key=lambda run_id: scores[run_id])
    best_so_far = -math.inf if population.best_fitness is None else population.best_fitness
    if scores[leader] < best_so_far:
        return population
    improved_in = population.generation if scores[leader] > best_so_far else population.improved_in
    return _change(sql, population, best_run=leader, best_fitness=scores[leader], improved_in=improved_in)


def _launch_generation(tx: Transaction, population: Population, agent: Agent, members: Sequence[NewMember]) -> None:
    generation = population.generation + 1
    for slot, member in enumerate(members):
        fields = run_fields(population, member) | {
            "eval_split": "validation",
            "eval_tasks": population.config.validation_tasks,
            "steps": population.config.interval,
            # The population decides when to stop, so a member never stops early.
            "patience": 100_000,
            "early_stopping": 0,
        }
        fields.setdefault("validate_every", 0)  # a generation ends in a validation anyway
        store.launch(
            tx,
            agent,
            "member",
            f"{population.population_id}-g{generation}-m{slot + 1}",
            fields,
            Origin(population.correlation_id),
            population=population.number,
            generation=generation,
            slot=slot,
            genes=member.genes,
        )
    _change(tx.sql, population, generation=generation)


def _test_winner(tx: Transaction, population: Population, agent: Agent, winner: Launch, reason: str) -> None:
    """The winner is tested on the test tasks, which played no part in choosing it."""
    fields = run_fields(population, NewMember(winner.genes or {}, parent=winner.run_id))
    fields |= {"steps": 0, "gate_level": next_level(tx.sql, agent)}
    run_id = f"{population.population_id}-winner"
    store.launch(tx, agent, "final", run_id, fields, Origin(population.correlation_id), population=population.number)
    _change(tx.sql, population, final_run=run_id, reason=reason)
    _release_checkpoints(tx.sql, population, keep={winner.run_id})


def _finish(tx: Transaction, population: Population, test: Launch) -> None:
    """Ends the population once the winner's test has failed, or its contest is decided."""
    if test.outcome in ("failed", "cancelled"):
        _end(tx, population, "failed", f"The winner could not be tested. {test.error or 'Its run was cancelled.'}")
        return
    status = tx.sql.scalar(select(contests.c.status).filter_by(run_id=test.run_id))
    if status is None or status in OPEN_CONTESTS:
        return
    assert population.result
    assert population.reason
    promoted = status in ("won", "rolled_back")
    _end(tx, population, "completed", population.reason, promoted, training_run_id=test.run_id, **population.result)


def _end(
    tx: Transaction,
    population: Population,
    status: PopulationState,
    reason: str,
    promoted: bool = False,
    **winner_fields: Any,
) -> None:
    event = EvolutionCompleted(
        population_id=population.population_id,
        environment=population.config.environment,
        status=status,
        reason=reason,
        generations=population.generation,
        metric=population.config.metric,
        best_fitness=population.best_fitness,
        promoted=promoted,
        timestamp=now(),
        **winner_fields,
    )
    tx.send(event, Origin(population.correlation_id))
    _change(tx.sql, population, status=status, reason=reason, result=event.as_sent())
    if status == "completed":
        _release_checkpoints(tx.sql, population, keep=set())
        return
    # The best member was not tested, so it keeps its checkpoint for `resume_run`.
    _release_checkpoints(tx.sql, population, keep={population.best_run})
    if population.status == "running":
        store.start_cooldown(tx.sql, population.agent, gained=False)


def _release_checkpoints(sql: Connection, population: Population, keep: set[str | None]) -> None:
    """Marks the members that have ended. The run tracker then tells the coordinator."""
    unreleased = update(launches).filter_by(population=population.number, kind="member", to_release=None)
    unneeded = unreleased.where(launches.c.outcome.is_not(None), launches.c.run_id.not_in(keep - {None}))
    sql.execute(unneeded.values(to_release=True))


def _change(sql: Connection, population: Population, **values: object) -> Population:
    return store.change(sql, Population, population.number, updated_at=now(), **values)
