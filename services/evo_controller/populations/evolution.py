"""A population's life, as changes to stored rows. Each member of each generation is one run.

A population is started, advanced one generation at a time, and ended after its winner's test and contest.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, select, update

from evo_controller import run_configs, store
from evo_controller.champions.contests import add_challenger, next_level
from evo_controller.populations import pbt, pilot
from evo_controller.populations.members import (
    NewMember,
    charge,
    check_metric,
    member_fields,
    ranked,
    result_of,
    run_fields,
)
from evo_controller.populations.search import Search
from evo_controller.store import Decision
from evo_controller.tables import OPEN_CONTESTS, Agent, Launch, Population, contests, launches
from evomesh.contracts.events.evolution import EvolutionCompleted, EvolutionGeneration, Member, PopulationState
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import OPEN_STATES, RunRecord
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.run_config import OFFLINE
from evomesh.core.run_metrics import METRICS, Metric, fitness_of
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.storage.rows import all_rows


def get(sql: Connection, population_id: str) -> Population:
    population = store.find(sql, Population, population_id=population_id)
    if population is None:
        raise NotFound(f"There is no population {population_id!r}.")
    return population


def current_members(sql: Connection, population: Population) -> list[Launch]:
    query = select(launches).filter_by(population=population.number, kind="member", generation=population.generation)
    return all_rows(sql, Launch, query.order_by(launches.c.slot))


def all_members(sql: Connection, population: Population) -> list[Launch]:
    query = select(launches).filter_by(population=population.number, kind="member")
    return all_rows(sql, Launch, query.order_by(launches.c.generation, launches.c.slot))


def tokens_spent(members: Sequence[Launch]) -> int | None:
    """Of those that completed. None if an earlier version ran some of them, and did not count."""
    if any(member.outcome == "completed" and member.result is None for member in members):
        return None
    return sum(member.result.tokens for member in members if member.result)


def as_member(launch: Launch) -> Member:
    assert launch.slot is not None
    return Member(
        slot=launch.slot,
        run_id=launch.run_id,
        parent=launch.request.get("resume_run"),
        genes=launch.genes or {},
        status=launch.outcome or "running",
        fitness=launch.fitness,
        solution_loss=launch.result.solution_loss if launch.result else None,
        tokens=launch.result.tokens if launch.result else None,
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
    result = result_of(run) if run else None
    if run and run.result and run.checkpoint and (result or population.config.method == "pbt"):
        metric = population.config.metric
        if metric is None or (metric, run.metric) == ("success_rate", "mean_reward"):
            metric = run.metric
            _set_metric(sql, population, metric)
        scores = run.result.fitness_metrics or {}
        if METRICS[metric].after in scores:
            fitness = fitness_of(metric, scores)
    to_release = None if population.status in OPEN_STATES else True
    store.change(sql, Launch, launch.number, fitness=fitness, result=result, to_release=to_release)


def _set_metric(sql: Connection, population: Population, metric: Metric) -> None:
    """Rewards are graded if any first member finds them so, whichever of them ends first."""
    training = population.config.training | {"metric": metric}
    _change(sql, population, config=population.config.model_copy(update={"training": training}))
    for member in current_members(sql, population):
        if member.fitness is not None and member.result:
            store.change(sql, Launch, member.number, fitness=member.result.mean_reward)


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
        config.training["horizon"] = champion.config.horizon
        if "horizon" in population.config.gene_ranges:
            min_turns, max_turns = population.config.gene_ranges["horizon"]
            config.genes["horizon"] = [min_turns, max_turns]
            config.training["horizon"] = max(int(max_turns), champion.config.horizon)
    from_run = champion.run_id if champion else None
    population = _change(tx.sql, population, status="running", config=config, from_run=from_run)

    if config.method == "pbt":
        members = pbt.first_generation(population)
        size = f"{config.population_size} members"
        numbers: dict[str, Any] = {"steps": pbt.total_steps(config, config.generations)}
    else:
        members = [pilot.first(population)]
        size = f"at most {config.budget:,} tokens"
        numbers = {"tokens": config.budget}
    _launch_generation(tx, population, agent, members)
    store.change(tx.sql, Agent, agent.number, launched_at=now())
    numbers["population_id"] = population.population_id
    explanation = f"The population {population.population_id} begins, with {size}."
    store.add_decision(tx.sql, agent, Decision("train", "evolution", explanation, numbers))


def _end_generation(tx: Transaction, population: Population, agent: Agent) -> None:
    """Once every member has ended, launches the next generation or the winner's test."""
    members = current_members(tx.sql, population)
    if not all(member.outcome for member in members):
        return
    check_metric(population.config)
    is_pilot = _is_pilot(population, members[0])
    needs_warm_start = is_pilot and pilot.has_skipped_warm_start(members[0])
    if not needs_warm_start:  # or this member has only shown the plan
        population = _update_best(tx.sql, population)
    if is_pilot and not needs_warm_start:
        population, members[0] = _adopt_plan(tx.sql, population, members[0])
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

    if needs_warm_start:
        _launch_generation(tx, population, agent, [pilot.with_warm_start(population, charge(members[0]))])
        return
    if population.best_run is None:
        first_error = next((member.error for member in members if member.error), "Their runs were cancelled.")
        _end(tx, population, "failed", f"Every member failed. {first_error}")
        return
    reason = _reason_to_stop(population, any_scored=bool(scores))
    children = [] if reason else _next_generation(tx.sql, population, agent, members)
    if not children:
        winner = store.get_launch(tx.sql, population.best_run)
        _test_winner(tx, population, agent, winner, reason or "Its budget is spent.")
        return
    _release_checkpoints(tx.sql, population, keep={population.best_run, *(child.parent for child in children)})
    _launch_generation(tx, population, agent, children)


def _is_pilot(population: Population, member: Launch) -> bool:
    return population.config.method != "pbt" and "resume_run" not in member.request and member.fitness is not None


def _adopt_plan(sql: Connection, population: Population, member: Launch) -> tuple[Population, Launch]:
    """The pilot's settings become its genes."""
    assert member.result
    population = _change(sql, population, config=pilot.settle(population, member))
    genes = pilot.genes_in(member.result.settings, population.config.gene_ranges, member.genes or {})
    return population, store.change(sql, Launch, member.number, genes=genes)


def _reason_to_stop(population: Population, *, any_scored: bool) -> str | None:
    config = population.config
    if not any_scored:
        return f"Every member of generation {population.generation} failed."
    # A mean reward has no upper bound. Imitation gains from its last generation, also after a perfect validation.
    has_default_target = config.metric != "mean_reward" and config.training.get("algorithm") not in OFFLINE
    has_target = has_default_target or "target" in population.request
    if has_target and population.best_fitness is not None and population.best_fitness >= config.target:
        return f"A member reached the target of {config.target:g}."
    return pbt.reason_to_stop(population) if config.method == "pbt" else None


def _next_generation(sql: Connection, population: Population, agent: Agent, latest: list[Launch]) -> list[NewMember]:
    if population.config.method == "pbt":
        return pbt.next_generation(population, latest)

    members = all_members(sql, population)
    generations = [list(group) for _, group in groupby(members, key=lambda member: member.generation)]
    if pilot.has_skipped_warm_start(members[0]):
        del generations[0]
    champion = store.champion_of(sql, agent)
    champion_genes = None
    if champion and champion.config.algorithm == population.config.training["algorithm"]:
        champion_genes = pilot.genes_in(
            dict(champion.config), population.config.gene_ranges, generations[0][0].genes or {}
        )
    return Search(population, generations, sum(map(charge, members)), champion_genes).next_generation()


def _update_best(sql: Connection, population: Population) -> Population:
    """In a tie between generations, the member that has trained longer is the best."""
    leader = next(iter(ranked(current_members(sql, population))), None)
    best_so_far = -math.inf if population.best_fitness is None else population.best_fitness
    if leader is None or leader.fitness is None or leader.fitness < best_so_far:
        return population
    improved_in = population.generation if leader.fitness > best_so_far else population.improved_in
    return _change(sql, population, best_run=leader.run_id, best_fitness=leader.fitness, improved_in=improved_in)


def _launch_generation(tx: Transaction, population: Population, agent: Agent, members: Sequence[NewMember]) -> None:
    generation = population.generation + 1
    for slot, member in enumerate(members):
        store.launch(
            tx,
            agent,
            "member",
            f"{population.population_id}-g{generation}-m{slot + 1}",
            member_fields(population, member),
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
        tokens=tokens_spent(all_members(tx.sql, population)),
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
