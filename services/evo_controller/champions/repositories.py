"""Keeps each agent's repository at its champion. Changes are published in order, each with a `champion.changed`."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from uuid import uuid4

from sqlalchemy import Connection, delete, func, select, update

from evo_controller import store
from evo_controller.tables import Agent, Contest, Move, MoveReason, agents, moves
from evomesh.contracts.events.evolution import ChampionChanged
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.publications import (
    GET_DESTINATION,
    PUBLISH_CHAMPION,
    ChampionRepository,
    JobState,
    PublishChampion,
)
from evomesh.core.clock import now
from evomesh.core.validation import StrictModel
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.service import Service
from evomesh.infra.storage.rows import all_rows

_RETRY_AFTER = timedelta(minutes=10)


@dataclass(frozen=True)
class _DueMove:
    move: Move
    request: PublishChampion
    origin: Origin


def queue_move(sql: Connection, agent: Agent, contest: int | None, reason: MoveReason) -> None:
    # An earlier move that waits for its retry becomes due, so that it does not hold up this one.
    sql.execute(update(moves).filter_by(agent=agent.number).values(not_before=now()))
    store.add(sql, Move, agent=agent.number, job=str(uuid4()), contest=contest, reason=reason, not_before=now())


async def publish_moves(service: Service) -> None:
    """The request is idempotent, so it is repeated until the publisher's job has ended."""
    for due in await service.database.run(_due_moves):
        state = await call_method(service.bus, PUBLISH_CHAMPION, due.request)
        await service.mailbox.transact(partial(_update_move, due, state))


async def follow_destination(service: Service) -> None:
    """Champions are published again when the operator changes the destination."""
    destination = await call_method(service.bus, GET_DESTINATION, StrictModel())
    await service.database.run(partial(_queue_moves_to, destination))


def _queue_moves_to(destination: str, sql: Connection) -> None:
    published = select(agents).where(agents.c.champion.is_not(None), agents.c.number.not_in(select(moves.c.agent)))
    for agent in all_rows(sql, Agent, published):
        assert agent.repository
        if agent.repository.destination != destination:
            queue_move(sql, agent, agent.champion, "republished")


def _due_moves(sql: Connection) -> list[_DueMove]:
    oldest_of_each_agent = select(func.min(moves.c.number)).group_by(moves.c.agent)
    query = select(moves).where(moves.c.number.in_(oldest_of_each_agent), moves.c.not_before <= now())
    due = []
    for move in all_rows(sql, Move, query):
        agent = store.get(sql, Agent, move.agent)
        champion = store.get(sql, Contest, move.contest) if move.contest else None
        request = PublishChampion(
            job=move.job,
            **store.name_of(agent),
            champion=champion.run_id if champion else None,
            gate=champion.gate if champion else None,
        )
        due.append(_DueMove(move, request, Origin(champion.correlation_id if champion else None)))
    return due


def _update_move(due: _DueMove, state: JobState, tx: Transaction) -> None:
    move = due.move
    queued = tx.sql.scalars(select(moves.c.number).filter_by(agent=move.agent)).all()
    if move.number not in queued:  # the agent was removed
        return
    if state.status == "pending":
        store.change(tx.sql, Move, move.number, problem=state.reason)
    elif state.status == "failed" and len(queued) == 1:
        store.change(tx.sql, Move, move.number, job=str(uuid4()), not_before=now() + _RETRY_AFTER, problem=state.reason)
    else:  # it is published, or it has failed and a later move replaces it
        tx.sql.execute(delete(moves).filter_by(number=move.number))

    if state.status == "published" and state.event:
        repository = ChampionRepository.model_validate(state.event)
        store.change(tx.sql, Agent, move.agent, repository=repository)
        event = ChampionChanged(
            reason=move.reason,
            training_run_id=due.request.champion,
            timestamp=now(),
            **due.request.model_dump(include={"environment", "base_model", "gate"}),
            **repository.model_dump(exclude={"destination"}),
        )
        tx.send(event, due.origin)
