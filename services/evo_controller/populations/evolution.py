"""Population-based training, as changes to stored rows. Each member's interval is one run."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, func, insert, select, update

from evo_controller import run_configs, store
from evo_controller.champions import contests as champions
from evo_controller.monitoring.triggers import Decision
from evo_controller.populations import breeding
from evo_controller.tables import Record, agents, contests, launches, populations
from evomesh.contracts.events.evolution import EvolutionCompleted, EvolutionGeneration, EvolutionRequested, Member
from evomesh.contracts.events.genes import WEIGHT, Genes, express, ranges_for
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import OPEN_STATES, RunRecord
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.run_metrics import METRICS, Metric, fitness_of
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.infra.messaging.mailbox import Transaction

_FROM_SETTINGS = ("population_size", "interval", "exploit", "explore")
_NOT_INHERITED = ("steps", "epochs", "patience", "horizon_schedule", "learning_rate", "kl_coef")


def get(sql: Connection, population_id: str) -> Record:
    if (population := sql.execute(select(populations).filter_by(population_id=population_id)).first()) is None:
        raise NotFound(f"There is no population {population_id!r}.")
    return population


def members_of(sql: Connection, population: Record, generation: int) -> Sequence[Record]:
    query = select(launches).filter_by(population=population.number, kind="member", generation=generation)
    return sql.execute(query.order_by(launches.c.slot)).all()


def as_member(launch: Record) -> Member:
    facts = {name: getattr(launch, name) for name in ("slot", "run_id", "genes", "fitness")}
    return Member(parent=launch.request.get("resume_run"), status=launch.outcome or "running", **facts)


def accept(tx: Transaction, agent: Record, request: EvolutionRequested, origin: Origin, settings: Settings) -> Record:
    """One with a known id is that population. It waits while its agent has something else in flight."""
    sent = request.model_dump(exclude_unset=True, exclude_none=True, exclude={"population_id"})
    population_id = request.population_id or f"population-{uuid4().hex[:12]}"
    if known := tx.sql.execute(select(populations).filter_by(population_id=population_id)).first():
        if differing := sorted(key for key in sent | known.request if sent.get(key) != known.request.get(key)):
            raise Conflict(f"population_id: {population_id} exists with other settings ({', '.join(differing)})")
        return known
    defaults = run_configs.operators(settings)
    geometry = defaults.pop("geometry_config", None)
    inherited = {name: value for name, value in (defaults | agent.training).items() if name not in _NOT_INHERITED}
    earlier = tx.sql.scalar(select(func.count()).where(populations.c.agent == agent.number))
    filled = {name: getattr(settings, name) for name in _FROM_SETTINGS} | {"seed": earlier} | sent
    config = validate(EvolutionRequested, filled | {"training": inherited | request.training}).model_dump()
    if config["budget_steps"] and _cost(config, 1) > config["budget_steps"]:
        raise Invalid(f"budget_steps: one generation alone takes {_cost(config, 1)} steps")
    values = {
        "agent": agent.number,
        "population_id": population_id,
        "request": sent,
        "config": config | {"geometry_config": geometry},
        "correlation_id": origin.correlation_id or str(uuid4()),
        "status": "pending",
        **dict.fromkeys(("generation", "improved_in"), 0),
        **dict.fromkeys(("created_at", "updated_at"), now()),
    }
    return tx.sql.execute(insert(populations).values(values).returning(populations)).one()


def advance(tx: Transaction, number: int) -> None:
    """Take the next step, if one is due."""
    population = store.row(tx.sql, populations, number)
    agent = store.row(tx.sql, agents, population.agent)
    try:
        with tx.sql.begin_nested():
            if population.status == "pending" and not store.in_flight(tx.sql, agent, waiting_counts=False):
                _begin(tx, population, agent)
            elif population.status == "running":
                (_conclude if population.final_run else _breed)(tx, population, agent)
    except Invalid as error:
        _end(tx, population, "failed", f"The settings for its runs don't go together: {error}")


def member_ended(sql: Connection, launch: Record, run: RunRecord | None) -> None:
    """Only a member with a finished checkpoint has a fitness, and can be a parent."""
    population = store.row(sql, populations, launch.population)
    fitness = None
    if run and run.result and run.checkpoint:
        metric = metric_of(population)
        if metric is None:  # the first member to end settles it for all
            metric = run.metric
            training = population.config["training"] | {"metric": metric}
            _change(sql, population, config=population.config | {"training": training})
        if METRICS[metric].after in run.result["fitness_metrics"]:
            fitness = fitness_of(metric, run.result["fitness_metrics"])
    over = population.status not in OPEN_STATES
    store.change(sql, launches, launch.number, fitness=fitness, spare=over or None)


def metric_of(population: Record) -> Metric | None:
    metric: Metric | None = population.config["training"].get("metric")
    return metric


def winner_tested(sql: Connection, launch: Record, run: RunRecord | None) -> None:
    if run and run.result and store.row(sql, populations, launch.population).status == "running":
        fitness = run.result["fitness_metrics"]
        names = METRICS[run.metric]
        scores = {name: fitness.get(name) for name in ("task_success_rate", "baseline_success_rate")}
        scores |= {"score": fitness[names.after], "baseline_score": fitness[names.before]}
        store.change(sql, populations, launch.population, result=scores)
        champions.enter(sql, store.row(sql, agents, launch.agent), run)


def cancel(tx: Transaction, population_id: str) -> Record:
    population = get(tx.sql, population_id)
    if population.status in ("completed", "failed") or (population.status == "running" and population.result):
        raise Conflict(f"Population {population_id} has ended already.")
    if population.status in OPEN_STATES:
        tx.sql.execute(update(launches).filter_by(population=population.number, outcome=None).values(unwanted=True))
        _end(tx, _with_best(tx.sql, population), "cancelled", "Cancelled on request.")
    return get(tx.sql, population_id)


def _begin(tx: Transaction, population: Record, agent: Record) -> None:
    champion, config = store.champion_of(tx.sql, agent), population.config
    config = config | {"training": run_configs.after(champion.recipe if champion else None, config["training"])}
    if champion and not config["training"].keys() & {"horizon", "horizon_schedule"}:
        # It will be judged with at least the champion's turns, so it is tested with as many.
        turns = ranges_for(config["genes"], config["training"])["horizon"]
        config["genes"] = config["genes"] | {"horizon": list(turns)}
        config["training"]["horizon"] = max(int(turns[1]), champion.recipe["horizon"])
    population = _change(tx.sql, population, status="running", config=config, from_run=champion and champion.run_id)
    genes = breeding.founders(
        ranges_for(config["genes"], config["training"]), config["population_size"], _chance(population)
    )
    _launch_generation(tx, population, agent, [(one, None) for one in genes])
    store.change(tx.sql, agents, agent.number, launched_at=now())
    words = f"The population {population.population_id} begins, with {len(genes)} members."
    store.note(tx.sql, agent, Decision("train", "evolution", words, {"steps": _cost(config, config["generations"])}))


def _breed(tx: Transaction, population: Record, agent: Record) -> None:
    members, config = members_of(tx.sql, population, population.generation), population.config
    if not all(member.outcome for member in members):
        return
    if metric_of(population) == "mean_reward" and any(name.startswith(WEIGHT) for name in config["genes"]):
        raise Invalid("reward weights can't evolve while the mean reward is the fitness. Set training.metric")
    if metric_of(population) == "loss" and not config["training"].get("warm_start"):
        raise Invalid("members train with RL, and free text has no reward. Upload the tasks with a scorer")
    population, scored = _with_best(tx.sql, population), [one.fitness for one in members if one.fitness is not None]
    event = EvolutionGeneration(
        population_id=population.population_id,
        environment=agent.environment,
        generation=population.generation,
        best_fitness=max(scored, default=None),
        members=list(map(as_member, members)),
        timestamp=now(),
    )
    tx.send(event, Origin(population.correlation_id))

    if population.best_run is None:
        errors = (member.error for member in members if member.error)
        return _end(tx, population, "failed", f"Every member failed. {next(errors, 'Their runs were cancelled.')}")
    if reason := _reason_to_stop(population, bool(scored)):
        return _test_winner(tx, population, agent, reason)
    rng, ranges = _chance(population), ranges_for(config["genes"], config["training"])
    chosen = [
        members[slot] for slot in breeding.parents([member.fitness for member in members], config["exploit"], rng)
    ]
    heirs = [
        (
            parent.genes if parent.slot == slot else breeding.mutate(parent.genes, ranges, config["explore"], rng),
            parent.run_id,
        )
        for slot, parent in enumerate(chosen)
    ]
    _release(tx.sql, population, but={population.best_run, *(parent.run_id for parent in chosen)})
    return _launch_generation(tx, population, agent, heirs)


def _with_best(sql: Connection, population: Record) -> Record:
    """Of equals, the one that has trained longer."""
    scored = [member for member in members_of(sql, population, population.generation) if member.fitness is not None]
    leader = max(scored, key=lambda member: member.fitness, default=None)
    best = -math.inf if population.best_run is None else population.best_fitness
    if leader is None or leader.fitness < best:
        return population
    improved_in = population.generation if leader.fitness > best else population.improved_in
    return _change(sql, population, best_run=leader.run_id, best_fitness=leader.fitness, improved_in=improved_in)


def _reason_to_stop(population: Record, any_fit: bool) -> str | None:
    config, generation = population.config, population.generation
    has_target = metric_of(population) != "mean_reward" or "target" in population.request  # a reward has no top
    reasons = (
        (not any_fit, f"Every member of generation {generation} failed."),
        (
            has_target and population.best_fitness >= config["target"],
            f"A member reached the target of {config['target']:g}.",
        ),
        (generation >= config["generations"], f"It has had its {generation} generations."),
        (_cost(config, generation + 1) > (config["budget_steps"] or float("inf")), "Its budget of steps is spent."),
        (
            generation - population.improved_in >= config["patience"],
            f"{config['patience']} generations had no new best.",
        ),
    )
    return next((reason for applies, reason in reasons if applies), None)


def _launch_generation(
    tx: Transaction, population: Record, agent: Record, heirs: Sequence[tuple[Genes, str | None]]
) -> None:
    config, generation = population.config, population.generation + 1
    for slot, (genes, parent) in enumerate(heirs):
        fields = _fields(population, genes, parent) | {
            "eval_split": "validation",
            "eval_tasks": config["validation_tasks"],
        }
        # Early stopping is the population's, and a generation ends in a validation anyway.
        fields |= {"steps": config["interval"], "patience": 100_000}
        fields.setdefault("validate_every", 0)
        fields["early_stopping"] = 0
        place = {"population": population.number, "generation": generation, "slot": slot, "genes": genes}
        run_id = f"{population.population_id}-g{generation}-m{slot + 1}"
        store.launch(tx, agent, "member", run_id, fields, Origin(population.correlation_id), **place)
    _change(tx.sql, population, generation=generation)


def _test_winner(tx: Transaction, population: Record, agent: Record, reason: str) -> None:
    """On tasks that played no part in choosing it."""
    winner = tx.sql.execute(select(launches).filter_by(run_id=population.best_run)).one()
    fields = _fields(population, winner.genes, winner.run_id) | {
        "steps": 0,
        "gate_level": champions.next_level(tx.sql, agent),
    }
    run_id, origin = f"{population.population_id}-winner", Origin(population.correlation_id)
    store.launch(tx, agent, "final", run_id, fields, origin, population=population.number)
    _release(tx.sql, _change(tx.sql, population, final_run=run_id, reason=reason), but={winner.run_id})


def _conclude(tx: Transaction, population: Record, agent: Record) -> None:
    final = tx.sql.execute(select(launches).filter_by(run_id=population.final_run)).one()
    if final.outcome in ("failed", "cancelled"):
        _end(tx, population, "failed", f"The winner could not be tested. {final.error or 'Its run was cancelled.'}")
    elif (status := tx.sql.scalar(select(contests.c.status).filter_by(run_id=final.run_id))) not in (None, "pending"):
        tested = population.result | {"training_run_id": final.run_id, "promoted": status in ("won", "rolled_back")}
        _end(tx, population, "completed", population.reason, **tested)


def _end(tx: Transaction, population: Record, status: Any, reason: str, **tested: Any) -> None:
    tested.setdefault("promoted", False)
    event = EvolutionCompleted(
        population_id=population.population_id,
        environment=population.config["environment"],
        status=status,
        reason=reason,
        generations=population.generation,
        metric=metric_of(population),
        best_fitness=population.best_fitness,
        timestamp=now(),
        **tested,
    )
    tx.send(event, Origin(population.correlation_id))
    _change(tx.sql, population, status=status, reason=reason, result=event.as_sent())
    # Unless it was tested, the best member keeps its checkpoint for `resume_run`.
    _release(tx.sql, population, but=set() if status == "completed" else {population.best_run})
    if status != "completed" and population.status == "running":
        store.rest(tx.sql, population.agent, gained=False)


def _fields(population: Record, genes: Genes, parent: str | None) -> dict[str, Any]:
    config = population.config
    fields: dict[str, Any] = {"algorithm": "grpo"}  # also on a task file: the genes and the budget are those of RL
    fields |= express(genes, ranges_for(config["genes"], config["training"]), config["training"])
    fields |= {"resume_run": parent, "warm_start": None} if parent else {"from_run": population.from_run}
    shared = {name: config[name] for name in ("seed", "geometry_config")}  # one seed: members meet the same tasks
    return fields | shared | {"population_id": population.population_id, "trigger_reason": "evolution"}


def _release(sql: Connection, population: Record, but: set[str | None]) -> None:
    ended = update(launches).filter_by(population=population.number, kind="member", spare=None)
    sql.execute(ended.where(launches.c.outcome.is_not(None), launches.c.run_id.not_in(but - {None})).values(spare=True))


def _cost(config: dict[str, Any], generations: int) -> int:
    return int(config["population_size"] * (config["interval"] * generations + config["training"].get("warm_start", 0)))


def _chance(population: Record) -> Random:
    return Random(f"{population.config['seed']}/{population.generation}")


def _change(sql: Connection, population: Record, **values: Any) -> Record:
    return store.change(sql, populations, population.number, updated_at=now(), **values)
