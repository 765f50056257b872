"""Deleting recorded calls and feedback: when their time is up, and on request."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from sqlalchemy import ColumnElement, Connection, delete, exists, select

from evomesh.contracts.events.feedback import episode_id_of
from evomesh.contracts.runs import OPEN_STATES
from evomesh.contracts.traffic import ForgetRequest, Forgotten
from evomesh.core.clock import now
from evomesh.core.text import storable
from evomesh.infra.messaging.mailbox import Mailbox, Transaction
from evomesh.infra.storage.database import Database
from rl_coordinator.runs import lifecycle
from rl_coordinator.tables import calls, feedback, learnt, runs
from rl_coordinator.traffic.recorder import person_key

_WAIT_FOR_CALL = timedelta(days=1)
_PAGE_SIZE = 500
_PARENTS = ("from_run", "resume_run", "trajectories_from", "teacher")


async def delete_expired(database: Database) -> None:
    await _delete_calls(database, calls.c.expires_at < now())
    is_unmatched = feedback.c.environment.is_(None) & (feedback.c.received_at < now() - _WAIT_FOR_CALL)
    await database.purge(feedback.c.number, is_unmatched)


async def apply_shorter_limits(database: Database, keep_days: Mapping[str, float]) -> None:
    """A limit that the operator has lowered holds for earlier calls too."""
    for environment, days in keep_days.items():
        is_old = calls.c.created_at < now() - timedelta(days=days)
        await _delete_calls(database, (calls.c.environment == environment) & is_old)


async def forget(mailbox: Mailbox, request: ForgetRequest) -> Forgotten:
    """It is idempotent, and names the same runs again."""
    if request.user:
        subject = person_key(request.user)
        own_calls = calls.c.user == subject
        own_feedback = feedback.c.source == storable(request.user, nul=False)
    else:
        subject = episode_id_of(request.environment, request.episode_id or "")
        own_calls = calls.c.episode == subject
        own_feedback = feedback.c.target == subject

    trained, cancelled = await mailbox.transact(partial(_cancel_open_learners, subject=subject))
    given = await mailbox.database.run(lambda sql: sql.execute(delete(feedback).where(own_feedback)).rowcount)
    deleted_calls, received = await _delete_calls(mailbox.database, own_calls)
    return Forgotten(calls=deleted_calls, feedback=given + received, trained_runs=trained, cancelled_runs=cancelled)


async def _delete_calls(database: Database, condition: ColumnElement[bool]) -> tuple[int, int]:
    """With their feedback. Returns how many of each."""

    def delete_page(sql: Connection) -> tuple[int, int]:
        page = sql.execute(select(calls.c.id, calls.c.episode).where(condition).limit(_PAGE_SIZE)).all()
        sql.execute(delete(calls).where(calls.c.id.in_([call.id for call in page])))
        targets = [target for call in page for target in call]
        has_other_call = exists().where(calls.c.episode == feedback.c.target)
        return len(page), sql.execute(delete(feedback).where(feedback.c.target.in_(targets), ~has_other_call)).rowcount

    all_calls = 0
    all_feedback = 0
    while True:
        some_calls, some_feedback = await database.run(delete_page)
        all_calls += some_calls
        all_feedback += some_feedback
        if some_calls < _PAGE_SIZE:
            return all_calls, all_feedback


def _cancel_open_learners(tx: Transaction, subject: str) -> tuple[list[str], list[str]]:
    """Returns the runs that have the records in their weights, and those that were about to and are cancelled."""
    direct = set(tx.sql.scalars(select(learnt.c.run).filter_by(subject=subject)))
    if not direct:
        return [], []
    trained: list[str] = []
    cancelled = []
    columns = runs.c["number", "run_id", "status", "config"]
    for run in tx.sql.execute(select(*columns).where(runs.c.number >= min(direct)).order_by("number")).all():
        if run.number in direct or any(run.config.get(parent) in trained for parent in _PARENTS):
            if run.config.get("algorithm") != "baseline":
                trained.append(run.run_id)
            if run.number in direct and run.status in OPEN_STATES:
                lifecycle.cancel(tx, run.run_id)
                cancelled.append(run.run_id)
    return trained, cancelled
