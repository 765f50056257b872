"""The rows that every part of the controller reads and writes: agents, decisions and launched runs."""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from sqlalchemy import Connection, delete, insert, select, true, update

from evo_controller.run_configs import RunFields
from evo_controller.tables import (
    OPEN_CONTESTS,
    Agent,
    Base,
    Contest,
    Launch,
    LaunchKind,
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
from evomesh.contracts.controller import Action
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.runs import OPEN_STATES
from evomesh.core.clock import now
from evomesh.core.errors import Conflict
from evomesh.core.logs import log_context
from evomesh.core.text import storable
from evomesh.core.validation import validate, without_none
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.storage.rows import all_rows, first_row, one_row, table_of

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Base)


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str
    explanation: str
    numbers: dict[str, Any] = field(default_factory=dict)

    def with_bad_settings(self, error: Exception) -> "Decision":
        """For a decision to train that can't be carried out."""
        explanation = f"{self.explanation} The settings for its run don't go together: {error}"
        return Decision("wait", "bad_settings", explanation, self.numbers)


def get(sql: Connection, row_type: type[R], number: int) -> R:
    table = table_of(row_type)
    return one_row(sql, row_type, select(table).where(table.c.number == number))


def find(sql: Connection, row_type: type[R], /, **values: object) -> R | None:
    """The oldest row that has these values."""
    table = table_of(row_type)
    return first_row(sql, row_type, select(table).filter_by(**values).order_by(*table.primary_key).limit(1))


def add(sql: Connection, row_type: type[R], /, **values: object) -> R:
    table = table_of(row_type)
    return one_row(sql, row_type, insert(table).values(values).returning(table))


def change(sql: Connection, row_type: type[R], number: int, /, **values: object) -> R:
    """Returns the row as it is afterwards."""
    table = table_of(row_type)
    return one_row(sql, row_type, update(table).where(table.c.number == number).values(values).returning(table))


def find_agent(sql: Connection, environment: str, base_model: str | None) -> Agent | None:
    return find(sql, Agent, environment=environment, base_model=base_model or "")


def get_or_add_agent(sql: Connection, environment: str, base_model: str | None) -> Agent:
    return find_agent(sql, environment, base_model) or add(
        sql,
        Agent,
        environment=environment,
        base_model=base_model or "",
        training={},
        fruitless=0,
        launched_at=now(),
        reconsider_at=now(),
    )


def name_of(agent: Agent) -> dict[str, str | None]:
    """The fields by which events, requests and replies name the agent."""
    return {"environment": agent.environment, "base_model": agent.base_model or None}


def remove_agent(sql: Connection, agent: Agent) -> None:
    """With its fitness, decisions, champions and populations. Its runs and repositories stay."""
    open_launches = select(launches.c.run_id).filter_by(agent=agent.number, outcome=None)
    busy_with = in_flight(sql, agent) or sql.scalar(open_launches)
    if busy_with:
        raise Conflict(f"{agent.environment} is busy with {busy_with}. Cancel that, or wait for it.")
    for table in (fitness, constellations, decisions, launches, contests, populations, moves):
        sql.execute(delete(table).filter_by(agent=agent.number))
    sql.execute(delete(agents).filter_by(number=agent.number))


def champion_of(sql: Connection, agent: Agent) -> Contest | None:
    return get(sql, Contest, agent.champion) if agent.champion else None


def canary_of(sql: Connection, agent: Agent) -> Contest | None:
    return find(sql, Contest, agent=agent.number, status="canary")


def open_retrainings(sql: Connection, agent: Agent) -> list[Launch]:
    return all_rows(sql, Launch, select(launches).filter_by(agent=agent.number, kind="retrain", outcome=None))


def latest_feedback_fitness(sql: Connection, agent: Agent) -> float | None:
    from_feedback = select(fitness.c.fitness).filter_by(agent=agent.number, source="feedback")
    latest: float | None = sql.scalar(from_feedback.order_by(fitness.c.number.desc()).limit(1))
    return latest


def in_flight(sql: Connection, agent: Agent, *, count_pending_populations: bool = True) -> str | None:
    """The id of the run or population that the agent is busy with. A run counts until its contest is decided."""
    states = ("running", "pending") if count_pending_populations else ("running",)
    queries = (
        select(populations.c.population_id).filter_by(agent=agent.number).where(populations.c.status.in_(states)),
        select(launches.c.run_id).filter_by(agent=agent.number, outcome=None).where(launches.c.kind != "check"),
        select(contests.c.run_id).filter_by(agent=agent.number).where(contests.c.status.in_(OPEN_CONTESTS)),
    )
    for query in queries:
        found: str | None = sql.scalar(query.order_by("number").limit(1))
        if found:
            return found
    return None


def needed_runs(sql: Connection, run_ids: list[str]) -> list[str]:
    """Those of the runs whose files may still be used: champions, also earlier ones, and all that is undecided."""
    open_populations = select(populations.c.number).where(populations.c.status.in_(OPEN_STATES))
    references = (
        (contests.c.run_id, contests.c.status.in_(("won", *OPEN_CONTESTS))),
        (contests.c.run_id, contests.c.number.in_(select(moves.c.contest))),
        (contests.c.incumbent_test, contests.c.status == "pending"),
        (launches.c.run_id, launches.c.outcome.is_(None) | launches.c.population.in_(open_populations)),
        (unverified_completions.c.run_id, true()),
    )
    needed: set[str] = set()
    for column, condition in references:
        needed.update(sql.scalars(select(column).where(condition, column.in_(run_ids))))
    return sorted(needed)


def start_cooldown(sql: Connection, agent_number: int, *, gained: bool) -> None:
    """After one of the controller's own runs has ended."""
    fruitless = 0 if gained else agents.c.fruitless + 1
    change(sql, Agent, agent_number, cooldown_from=now(), fruitless=fruitless)
    reset_fitness_history(sql, agent_number)


def reset_fitness_history(sql: Connection, agent_number: int) -> None:
    """The stored fitness values stop counting, since they are about an earlier model."""
    moment = now()
    # Reports are dated by the broker's clock. Those that are ahead of ours would otherwise trigger a second run.
    dated_ahead = update(fitness).filter_by(agent=agent_number).where(fitness.c.reported_at > moment)
    sql.execute(dated_ahead.values(reported_at=moment))
    change(sql, Agent, agent_number, judged_from=moment, reconsider_at=moment)


def add_decision(sql: Connection, agent: Agent, decision: Decision, run_id: str | None = None) -> None:
    values = storable(asdict(decision)) | {"agent": agent.number, "run_id": run_id, "decided_at": now()}
    sql.execute(insert(decisions), values)
    if decision.action != "wait":
        correlation_id = sql.scalar(select(launches.c.correlation_id).filter_by(run_id=run_id))
        with log_context(run_id, correlation_id):
            log.info("%s: %s %s. %s", agent.environment, decision.action, run_id or "", decision.explanation)


def add_waits(sql: Connection, agent: Agent, waits: list[Decision]) -> None:
    """Stores many decisions to wait in one statement."""
    if waits:
        sql.execute(insert(decisions).values(agent=agent.number, decided_at=now()), [vars(wait) for wait in waits])


def get_launch(sql: Connection, run_id: str) -> Launch:
    return one_row(sql, Launch, select(launches).filter_by(run_id=run_id))


def launch(
    tx: Transaction, agent: Agent, kind: LaunchKind, run_id: str, fields: RunFields, origin: Origin, **columns: object
) -> None:
    """Sends `train.requested` and stores the launch. Fields that are None are left out of the request."""
    request = validate(TrainRequested, without_none(fields | name_of(agent) | {"training_run_id": run_id}))
    event_id = tx.send(request, origin)
    add(
        tx.sql,
        Launch,
        agent=agent.number,
        run_id=run_id,
        kind=kind,
        request=request.as_sent(),
        correlation_id=origin.correlation_id or str(event_id),
        sent_at=now(),
        to_cancel=False,
        **columns,
    )
