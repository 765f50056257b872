"""The stored jobs: which is next, and what became of each."""

from datetime import datetime
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, func, insert, select, update

from evomesh.contracts.events.wire import Origin
from evomesh.contracts.publications import (
    NOTHING_TO_PUBLISH,
    JobRef,
    JobState,
    Page,
    PublicationInfo,
    PublishChampion,
    PublishDataset,
)
from evomesh.contracts.runs import RunRef
from evomesh.core.clock import now
from evomesh.infra.storage.rows import all_rows, first_row, one_row
from hf_publisher.tables import Job, JobStatus, identity, jobs

_SHOWN_AS = {"repeated": "published", "refused": "failed"}  # jobs that had nothing to do
_HAS_TRIED = jobs.c.status.in_(("published", "failed"))


def add(sql: Connection, run_id: str | None, request: dict[str, Any], origin: Origin, *, requested: bool) -> None:
    """Idempotent: a job has the id of the event or request that asked for it."""
    job_id = origin.parent_id or str(uuid4())
    if exists(sql, job_id):
        return
    new_job = insert(jobs).values(
        id=job_id,
        run_id=run_id,
        requested=requested,
        request=request,
        correlation_id=origin.correlation_id,
        parent_id=origin.parent_id,
        status="pending",
        failures=0,
        own_run=False,
        not_before=now(),
        created_at=now(),
    )
    sql.execute(new_job)


def add_request(sql: Connection, request: PublishChampion | PublishDataset) -> None:
    add(sql, None, request.model_dump(mode="json"), Origin(parent_id=str(request.job)), requested=True)


def add_missed(sql: Connection, run_ids: list[str]) -> None:
    """Adds jobs for those of this mesh's completed runs whose `train.completed` did not arrive."""
    # A job that came while the run was still training had nothing to do, so it does not count.
    counts = (jobs.c.own_run & _HAS_TRIED) | (jobs.c.status == "pending")
    known = set(sql.scalars(select(jobs.c.run_id).where(jobs.c.run_id.in_(run_ids), counts)))
    for run_id in run_ids:
        if run_id not in known:
            add(sql, run_id, {}, Origin(), requested=False)


def exists(sql: Connection, job_id: str) -> bool:
    return sql.scalar(select(jobs.c.number).filter_by(id=job_id)) is not None


def mesh_id(sql: Connection) -> str:
    return str(sql.execute(select(identity.c.mesh)).scalar_one())


def next_due(sql: Connection) -> Job | None:
    """The job that has been due the longest, so that jobs which are postponed again and again starve no other.

    A job waits while another job of the same run has written repositories and not yet announced them.
    """
    other = jobs.alias()
    unannounced = select(other.c.run_id).where(
        other.c.run_id == jobs.c.run_id,
        other.c.number != jobs.c.number,
        other.c.status == "pending",
        other.c.result.is_not(None),
    )
    due = select(jobs).where(jobs.c.status == "pending", jobs.c.not_before <= now(), ~unannounced.exists())
    return first_row(sql, Job, due.order_by(jobs.c.not_before, jobs.c.number).limit(1))


def change(sql: Connection, job: Job, **values: object) -> Job:
    """Returns the job as it is afterwards."""
    return one_row(sql, Job, update(jobs).filter_by(number=job.number).values(values).returning(jobs))


def history(sql: Connection, run_id: str, *, own_run: bool) -> list[Job]:
    """The jobs that tried to publish the run and have ended, the newest first."""
    query = select(jobs).filter_by(run_id=run_id, own_run=own_run).where(_HAS_TRIED)
    return all_rows(sql, Job, query.order_by(jobs.c.number.desc()))


def backlog(sql: Connection) -> tuple[int, datetime | None]:
    """How many jobs are pending, and when the oldest was created."""
    query = select(func.count(), func.min(jobs.c.created_at)).where(jobs.c.status == "pending")
    count, oldest = sql.execute(query).one()
    return count, oldest


def state_of_job(sql: Connection, ref: JobRef) -> JobState:
    """An unknown job is pending, since its event may still be on its way."""
    return _state_of_first(all_rows(sql, Job, select(jobs).filter_by(id=str(ref.job))))


def state_of_run(sql: Connection, ref: RunRef) -> JobState:
    ended = history(sql, ref.run_id, own_run=True)
    pending = _pending(sql, ref.run_id)
    published = [job for job in ended if job.status == "published"]
    requested = [job for job in pending if job.requested]
    return _state_of_first([*published, *requested, *ended, *pending])


def latest_state_of_run(sql: Connection, ref: RunRef) -> JobState:
    """Unlike in `state_of_run`, a later job that is pending or has failed hides an earlier success."""
    return _state_of_first([*_pending(sql, ref.run_id), *history(sql, ref.run_id, own_run=True)])


def list_publications(sql: Connection, page: Page) -> list[PublicationInfo]:
    """The newest first, without the jobs that had nothing to do."""
    query = select(jobs).where(jobs.c.status.not_in(_SHOWN_AS), jobs.c.number < page.before)
    return [_info(job) for job in all_rows(sql, Job, query.order_by(jobs.c.number.desc()).limit(page.limit))]


def is_for_champion(job: Job) -> bool:
    return job.run_id is None and "champion" in job.request


def subject_of(job: Job) -> str:
    if job.run_id:
        return f"Run {job.run_id}"
    if is_for_champion(job):
        return f"The champion of {job.request['environment']}"
    return f"The dataset {job.request['name']}"


def outcome(status: JobStatus, reason: str | None) -> JobStatus:
    """A model that the gate holds back is not a failure that the operator must look into."""
    return "refused" if (reason or "").startswith(NOTHING_TO_PUBLISH) else status


def _pending(sql: Connection, run_id: str) -> list[Job]:
    return all_rows(sql, Job, select(jobs).filter_by(run_id=run_id, status="pending"))


def _state_of_first(candidates: list[Job]) -> JobState:
    if not candidates:
        return JobState(status="pending")
    job = candidates[0]
    event = None if job.status == "pending" or job.result is None else dict(job.result)
    return JobState(status=_SHOWN_AS.get(job.status, job.status), reason=job.reason, event=event)


def _info(job: Job) -> PublicationInfo:
    result = job.result or {}
    if is_for_champion(job):
        gate = job.request.get("gate")
        holds_weights = bool(job.request["champion"])
    else:
        gate = result.get("gate")
        holds_weights = "model_url" in result
    return PublicationInfo(
        number=job.number,
        run_id=job.run_id,
        own_run=job.own_run,
        reason=job.reason,
        created_at=job.created_at,
        status=outcome(job.status, job.reason),
        subject=subject_of(job),
        gate=gate,
        holds_weights=holds_weights,
        model_url=result.get("model_url"),
        repo_url=result.get("repo_url"),
    )
