"""Having each agent's repository follow its champion, one change at a time and with an event for each."""

from datetime import timedelta
from functools import partial
from uuid import uuid4

from sqlalchemy import Connection, delete, func, select

from evo_controller import store
from evo_controller.champions import contests as champions
from evo_controller.tables import Record, agents, contests, moves
from evomesh.contracts.events.evolution import ChampionChanged
from evomesh.contracts.events.topics import PUBLISHER
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.publications import JobState, PublishChampion
from evomesh.core.clock import now
from evomesh.core.validation import StrictModel
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.service import Service

_AGAIN_AFTER = timedelta(minutes=10)


async def move_repositories(service: Service) -> None:
    for move, order, origin in await service.database.run(_due):
        state = JobState.model_validate(await call(service.bus, PUBLISHER, "champion", order))
        await service.mailbox.transact(partial(_moved, move, order, state, origin))


async def notice_destination(service: Service) -> None:
    """Champions follow when the operator changes where publications go."""

    def order_moves(destination: str, sql: Connection) -> None:
        settled = agents.c.champion.is_not(None), agents.c.number.not_in(select(moves.c.agent))
        for agent in sql.execute(select(agents).where(*settled)).all():
            if agent.repository["destination"] != destination:
                champions.order_move(sql, agent, agent.champion, "republished")

    destination = await call(service.bus, PUBLISHER, "destination", StrictModel())
    await service.database.run(partial(order_moves, destination))


def _due(sql: Connection) -> list[tuple[Record, PublishChampion, Origin]]:
    first_of_each = select(func.min(moves.c.number)).group_by(moves.c.agent)
    found = []
    for move in sql.execute(select(moves).where(moves.c.number.in_(first_of_each), moves.c.not_before <= now())).all():
        agent = store.row(sql, agents, move.agent)
        champion = store.row(sql, contests, move.contest) if move.contest else None
        order = PublishChampion(
            job=move.job,
            environment=agent.environment,
            base_model=agent.base_model or None,
            champion=champion.run_id if champion else None,
            gate=champion.gate if champion else None,
        )
        found.append((move, order, Origin(champion.correlation_id if champion else None)))
    return found


def _moved(move: Record, order: PublishChampion, state: JobState, origin: Origin, tx: Transaction) -> None:
    waiting = tx.sql.scalars(select(moves.c.number).filter_by(agent=move.agent)).all()
    if move.number not in waiting:  # the agent was removed
        return
    if state.status == "pending":
        store.change(tx.sql, moves, move.number, problem=state.reason)
    elif state.status == "failed" and len(waiting) == 1:
        store.change(
            tx.sql, moves, move.number, job=str(uuid4()), not_before=now() + _AGAIN_AFTER, problem=state.reason
        )
    else:  # a move that has failed gives way to a later one
        tx.sql.execute(delete(moves).filter_by(number=move.number))
    if state.status == "published" and state.event:
        store.change(tx.sql, agents, move.agent, repository=state.event)
        where = {key: value for key, value in state.event.items() if key != "destination"}
        named = order.model_dump(include={"environment", "base_model", "gate"}) | {"training_run_id": order.champion}
        tx.send(ChampionChanged.model_validate(named | where | {"reason": move.reason, "timestamp": now()}), origin)
