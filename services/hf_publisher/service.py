"""The publisher: events become stored jobs, and each job ends in one transaction with its announcement."""

import asyncio
import errno
import logging
import time
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from evomesh.contracts.events.payloads import (
    BenchmarkRequested,
    ModelPublished,
    PublishFailed,
    PublishRequested,
    TrainCompleted,
)
from evomesh.contracts.events.topics import COORDINATOR, PUBLISHER
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.publications import (
    CompletedRunsQuery,
    JobRef,
    JobState,
    Page,
    PublicationFinished,
    PublishChampion,
    PublishDataset,
)
from evomesh.contracts.runs import RunRecord, RunRef
from evomesh.core.clock import now
from evomesh.core.errors import EvomeshError, Unavailable
from evomesh.core.logs import about
from evomesh.core.settings import Settings, command_name
from evomesh.core.validation import StrictModel
from evomesh.infra.messaging.mailbox import INBOX_RETENTION, Event, Transaction
from evomesh.infra.messaging.rpc import call
from evomesh.infra.messaging.streams import RETENTION
from evomesh.infra.metrics import age
from evomesh.infra.service.process import degraded
from evomesh.infra.service.service import Service
from evomesh.infra.storage.lease import Timers
from hf_publisher.destinations.base import address, clear_staging, repository_named
from hf_publisher.destinations.errors import AccessDenied, RateLimited, TransientError
from hf_publisher.destinations.folder import LocalFolder
from hf_publisher.destinations.hub import Hub
from hf_publisher.jobs import store
from hf_publisher.jobs.runner import JobRunner, NothingToPublish
from hf_publisher.tables import Job
from hf_publisher.tables import jobs as jobs_table

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 600
_OVERDUE = timedelta(minutes=1)
_CHECK_AGAIN_SECONDS = 60  # the Hub allows few checks of a token


class Publisher(Service):
    def __init__(self, settings: Settings) -> None:
        super().__init__(
            PUBLISHER, settings, Path(__file__).parent / "migrations", Timers(due=[jobs_table.c.not_before])
        )
        fence = partial(self.database.wait, lambda _: None)
        hub = Hub(settings, fence) if settings.publishes_to_hub else None
        self._destination = hub or LocalFolder(settings.home, fence)
        self._work, self._queue = JobRunner(self, self._destination), self.periodic(self._work_off, every=0.5)
        self._hub_problem, self._paused_until = "The Hub has not checked HF_TOKEN yet." if hub else None, 0.0
        if hub:
            self._token_settled = False
            self.periodic(partial(self._check_token, hub), every=_CHECK_AGAIN_SECONDS)

        self._looked_until = now() - RETENTION
        self.periodic(self._look_for_missed, every=_OVERDUE.total_seconds() / 2)
        self.periodic(self._prune, every=3600)
        self.on(TrainCompleted, self._on_event)
        self.on(PublishRequested, self._on_event)
        ask = self.database.run
        self.rpc.add("publication", RunRef, lambda ref: ask(partial(store.state_of_run, run_id=ref.run_id)))
        self.rpc.add("last_word", RunRef, lambda ref: ask(partial(store.last_word, run_id=ref.run_id)))
        self.rpc.add("verify", RunRef, self._work.damage_in)
        self.rpc.add("job", JobRef, lambda ref: ask(partial(store.state_of_job, job_id=str(ref.job))))
        self.rpc.add("dataset", PublishDataset, self._on_order)
        self.rpc.add("champion", PublishChampion, self._on_move)
        self.rpc.add("destination", StrictModel, self._address)
        self.rpc.add("hub", StrictModel, self._hub_state)
        self.rpc.add("publications", Page, lambda page: ask(partial(store.listing, page=page)))

        outcomes = "with_weights", "dataset_only", "refused", "failed"
        self._outcomes = self.metrics.counter("publications", "Publications that have ended.", outcome=outcomes)
        self._pending = self.metrics.gauge("pending_publications", "Publications that wait or are being written.")
        self._pending_age = self.metrics.gauge("pending_publication_age_seconds", "How long the oldest has waited.")
        self.metrics.before_scrape.append(self._count_pending)

    async def health(self) -> dict[str, Any]:
        return degraded(await super().health() | {"huggingface": await self._hub_state()}, self._hub_problem)

    async def _prune(self) -> None:
        """Jobs that had nothing to do."""
        job = jobs_table.c
        old = job.created_at < now() - INBOX_RETENTION
        await self.database.purge(job.number, job.status.in_(("repeated", "refused")), old)

    async def _count_pending(self) -> None:
        count, oldest = await self.database.run(store.backlog)
        self._pending.set(count)
        self._pending_age.set(age(oldest))

    async def _look_for_missed(self) -> None:
        """A broker that loses power can lose an event that it has acknowledged."""
        self._looked_until = min(self._looked_until, now() - _OVERDUE)  # the clock may have been set back
        while True:
            asked = CompletedRunsQuery(after=self._looked_until, until=now() - _OVERDUE)
            if not (found := await call(self.bus, COORDINATOR, "completions", asked)):
                return
            await self.database.run(partial(store.add_missed, run_ids=[run_id for run_id, _ in found]))
            self._looked_until = datetime.fromisoformat(found[-1][1])

    async def _address(self, _: object) -> str:
        return address(self._destination)

    async def _hub_state(self, _: object = None) -> str:
        return "disabled" if self._destination.kind == "local" else "disconnected" if self._hub_problem else "connected"

    async def _check_token(self, hub: Hub) -> None:
        """Until the Hub has said yes or no. After that, publications show how things stand."""
        if self._token_settled:
            return
        try:
            await asyncio.to_thread(hub.check_token)
        except (EvomeshError, TransientError, RateLimited) as error:
            self._hub_problem, self._token_settled = str(error), isinstance(error, EvomeshError)
            log.warning("%s", error)
        else:
            self._hub_problem, self._token_settled = None, True

    def _on_event(self, tx: Transaction, event: Event[TrainCompleted] | Event[PublishRequested]) -> None:
        request, requested = event.payload, isinstance(event.payload, PublishRequested)
        store.add(tx.sql, request.training_run_id, request.as_sent(), event.origin, requested=requested)
        tx.after_commit(self._queue.wake)

    async def _on_order(self, order: PublishDataset) -> None:
        repository_named(self._destination, order.name)
        request, origin = order.model_dump(mode="json"), Origin(parent_id=str(order.job))
        await self.database.run(lambda sql: store.add(sql, None, request, origin, requested=True))
        self._queue.wake()

    async def _on_move(self, order: PublishChampion) -> JobState:
        await self.database.run(partial(store.add_move, order=order))
        self._queue.wake()
        return await self.database.run(partial(store.state_of_job, job_id=str(order.job)))

    async def _work_off(self) -> None:
        while time.monotonic() >= self._paused_until and (job := await self.database.run(store.due)):
            await asyncio.to_thread(clear_staging, self.settings.home)
            try:
                run = await self._work.record_of(job)
                with about(job.run_id, (run or job).correlation_id):
                    await self._attempt(job, run)
            except Unavailable as error:
                await self.database.run(partial(store.postpone, job=job, seconds=1, reason=None, failed=False))
                log.debug("Job %s waits: %s", job.id, error)
            except Exception:  # one job must not hold up those behind it
                log.exception("Job %s failed, and will be tried again", job.id)
                await self.database.run(partial(store.postpone, job=job, seconds=30, reason=None, failed=False))

    async def _attempt(self, job: Job, run: RunRecord | None) -> None:
        """Write, store the result, tell the coordinator, announce. A crash goes back to the last thing stored."""
        transact, origin = self.mailbox.transact, Origin(job.correlation_id, job.parent_id)
        if run:
            origin = Origin(run.correlation_id, job.parent_id if job.requested else run.last_event_id)
        if job.result is None:
            job = await self.database.run(partial(store.change, job=job, own_run=bool(run)))
            try:
                result = await self._work.do(job, run)
            except NothingToPublish as needless:
                return await transact(partial(self._pass_over, job, origin, needless))
            except Unavailable:
                raise
            except Exception as error:  # noqa: BLE001 (it becomes the job's reason)
                return await self._set_back(job, origin, error)
            self._hub_problem, self._token_settled = None, True
            job = await self.database.run(
                partial(store.change, job=job, result=result, destination=address(self._destination))
            )
        await self._settle(job)
        return await transact(partial(self._announce, job, origin))

    async def _set_back(self, job: Job, origin: Origin, error: Exception) -> None:
        if isinstance(error, RateLimited):  # the limit is the token's, so all jobs wait
            log.warning("%s", error)
            self._paused_until = time.monotonic() + error.seconds
            waiting = partial(store.postpone, job=job, seconds=error.seconds, reason=str(error), failed=False)
            return await self.database.run(waiting)
        reason = self.redactor.clean(str(error))
        if isinstance(error, TransientError | AccessDenied):
            self._hub_problem = reason
        elif not isinstance(error, EvomeshError):
            log.error("Job %s failed", job.id, exc_info=error)
            reason = f"{type(error).__name__}: {reason}."
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # it only waits for room
            return await self.database.run(partial(store.postpone, job=job, seconds=2, reason=reason, failed=False))
        if not isinstance(error, EvomeshError):
            if job.failures + 1 < self.settings.publish_attempts:
                pause = min(2**job.failures, _LONGEST_PAUSE)
                return await self.database.run(
                    partial(store.postpone, job=job, seconds=pause, reason=reason, failed=True)
                )
            reason += f" Nothing is lost: try again with `{command_name()} publish {job.run_id}`." * bool(job.run_id)
        await self._settle(job)
        return await self.mailbox.transact(partial(self._fail, job, origin, reason, "failed"))

    async def _settle(self, job: Job) -> None:
        if store.is_for_champion(job):  # it holds no trajectories
            return
        settlement = PublicationFinished(job=job.id, own_run=job.run_id if job.own_run else None, facts=job.result)
        await call(self.bus, COORDINATOR, "settle", settlement)

    def _announce(self, job: Job, origin: Origin, tx: Transaction) -> None:
        result, url = dict(job.result), job.result.get("repo_url") or job.result["model_url"]
        if job.run_id:
            pictured = {key: result.pop(key) for key in ("picture_url",) if key in result}
            event = ModelPublished.model_validate(result)
            shared = {key: result[key] for key in ("training_run_id", "model_id", "gate", "source") if key in result}
            benchmark = BenchmarkRequested.model_validate(shared | pictured | {"repo_url": url})
            tx.send(benchmark, Origin(origin.correlation_id, str(tx.send(event, origin))))
            result = event.as_sent()
        store.change(tx.sql, job, status="published", reason=None, result=result)
        tx.after_commit(self._outcomes.labels("with_weights" if "model_url" in result else "dataset_only").inc)
        log.info("Published %s", " ".join([result.get("model_url", url), *result.get("warnings", ())]))

    def _pass_over(self, job: Job, origin: Origin, needless: NothingToPublish, tx: Transaction) -> None:
        if needless.reason:
            self._fail(job, origin, needless.reason, "refused", tx)
        else:
            store.change(tx.sql, job, status="repeated" if needless.result else "refused", result=needless.result)

    def _fail(self, job: Job, origin: Origin, reason: str, status: str, tx: Transaction) -> None:
        store.change(tx.sql, job, status=status, reason=reason)
        if job.run_id:
            tx.send(PublishFailed(training_run_id=job.run_id, reason=reason, timestamp=now()), origin)
        tx.after_commit(self._outcomes.labels(store.outcome(status, reason)).inc)
        log.warning("%s is not published: %s", store.subject_of(job), reason)
