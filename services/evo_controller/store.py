"""The rows that every part of the controller reads and writes: agents, decisions and launched runs."""

import logging
from dataclasses import asdict
from typing import Any, Literal

from sqlalchemy import Connection, Table, delete, insert, select, true, update

from evo_controller.monitoring.triggers import Decision
from evo_controller.tables import (
    Record,
    agents,
    constellations,
    contests,
    decisions,
    fitness,
    launches,
    moves,
    populations,
    unverified_completions,
)
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import OPEN_STATES
from evomesh.core.clock import now
from evomesh.core.errors import Conflict
from evomesh.core.logs import about
from evomesh.core.text import storable
from evomesh.core.validation import validate
from evomesh.infra.messaging.mailbox import Transaction

log = logging.getLogger(__name__)

Kind = Literal["retrain", "check", "defence", "member", "final"]


def row(sql: Connection, table: Table, number: int) -> Record:
    return sql.execute(select(table).where(table.c.number == number)).one()


def change(sql: Connection, table: Table, number: int, /, **values: Any) -> Record:
    return sql.execute(update(table).where(table.c.number == number).values(values).returning(table)).one()


def find_agent(sql: Connection, environment: str, base_model: str | None) -> Record | None:
    return sql.execute(select(agents).filter_by(environment=environment, base_model=base_model or "")).first()


def enrol(sql: Connection, environment: str, base_model: str | None) -> Record:
    fresh = {"environment": environment, "base_model": base_model or "", "launched_at": now(), "reconsider_at": now()}
    added = insert(agents).values(training={}, fruitless=0, **fresh).returning(agents)
    return find_agent(sql, environment, base_model) or sql.execute(added).one()


def remove(sql: Connection, agent: Record) -> None:
    """With its fitness, decisions, champions and populations. Its runs and repositories stay."""
    busy = in_flight(sql, agent) or sql.scalar(select(launches.c.run_id).filter_by(agent=agent.number, outcome=None))
    if busy:
        raise Conflict(f"{agent.environment} is busy with {busy}. Cancel that, or wait for it.")
    for table in (fitness, constellations, decisions, launches, contests, populations, moves):
        sql.execute(delete(table).filter_by(agent=agent.number))
    sql.execute(delete(agents).filter_by(number=agent.number))


def champion_of(sql: Connection, agent: Record) -> Record | None:
    return row(sql, contests, agent.champion) if agent.champion else None


def in_flight(sql: Connection, agent: Record, *, waiting_counts: bool = True) -> str | None:
    """The run or population that the agent is busy with. A run counts until it has been judged."""
    states = ("running", "pending") if waiting_counts else ("running",)
    queries = (
        select(populations.c.population_id).filter_by(agent=agent.number).where(populations.c.status.in_(states)),
        select(launches.c.run_id).filter_by(agent=agent.number, outcome=None).where(launches.c.kind != "check"),
        select(contests.c.run_id).filter_by(agent=agent.number, status="pending"),
    )
    return next(filter(None, (sql.scalar(query.order_by("number").limit(1)) for query in queries)), None)


def needed(sql: Connection, run_ids: list[str]) -> list[str]:
    """Those of the runs whose files we may yet use: champions, also earlier ones, and all that is still undecided."""
    active = select(populations.c.number).where(populations.c.status.in_(OPEN_STATES))
    holders = (
        (contests.c.run_id, contests.c.status.in_(("won", "pending"))),
        (contests.c.run_id, contests.c.number.in_(select(moves.c.contest))),
        (contests.c.defence, contests.c.status == "pending"),
        (launches.c.run_id, launches.c.outcome.is_(None) | launches.c.population.in_(active)),
        (unverified_completions.c.run_id, true()),
    )
    return sorted(
        {run for column, holds in holders for run in sql.scalars(select(column).where(holds, column.in_(run_ids)))}
    )


def rest(sql: Connection, agent_number: int, *, gained: bool) -> None:
    """A run of the controller's is over. Earlier reports were about the agent as it was before."""
    fruitless = 0 if gained else agents.c.fruitless + 1
    change(sql, agents, agent_number, rested_from=now(), judged_from=now(), fruitless=fruitless, reconsider_at=now())


def note(sql: Connection, agent: Record, decision: Decision, run_id: str | None = None) -> None:
    values = storable(asdict(decision)) | {"agent": agent.number, "run_id": run_id, "decided_at": now()}
    sql.execute(insert(decisions), values)
    if decision.action != "wait":
        with about(run_id, sql.scalar(select(launches.c.correlation_id).filter_by(run_id=run_id))):
            log.info("%s: %s %s. %s", agent.environment, decision.action, run_id or "", decision.explanation)


def note_waits(sql: Connection, agent: Record, waits: list[Decision]) -> None:
    if waits:
        sql.execute(insert(decisions).values(agent=agent.number, decided_at=now()), list(map(vars, waits)))


def launch(
    tx: Transaction, agent: Record, kind: Kind, run_id: str, fields: dict[str, Any], origin: Origin, **columns: Any
) -> None:
    named = {"training_run_id": run_id, "environment": agent.environment, "base_model": agent.base_model or None}
    request = validate(TrainRequested, {key: value for key, value in (fields | named).items() if value is not None})
    event_id = tx.send(request, origin)
    sent = {"request": request.as_sent(), "sent_at": now(), "correlation_id": origin.correlation_id or str(event_id)}
    tx.sql.execute(
        insert(launches).values(agent=agent.number, run_id=run_id, kind=kind, unwanted=False, **sent, **columns)
    )
