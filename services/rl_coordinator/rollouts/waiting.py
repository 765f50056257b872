"""Runs whose agent has no runner: they say so, hold up no other run, and give up at their deadline."""

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import select

from evomesh.contracts.runs import OPEN_STATES
from evomesh.contracts.workers import RunAttempt
from evomesh.core.clock import now
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.runs import lifecycle
from rl_coordinator.scheduling import attempts
from rl_coordinator.tables import Run
from rl_coordinator.tables import runs as table


def review(tx: Transaction, present: Collection[str], *, sure: bool) -> bool:
    """Returns whether a run has become free. We are `sure` once every runner has had time to be heard."""
    freed = False
    active = table.c.status.in_(OPEN_STATES), table.c.agents.is_not(None)
    for run in all_rows(tx.sql, Run, select(table).where(*active)):
        awaited = " and ".join(agent for agent in run.agents or () if agent not in present) or None
        if awaited != run.awaited and (sure or not awaited or not run.worker):
            run = lifecycle.change(tx, run, awaited=awaited, awaited_since=awaited and (run.awaited_since or now()))
            freed |= not awaited
        if not (awaited and sure):
            continue
        if now() - (run.awaited_since or now()) > timedelta(seconds=(wait := run.config["runner_wait"])):
            lifecycle.fail(
                tx,
                run,
                f"No runner of {awaited} was there for {wait:g} s (runner_wait). Start one with the command `runner`.",
            )
        elif run.worker and attempts.next_free(
            tx.sql, lambda _, agents: set(agents) <= set(present)
        ):  # else it keeps the episodes that it has
            attempts.hand_back(tx, RunAttempt(run_id=run.run_id, attempt=run.attempt))
            freed = True
    return freed
