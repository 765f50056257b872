"""Agents, champions, decisions and populations as callers see them."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Table, func, select

from evo_controller import store
from evo_controller.champions import contests as champions
from evo_controller.populations import evolution
from evo_controller.tables import Record, agents, contests, decisions, fitness, launches, moves, populations
from evomesh.contracts.controller import AgentsQuery, LineagePage
from evomesh.contracts.events.genes import ranges_for
from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.runs import OPEN_STATES

View = dict[str, Any]

_LINEAGE_PAGE = 200


def agent(sql: Connection, row: Record) -> View:
    champion = store.champion_of(sql, row)
    reports = select(fitness.c.fitness).filter_by(agent=row.number).where(fitness.c.fitness.is_not(None))
    changed_at = sql.scalar(
        select(func.max(decisions.c.decided_at))
        .filter_by(agent=row.number)
        .where(decisions.c.action.in_(("promote", "roll_back")))
    )
    if changed_at:  # earlier reports are about another model
        reports = reports.where(fitness.c.reported_at > changed_at)
    move = _first_move(sql, row)
    return (
        _pick(row, "number", "target", "every", "next_check_at", "training")
        | _name(row)
        | {
            "fitness": sql.scalar(reports.order_by(fitness.c.reported_at.desc()).limit(1)),
            "in_flight": store.in_flight(sql, row),
            "fruitless_runs": row.fruitless,
            "next_gate_level": champions.next_level(sql, row),
            "champion": champion.run_id if champion else None,
            "repository": row.repository,
            "repository_is_current": move is None,
            "repository_problem": move.problem if move else None,
        }
    )


def _first_move(sql: Connection, agent: Record) -> Record | None:
    return sql.execute(select(moves).filter_by(agent=agent.number).order_by(moves.c.number).limit(1)).first()


def population(sql: Connection, row: Record, *, members: bool = False) -> View:
    shown = "number", "population_id", "status", "reason", "generation", "best_run", "best_fitness", "from_run"
    view = _pick(row, *shown, "final_run", "created_at", "updated_at") | _name(store.row(sql, agents, row.agent))
    view["metric"] = evolution.metric_of(row) or "success_rate"
    view["result"] = None if row.status in OPEN_STATES else row.result
    if members:
        view["config"] = row.config | {"genes": ranges_for(row.config["genes"], row.config["training"])}
        view["members"] = list(map(evolution.as_member, evolution.members_of(sql, row, row.generation)))
    return view


def lineage(sql: Connection, page: LineagePage) -> list[View]:
    row = evolution.get(sql, page.population_id)
    query = select(launches).filter_by(population=row.number, kind="member").order_by(launches.c.number)
    found = sql.execute(query.offset(page.skip).limit(_LINEAGE_PAGE))
    return [{"generation": one.generation} | evolution.as_member(one).model_dump() for one in found]


def swarm(sql: Connection) -> View:
    """PMOVES's summary, of the population that runs or else the latest."""
    order = (populations.c.status == "running").desc(), populations.c.number.desc()
    latest = sql.execute(select(populations).order_by(*order).limit(1)).first()
    return {
        "status": "evolving" if latest and latest.status in OPEN_STATES else "idle",
        "population_id": latest and latest.population_id,
        "current_generation": latest.generation if latest else 0,
        "population_size": latest.config["population_size"] if latest else 0,
        "best_fitness": latest and latest.best_fitness,
        "last_evolution": sql.scalar(select(func.max(populations.c.updated_at))),
    }


def listing(kind: str, query: AgentsQuery, sql: Connection) -> View:
    table, show = LISTS[kind]
    owner = table.c.number if table is agents else table.c.agent
    wanted = query.model_dump(include={"environment", "base_model"}, exclude_none=True)
    rows = select(table).where(owner.in_(select(agents.c.number).filter_by(**wanted)))
    if table is contests:
        rows = rows.where(contests.c.status.in_(("won", "rolled_back")))
    if query.before is not None:
        rows = rows.where(table.c.number < query.before)
    found = [show(sql, row) for row in sql.execute(rows.order_by(table.c.number.desc()).limit(query.limit)).all()]
    return {kind: found, "count": len(found)}


def _champion(sql: Connection, row: Record) -> View:
    owner = store.row(sql, agents, row.agent)
    current = owner.champion == row.number
    move = _first_move(sql, owner)
    return (
        _pick(row, "number", "run_id")
        | _name(owner)
        | {
            "status": "champion" if current else "replaced" if row.status == "won" else row.status,
            "gate": Gate.model_validate(row.gate).model_dump(),
            "promoted_at": row.decided_at,
            "repository": owner.repository if current and move is None else None,
            "repository_problem": move.problem if current and move else None,
        }
    )


def _plain(*columns: str) -> Callable[[Connection, Record], View]:
    return lambda sql, row: _pick(row, "number", *columns) | _name(store.row(sql, agents, row.agent))


def _pick(row: Record, *columns: str) -> View:
    return {column: getattr(row, column) for column in columns}


def _name(row: Record) -> View:
    return {"environment": row.environment, "base_model": row.base_model or None}


LISTS: dict[str, tuple[Table, Callable[[Connection, Record], View]]] = {
    "agents": (agents, agent),
    "champions": (contests, _champion),
    "decisions": (decisions, _plain("action", "reason", "explanation", "numbers", "run_id", "decided_at")),
    "fitness": (fitness, _plain("fitness", "source", "reported_at")),
    "populations": (populations, population),
}
