"""Runs whose agent has no runner: they say so, hold up no other run, and fail after `runner_wait`."""

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import Connection, select

from evomesh.contracts.runs import OPEN_STATES
from evomesh.core.clock import now
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.runs import configs, lifecycle
from rl_coordinator.scheduling import attempts
from rl_coordinator.tables import Run, runs


def review_runs(tx: Transaction, present: Collection[str], *, grace_is_over: bool) -> bool:
    """Returns whether a run can now go to a worker.

    `present` are the agents that have a runner. Until the grace period is over, a runner may just not have been heard.
    """
    run_is_free = False
    open_runs = select(runs).where(runs.c.status.in_(OPEN_STATES), runs.c.agents.is_not(None))
    for run in all_rows(tx.sql, Run, open_runs):
        missing = " and ".join(agent for agent in run.agents or () if agent not in present)
        if not missing:
            if run.awaited:
                lifecycle.change(tx, run, awaited=None, awaited_since=None)
                run_is_free = True
            continue

        since = run.awaited_since or now()
        if missing != run.awaited and (grace_is_over or not run.worker):
            run = lifecycle.change(tx, run, awaited=missing, awaited_since=since)
        if not grace_is_over:
            continue

        runner_wait = configs.stored_config(run).runner_wait
        if now() - since > timedelta(seconds=runner_wait):
            reason = f"No runner of {missing} was there for {runner_wait:g} s (runner_wait)."
            lifecycle.fail(tx, run, f"{reason} Start one with the command `runner`.")
        elif run.worker and _another_run_can_start(tx.sql, present):  # otherwise the worker keeps its episodes
            attempts.end_lease(tx, run)
            run_is_free = True
    return run_is_free


def _another_run_can_start(sql: Connection, present: Collection[str]) -> bool:
    return attempts.next_free(sql, lambda _, agents: set(agents) <= set(present)) is not None
