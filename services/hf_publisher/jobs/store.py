"""The stored jobs: which is next, and what became of each."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, func, insert, select, update

from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.publications import NOTHING_TO_PUBLISH, JobState, Page, PublishChampion
from evomesh.core.clock import now
from hf_publisher.tables import Job, identity, jobs

_SEEN_AS = {"repeated": "published", "refused": "failed"}


def add(sql: Connection, run_id: str | None, request: dict[str, Any], origin: Origin, *, requested: bool) -> None:
    """A job goes by the id of the event that asked for it."""
    job_id = origin.parent_id or str(uuid4())
    if not is_known(sql, job_id):
        row = {"id": job_id, "run_id": run_id, "requested": requested, "request": request, **vars(origin)}
        fresh = {"status": "pending", "failures": 0, "own_run": False, "not_before": now(), "created_at": now()}
        sql.execute(insert(jobs).values(row | fresh))


def add_missed(sql: Connection, run_ids: list[str]) -> None:
    """For runs of this mesh whose `train.completed` has not come."""
    # A job that came while the run was still training had nothing to do.
    tried = jobs.c.own_run & jobs.c.status.in_(("published", "failed"))
    known = set(
        sql.scalars(select(jobs.c.run_id).where(jobs.c.run_id.in_(run_ids), tried | (jobs.c.status == "pending")))
    )
    for run_id in (run_id for run_id in run_ids if run_id not in known):
        add(sql, run_id, {}, Origin(), requested=False)


def is_for_champion(job: Job) -> bool:
    return job.run_id is None and "champion" in job.request


def add_move(sql: Connection, order: PublishChampion) -> None:
    add(sql, None, order.model_dump(mode="json"), Origin(parent_id=str(order.job)), requested=True)


def is_known(sql: Connection, job_id: str) -> bool:
    return sql.scalar(select(jobs.c.number).where(jobs.c.id == job_id)) is not None


def mesh_id(sql: Connection) -> str:
    return str(sql.execute(select(identity.c.mesh)).scalar_one())


def due(sql: Connection) -> Job | None:
    """The one that has been due the longest, so that jobs which keep being put off starve no other.

    A job waits for one of the same run that has written something and not yet said so.
    """
    earlier = jobs.alias()
    unsaid = select(earlier.c.run_id).where(
        earlier.c.status == "pending", earlier.c.result.is_not(None), earlier.c.number != jobs.c.number
    )
    ready = (
        jobs.c.status == "pending",
        jobs.c.not_before <= now(),
        ~unsaid.where(earlier.c.run_id == jobs.c.run_id).exists(),
    )
    return sql.execute(select(jobs).where(*ready).order_by(jobs.c.not_before, jobs.c.number).limit(1)).first()


def change(sql: Connection, job: Job, **values: Any) -> Job:
    return sql.execute(update(jobs).where(jobs.c.number == job.number).values(values).returning(jobs)).one()


def postpone(sql: Connection, job: Job, seconds: float, reason: str | None, *, failed: bool) -> None:
    change(sql, job, not_before=now() + timedelta(seconds=seconds), reason=reason, failures=job.failures + failed)


def history(sql: Connection, run_id: str, *, own_run: bool) -> Sequence[Job]:
    """The jobs that tried to publish the run, and are over. The newest first."""
    tried = jobs.c.run_id == run_id, jobs.c.own_run == own_run, jobs.c.status.in_(("published", "failed"))
    return sql.execute(select(jobs).where(*tried).order_by(jobs.c.number.desc())).all()


def state_of_job(sql: Connection, job_id: str) -> JobState:
    """An event may still be on its way here."""
    return _state(sql.execute(select(jobs).where(jobs.c.id == job_id)).first())


def state_of_run(sql: Connection, run_id: str) -> JobState:
    over = history(sql, run_id, own_run=True)
    waiting = sql.execute(select(jobs).where(jobs.c.run_id == run_id, jobs.c.status == "pending")).all()
    published = [job for job in over if job.status == "published"]
    return _state(next(iter([*published, *(job for job in waiting if job.requested), *over, *waiting]), None))


def last_word(sql: Connection, run_id: str) -> JobState:
    """Like `state_of_run`, but a later publication that waits or has failed counts for more than an earlier one."""
    waiting = sql.execute(select(jobs).where(jobs.c.run_id == run_id, jobs.c.status == "pending")).all()
    return _state(next(iter([*waiting, *history(sql, run_id, own_run=True)]), None))


def backlog(sql: Connection) -> tuple[int, datetime | None]:
    """How many jobs are pending, and since when."""
    count, oldest = sql.execute(
        select(func.count(), func.min(jobs.c.created_at)).where(jobs.c.status == "pending")
    ).one()
    return count, oldest


def subject_of(job: Job) -> str:
    if is_for_champion(job):
        return f"The champion of {job.request['environment']}"
    return f"Run {job.run_id}" if job.run_id else f"The dataset {job.request['name']}"


def outcome(status: str, reason: str | None) -> str:
    """A model that the gate holds back is no trouble for the operator."""
    return "refused" if (reason or "").startswith(NOTHING_TO_PUBLISH) else status


def listing(sql: Connection, page: Page) -> list[dict[str, Any]]:
    """The newest first, without those that had nothing to do."""
    query = select(jobs).where(jobs.c.status.not_in(_SEEN_AS), jobs.c.number < page.before)
    return [
        {name: getattr(job, name) for name in ("number", "run_id", "own_run", "reason", "created_at")}
        | {"status": outcome(job.status, job.reason)}
        | {"subject": subject_of(job), "gate": _gate_of(job)}
        | {
            "holds_weights": bool(job.request["champion"])
            if is_for_champion(job)
            else "model_url" in (job.result or {})
        }
        | {name: job.result[name] for name in ("model_url", "repo_url") if name in (job.result or {})}
        for job in sql.execute(query.order_by(jobs.c.number.desc()).limit(page.limit))
    ]


def _gate_of(job: Job) -> Gate | None:
    gate = job.request.get("gate") if is_for_champion(job) else (job.result or {}).get("gate")
    return Gate.model_validate(gate) if gate else None


def _state(job: Job | None) -> JobState:
    if job is None:
        return JobState(status="pending")
    event = None if job.status == "pending" else job.result
    return JobState.model_validate(
        {"status": _SEEN_AS.get(job.status, job.status), "reason": job.reason, "event": event}
    )
