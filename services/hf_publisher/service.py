"""The publisher: events become stored jobs, and each job ends in one transaction with its announcement."""

import asyncio
import logging
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import Counter
from sqlalchemy import Connection, Row, delete, insert, select, update

from evomesh.clock import now
from evomesh.errors import EvomeshError, NotFound, Unavailable
from evomesh.events.payloads import BenchmarkRequested, ModelPublished, PublishFailed, PublishRequested, TrainCompleted
from evomesh.events.topics import COORDINATOR, PUBLISHER
from evomesh.events.wire import Origin
from evomesh.messaging.mailbox import Event, Transaction
from evomesh.messaging.rpc import call
from evomesh.runs import RunRecord, RunRef
from evomesh.runtime.service import Service
from evomesh.settings import Settings
from evomesh.storage.artifacts import Artifacts
from hf_publisher.folder import LocalFolder
from hf_publisher.publication import publish
from hf_publisher.tables import jobs, publications

log = logging.getLogger(__name__)

Job = Row[*tuple[Any, ...]]

_MOST_FAILURES = 4


class Publisher(Service):
    def __init__(self, settings: Settings) -> None:
        super().__init__(PUBLISHER, settings, Path(__file__).parent / "migrations")
        self._artifacts, self._destination = Artifacts(settings.home), LocalFolder(settings.home)
        self._queue = self.chore(self._work, every=1)
        self.on(TrainCompleted, self._enqueue)
        self.on(PublishRequested, self._enqueue)
        self.responder.add("publication", RunRef, lambda ref: self.database.run(lambda sql: _status(sql, ref.run_id)))
        self._outcomes = Counter("evomesh_publications", "Publications tried.", ["outcome"], registry=self.metrics)
        for outcome in ("with_weights", "dataset_only", "failed"):
            self._outcomes.labels(outcome)

    def _enqueue(self, tx: Transaction, event: Event[TrainCompleted] | Event[PublishRequested]) -> None:
        job = insert(jobs).values(
            run_id=event.payload.training_run_id,
            requested=isinstance(event.payload, PublishRequested),
            correlation_id=event.origin.correlation_id,
            parent_id=event.origin.parent_id,
            failures=0,
            not_before=now(),
        )
        tx.sql.execute(job)
        tx.after_commit(self._queue.wake)

    async def _work(self) -> None:
        def due(sql: Connection) -> Job | None:
            return sql.execute(select(jobs).where(jobs.c.not_before <= now()).order_by(jobs.c.number).limit(1)).first()

        while job := await self.database.run(due):
            try:
                await self._do(job)
            except Unavailable:
                raise
            except Exception:  # one job must not hold up those behind it
                log.exception("The job for %s failed, and will be tried again", job.run_id)
                await self.mailbox.transact(partial(_postpone, job=job))

    async def _do(self, job: Job) -> None:
        """The event only says where to look. What is published is the coordinator's record."""
        transact, origin = self.mailbox.transact, Origin(job.correlation_id, job.parent_id)
        try:
            run = RunRecord.model_validate(await call(self.bus, COORDINATOR, "record", RunRef(run_id=job.run_id)))
        except NotFound:
            reason = "This mesh did not train the run, and holds neither its weights nor its trajectories."
            return await transact(lambda tx: self._refuse(tx, job, origin, reason))

        if run.status != "completed" or run.publish == "none":
            if not job.requested:
                return await transact(lambda tx: _drop(tx, job))
            reason = f"The run is {run.status}." if run.status != "completed" else "The run asked to publish nothing."
            return await transact(lambda tx: self._refuse(tx, job, origin, reason))
        decided = await self.database.run(lambda sql: _decision(sql, job.run_id))
        if decided and not job.requested:
            return await transact(lambda tx: _drop(tx, job))
        if decided and decided.status == "published":
            reason = f"The run is published already, at {decided.event.get('model_url') or decided.event['repo_url']}."
            return await transact(lambda tx: self._refuse(tx, job, origin, reason))

        origin = Origin(run.correlation_id, job.parent_id if job.requested else run.last_event_id)
        try:
            event = await asyncio.to_thread(publish, run, self._artifacts, self._destination)
        except EvomeshError as error:
            reason, again = str(error), False
        except Exception as error:
            log.exception("Publishing %s failed", job.run_id)
            reason = f"{type(error).__name__}: {error}. Mend that, then send {PublishRequested.subject}."
            again = job.failures + 1 < _MOST_FAILURES
        else:
            return await transact(lambda tx: self._announce(tx, job, origin, event))
        await transact(lambda tx: _postpone(tx, job) if again else self._give_up(tx, job, origin, reason))

    def _announce(self, tx: Transaction, job: Job, origin: Origin, event: ModelPublished) -> None:
        _drop(tx, job)
        _decide(tx, job, status="published", event=event.as_sent())
        published = tx.send(event, origin)
        url = event.repo_url or event.model_url
        benchmark = BenchmarkRequested(
            training_run_id=job.run_id, model_id=event.model_id, repo_url=url, source=PUBLISHER
        )
        tx.send(benchmark, Origin(origin.correlation_id, str(published)))
        tx.after_commit(self._outcomes.labels("with_weights" if event.model_url else "dataset_only").inc)
        log.info("Run %s is published at %s", job.run_id, event.model_url or url)

    def _give_up(self, tx: Transaction, job: Job, origin: Origin, reason: str) -> None:
        _decide(tx, job, status="failed", reason=reason)
        self._refuse(tx, job, origin, reason)

    def _refuse(self, tx: Transaction, job: Job, origin: Origin, reason: str) -> None:
        _drop(tx, job)
        tx.send(PublishFailed(training_run_id=job.run_id, reason=reason, timestamp=now()), origin)
        tx.after_commit(self._outcomes.labels("failed").inc)
        log.warning("Run %s is not published: %s", job.run_id, reason)


def _drop(tx: Transaction, job: Job) -> None:
    tx.sql.execute(delete(jobs).where(jobs.c.number == job.number))


def _postpone(tx: Transaction, job: Job) -> None:
    later = {"failures": job.failures + 1, "not_before": now() + timedelta(seconds=2 ** min(job.failures, 10))}
    tx.sql.execute(update(jobs).where(jobs.c.number == job.number).values(later))


def _decide(tx: Transaction, job: Job, **values: Any) -> None:
    # A published row stays, so a second publication of the run would break its key and send nothing.
    tx.sql.execute(delete(publications).where(publications.c.run_id == job.run_id, publications.c.status == "failed"))
    tx.sql.execute(insert(publications).values(run_id=job.run_id, decided_at=now(), **values))


def _decision(sql: Connection, run_id: str) -> Row[*tuple[Any, ...]] | None:
    return sql.execute(select(publications).where(publications.c.run_id == run_id)).first()


def _status(sql: Connection, run_id: str) -> dict[str, Any]:
    decided = _decision(sql, run_id)
    retrying = sql.scalar(select(jobs.c.number).where(jobs.c.run_id == run_id, jobs.c.requested)) is not None
    if decided is None or (decided.status == "failed" and retrying):
        return {"status": "pending", "reason": None, "event": None}
    return {"status": decided.status, "reason": decided.reason, "event": decided.event}
