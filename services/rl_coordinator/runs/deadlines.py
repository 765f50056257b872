"""Runs' deadlines. They go by a clock that stands still while the mesh does, so a shutdown costs no run."""

from sqlalchemy import Connection, select, update

from evomesh.infra.messaging.mailbox import Transaction
from rl_coordinator.runs import lifecycle
from rl_coordinator.tables import clock
from rl_coordinator.tables import runs as table


def advance(tx: Transaction, seconds: float) -> bool:
    """Returns whether a run has met its deadline."""
    if not _any_open(tx.sql):  # an idle mesh writes nothing
        return False
    moment = tx.sql.scalar(update(clock).values(seconds=clock.c.seconds + seconds).returning(clock.c.seconds))
    late = tx.sql.execute(select(table).where(table.c.due <= moment).limit(100)).all()
    for run in late:
        cure = "Its checkpoint is kept: go on with from_run." if run.checkpoint else "It had not taken a step."
        lifecycle.fail(tx, run, f"It did not end within its deadline of {run.config['deadline']:g} s. {cure}")
    return bool(late)


def _any_open(sql: Connection) -> bool:
    return sql.scalar(select(table.c.number).where(table.c.due.is_not(None)).limit(1)) is not None
