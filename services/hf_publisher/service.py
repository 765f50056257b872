"""The publisher. An event becomes a stored job, the job writes repositories, and then it is announced.

Read in this order: `_on_event`, `_run_due_jobs`, `_attempt`, `_publish_run`, `_announce`. For a run of this mesh the
publisher trusts only the coordinator's record, never the event.
"""

import asyncio
import errno
import logging
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast

from sqlalchemy import Connection

from evomesh.contracts import publications
from evomesh.contracts.events.payloads import (
    BenchmarkRequested,
    ModelPublished,
    PublishFailed,
    PublishRequested,
    TrainCompleted,
)
from evomesh.contracts.events.topics import PUBLISHER
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.method import Method, Reply, Request
from evomesh.contracts.publications import (
    CompletedRunsQuery,
    HubState,
    JobRef,
    JobState,
    PublicationFinished,
    PublishChampion,
    PublishDataset,
)
from evomesh.contracts.runs import GET_RUN, RunRecord, RunRef
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, EvomeshError, Invalid, NotFound, Unavailable
from evomesh.core.logs import log_context
from evomesh.core.settings import Settings, command_name
from evomesh.infra.messaging.mailbox import INBOX_RETENTION, Event, Transaction
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.messaging.streams import RETENTION
from evomesh.infra.metrics import age
from evomesh.infra.service.process import degraded
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.lease import Timers
from hf_publisher.destinations import open_destination
from hf_publisher.destinations.base import AccessDenied, Destination, RateLimited, TransientError, clear_staging
from hf_publisher.destinations.local import LocalFolder
from hf_publisher.destinations.repositories import repository_named
from hf_publisher.exports.repository_builder import RepositoryBuilder
from hf_publisher.jobs import datasets, store
from hf_publisher.tables import Job, JobResult, JobStatus, jobs

log = logging.getLogger(__name__)

_MAX_RETRY_SECONDS = 600
_OVERDUE = timedelta(minutes=1)  # a completed run without a job has lost its event after this long
_ACCESS_CHECK_SECONDS = 60  # the Hub allows few checks of a token


class NothingToPublish(Exception):
    """With a `result`, the run is published already. A `reason` is sent back in `publish.failed`."""

    def __init__(self, reason: str | None = None, result: JobResult | None = None) -> None:
        self.reason = reason
        self.result = result


class Publisher(Service):
    def __init__(self, settings: Settings) -> None:
        super().__init__(PUBLISHER, settings, Path(__file__).parent / "migrations", Timers(due=[jobs.c.not_before]))
        # Any transaction raises once another publisher has taken the lease, so an empty one serves as a fence.
        self._destination = open_destination(settings, fence=partial(self.database.wait, lambda _: None))
        self._artifacts = Artifacts.of(settings)
        self._has_checked_access = False
        self._paused_until = 0.0
        self._searched_until = now() - RETENTION

        self.on(TrainCompleted, self._on_event)
        self.on(PublishRequested, self._on_event)

        self._queue = self.periodic(self._run_due_jobs, every=0.5)
        self.periodic(self._check_access, every=_ACCESS_CHECK_SECONDS)
        self.periodic(self._add_missed_runs, every=_OVERDUE.total_seconds() / 2)
        self.periodic(self._prune, every=3600)

        self._serve_query(publications.GET_PUBLICATION, store.state_of_run)
        self._serve_query(publications.GET_LATEST_PUBLICATION, store.latest_state_of_run)
        self._serve_query(publications.GET_JOB, store.state_of_job)
        self._serve_query(publications.LIST_PUBLICATIONS, store.list_publications)
        self.rpc.handle(publications.PUBLISH_DATASET, self._queue_dataset)
        self.rpc.handle(publications.PUBLISH_CHAMPION, self._queue_champion)
        self.rpc.handle(publications.VERIFY_PUBLICATION, self._verify)
        self.rpc.handle(publications.GET_DESTINATION, self._address)
        self.rpc.handle(publications.GET_HUB_STATE, self._hub_state)

        outcomes = ("with_weights", "dataset_only", "refused", "failed")
        self._outcomes = self.metrics.counter("publications", "Publications that have ended.", outcome=outcomes)
        self._pending = self.metrics.gauge("pending_publications", "Publications that wait or are being written.")
        self._pending_age = self.metrics.gauge("pending_publication_age_seconds", "How long the oldest has waited.")
        self.metrics.before_scrape.append(self._count_pending)

    # From an event to its announcement.

    def _on_event(self, tx: Transaction, event: Event[TrainCompleted] | Event[PublishRequested]) -> None:
        payload = event.payload
        requested = isinstance(payload, PublishRequested)
        store.add(tx.sql, payload.training_run_id, payload.as_sent(), event.origin, requested=requested)
        tx.after_commit(self._queue.wake)

    async def _run_due_jobs(self) -> None:
        while time.monotonic() >= self._paused_until:
            job = await self.database.run(store.next_due)
            if job is None:
                return
            await asyncio.to_thread(clear_staging, self.settings.home)
            try:
                run = await self._find_run(job)
                with log_context(job.run_id, (run or job).correlation_id):
                    await self._attempt(job, run)
            except Unavailable as error:
                await self._postpone(job, seconds=1)
                log.debug("Job %s waits: %s", job.id, error)
            except Exception:  # one job must not hold up those behind it
                log.exception("Job %s failed, and will be tried again", job.id)
                await self._postpone(job, seconds=30)

    async def _find_run(self, job: Job) -> RunRecord | None:
        """None unless the job is for a run of this mesh."""
        if job.run_id is None:
            return None
        try:
            return await call_method(self.bus, GET_RUN, RunRef(run_id=job.run_id))
        except NotFound:
            return None

    async def _attempt(self, job: Job, run: RunRecord | None) -> None:
        """Writes, stores the result, tells the coordinator, and announces. After a crash, a stored result is reused."""
        if run:
            origin = Origin(run.correlation_id, job.parent_id if job.requested else run.last_event_id)
        else:
            origin = Origin(job.correlation_id, job.parent_id)

        if job.result is None:
            job = await self._change(job, own_run=run is not None)
            try:
                result = await self._publish(job, run)
            except NothingToPublish as nothing:
                await self.mailbox.transact(partial(self._skip, job, origin, nothing))
                return
            except Unavailable:
                raise
            except Exception as error:  # noqa: BLE001 (it becomes the job's reason)
                await self._retry_or_fail(job, origin, error)
                return
            self._destination.problem = None
            self._has_checked_access = True
            job = await self._change(job, result=result, destination=self._destination.address)

        await self._tell_coordinator(job)
        await self.mailbox.transact(partial(self._announce, job, origin))

    async def _publish(self, job: Job, run: RunRecord | None) -> JobResult:
        builder = await self._new_builder(self._destination)
        if job.run_id:
            result = await self._publish_run(builder, job, job.run_id, run)
            common: JobResult = {"training_run_id": job.run_id, "run_id": job.run_id, "source": PUBLISHER}
            return result | common | {"timestamp": now().isoformat()}
        if store.is_for_champion(job):
            request = PublishChampion.model_validate(job.request)
            champion = None
            if request.champion:
                champion = await call_method(self.bus, GET_RUN, RunRef(run_id=request.champion))
            repository = await asyncio.to_thread(builder.publish_champion, request, champion)
            return cast(JobResult, repository.model_dump())
        dataset = await datasets.publish_named_dataset(self.bus, builder, PublishDataset.model_validate(job.request))
        return cast(JobResult, dataset.model_dump())

    async def _publish_run(self, builder: RepositoryBuilder, job: Job, run_id: str, run: RunRecord | None) -> JobResult:
        """Publishes what the destination still lacks of the run. `run` is None if this mesh did not train it."""
        if run and run.status != "completed":
            raise NothingToPublish(f"The run is {run.status}." if job.requested else None)
        if run and run.publish == "none":
            raise NothingToPublish("The run asked to publish nothing." if job.requested else None)

        history = await self.database.run(partial(store.history, run_id=run_id, own_run=run is not None))
        published = [earlier for earlier in history if earlier.status == "published"]
        # A repeated `train.completed` is ignored, except that another trainer may retry a publication that failed.
        is_repeat = bool(history if run else published)
        if is_repeat and not job.requested:
            raise NothingToPublish
        results_here = (earlier.result for earlier in published if earlier.destination == self._destination.address)
        existing = next(results_here, None)

        if run is None:
            if existing:
                raise NothingToPublish(result=existing)
            reports = (other.request for other in (job, *published, *history) if not other.requested)
            return await datasets.publish_external_run(self.bus, builder, job, run_id, next(reports, {}))

        # An override still holds when the run is published to another destination.
        override_gate = any(other.request.get("override_gate") for other in (job, *published) if other.requested)
        is_damaged = False
        if existing:
            if not run.files_left:
                is_damaged = await asyncio.to_thread(builder.find_damage, run, existing) is not None
            adds_weights = override_gate and run.publish != "dataset" and "model_url" not in existing
            if not is_damaged and not adds_weights:
                raise NothingToPublish(result=existing)
        if run.files_left:
            raise NothingToPublish("The run's files were deleted, to make room.")
        return await asyncio.to_thread(builder.publish_run, run, override_gate=override_gate, overwrite=is_damaged)

    async def _tell_coordinator(self, job: Job) -> None:
        """The coordinator marks the trajectories as published, and deletes the job's selection."""
        if store.is_for_champion(job):  # it has no trajectories
            return
        facts = None if job.result is None else dict(job.result)
        finished = PublicationFinished(job=job.id, own_run=job.run_id if job.own_run else None, facts=facts)
        await call_method(self.bus, publications.FINISH_PUBLICATION, finished)

    def _announce(self, job: Job, origin: Origin, tx: Transaction) -> None:
        """Ends the job in the same transaction that sends its events."""
        result: dict[str, Any] = dict(job.result or {})
        url = result.get("repo_url") or result["model_url"]
        if job.run_id:
            shared = ("training_run_id", "model_id", "picture_url", "gate", "source")
            benchmark = BenchmarkRequested(repo_url=url, **{key: result[key] for key in shared if key in result})
            result.pop("picture_url", None)
            published = ModelPublished.model_validate(result)
            event_id = tx.send(published, origin)
            tx.send(benchmark, Origin(origin.correlation_id, str(event_id)))
            result = published.as_sent()
        store.change(tx.sql, job, status="published", reason=None, result=result)
        tx.after_commit(self._outcomes.labels("with_weights" if "model_url" in result else "dataset_only").inc)
        log.info("Published %s", " ".join([result.get("model_url", url), *result.get("warnings", ())]))

    async def _change(self, job: Job, **values: object) -> Job:
        return await self.database.run(lambda sql: store.change(sql, job, **values))

    async def _new_builder(self, destination: Destination) -> RepositoryBuilder:
        def is_our_job(job_id: str) -> bool:
            return self.database.wait(partial(store.exists, job_id=job_id))

        mesh_id = await self.database.run(store.mesh_id)
        return RepositoryBuilder(self._artifacts, destination, self.redactor, mesh_id, is_our_job)

    # Jobs that publish nothing.

    def _skip(self, job: Job, origin: Origin, nothing: NothingToPublish, tx: Transaction) -> None:
        if nothing.reason:
            self._fail(job, origin, nothing.reason, "refused", tx)
        else:
            store.change(tx.sql, job, status="repeated" if nothing.result else "refused", result=nothing.result)

    async def _retry_or_fail(self, job: Job, origin: Origin, error: Exception) -> None:
        """An `EvomeshError` is final. A rate limit or a full disk is waited out. Other errors are retried."""
        if isinstance(error, RateLimited):  # the limit is the token's, so all jobs wait
            log.warning("%s", error)
            self._paused_until = time.monotonic() + error.seconds
            await self._postpone(job, error.seconds, str(error))
            return

        reason = self.redactor.clean(str(error))
        if isinstance(error, TransientError | AccessDenied):
            self._destination.problem = reason
        elif not isinstance(error, EvomeshError):
            log.error("Job %s failed", job.id, exc_info=error)
            reason = f"{type(error).__name__}: {reason}."

        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            await self._postpone(job, seconds=2, reason=reason)
            return
        if not isinstance(error, EvomeshError):
            if job.failures + 1 < self.settings.publish_attempts:
                await self._postpone(job, min(2**job.failures, _MAX_RETRY_SECONDS), reason, failures=job.failures + 1)
                return
            if job.run_id:
                reason += f" Nothing is lost: try again with `{command_name()} publish {job.run_id}`."
        await self._tell_coordinator(job)
        await self.mailbox.transact(partial(self._fail, job, origin, reason, "failed"))

    async def _postpone(self, job: Job, seconds: float, reason: str | None = None, **values: object) -> None:
        await self._change(job, not_before=now() + timedelta(seconds=seconds), reason=reason, **values)

    def _fail(self, job: Job, origin: Origin, reason: str, status: JobStatus, tx: Transaction) -> None:
        store.change(tx.sql, job, status=status, reason=reason)
        if job.run_id:
            tx.send(PublishFailed(training_run_id=job.run_id, reason=reason, timestamp=now()), origin)
        tx.after_commit(self._outcomes.labels(store.outcome(status, reason)).inc)
        log.warning("%s is not published: %s", store.subject_of(job), reason)

    # Requests from the other services.

    def _serve_query(self, method: Method[Request, Reply], query: Callable[[Connection, Request], Reply]) -> None:
        async def handler(request: Request) -> Reply:
            return await self.database.run(lambda sql: query(sql, request))

        self.rpc.handle(method, handler)

    async def _queue_dataset(self, request: PublishDataset) -> None:
        repository_named(self._destination, request.name)  # so that the caller hears of an illegal name at once
        await self.database.run(partial(store.add_request, request=request))
        self._queue.wake()

    async def _queue_champion(self, request: PublishChampion) -> JobState:
        await self.database.run(partial(store.add_request, request=request))
        self._queue.wake()
        return await self.database.run(partial(store.state_of_job, ref=JobRef(job=request.job)))

    async def _verify(self, ref: RunRef) -> str | None:
        """What is wrong with a run's latest publication, if anything."""
        history = await self.database.run(partial(store.history, run_id=ref.run_id, own_run=True))
        latest = next((job for job in history if job.status == "published"), None)
        if latest is None or latest.result is None:
            return "It is not published."
        reachable = (self._destination, LocalFolder(self.settings, fence=lambda: None))
        destination = next((candidate for candidate in reachable if candidate.address == latest.destination), None)
        if destination is None:
            return f"It was published to {latest.destination}, which is no longer the destination."
        run = await call_method(self.bus, GET_RUN, ref)
        builder = await self._new_builder(destination)
        try:
            return await asyncio.to_thread(builder.find_damage, run, latest.result)
        except (TransientError, RateLimited, Invalid, Conflict, OSError) as error:
            return str(error)

    async def _address(self, _: object) -> str:
        return self._destination.address

    async def _hub_state(self, _: object = None) -> HubState:
        if not self.settings.publishes_to_hub:
            return "disabled"
        return "disconnected" if self._destination.problem else "connected"

    # Health and upkeep.

    async def health(self) -> dict[str, Any]:
        health = await super().health() | {"huggingface": await self._hub_state()}
        return degraded(health, self._destination.problem)

    async def _check_access(self) -> None:
        """Repeats until the destination has accepted or refused us. After that, publications show its state."""
        if self._has_checked_access:
            return
        try:
            await asyncio.to_thread(self._destination.check_access)
        except (EvomeshError, TransientError, RateLimited) as error:
            self._destination.problem = str(error)
            self._has_checked_access = isinstance(error, EvomeshError)
            log.warning("%s", error)
        else:
            self._destination.problem = None
            self._has_checked_access = True

    async def _add_missed_runs(self) -> None:
        """A broker that loses power can lose an event that it has acknowledged."""
        self._searched_until = min(self._searched_until, now() - _OVERDUE)  # the clock may have been set back
        while True:
            query = CompletedRunsQuery(after=self._searched_until, until=now() - _OVERDUE)
            completed = await call_method(self.bus, publications.LIST_COMPLETED_RUNS, query)
            if not completed:
                return
            await self.database.run(partial(store.add_missed, run_ids=[run_id for run_id, _ in completed]))
            _, self._searched_until = completed[-1]

    async def _prune(self) -> None:
        """Deletes old jobs that had nothing to do."""
        is_old = jobs.c.created_at < now() - INBOX_RETENTION
        await self.database.purge(jobs.c.number, jobs.c.status.in_(("repeated", "refused")), is_old)

    async def _count_pending(self) -> None:
        count, oldest = await self.database.run(store.backlog)
        self._pending.set(count)
        self._pending_age.set(age(oldest))
