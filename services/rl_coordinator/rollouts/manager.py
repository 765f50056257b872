"""The coordinator's side of rollouts: it answers workers and runners, and ends attempts that stall."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from sqlalchemy import Connection

from evomesh.contracts.rollouts import (
    ADD_SPANS,
    CLAIM_ROLLOUTS,
    COUNT_TURNS,
    FINISH_ATTEMPT,
    GET_RESOURCES,
    MAX_PAYLOAD_BYTES,
    RUNNER_HEARTBEAT,
    AddSpans,
    AttemptRef,
    ClaimRollouts,
    FailureKind,
    FinishAttempt,
    ResourcesRef,
    RolloutOutcome,
    RunnerHeartbeat,
    RunnerHeartbeatReply,
    SpanCounts,
    StoredSpan,
)
from evomesh.contracts.workers import (
    COLLECT_ROLLOUTS,
    ENQUEUE_ROLLOUTS,
    GET_SPANS,
    POLL_SECONDS,
    CollectRollouts,
    EnqueueRollouts,
    SpansPage,
)
from evomesh.core.clock import now
from evomesh.core.concurrency import wait_at_most
from evomesh.core.errors import Conflict, NotFound, Unavailable
from evomesh.core.tasks import Resources
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.service.grace_period import TICK_SECONDS, GracePeriod
from evomesh.infra.service.service import Service
from rl_coordinator.rollouts import outcomes, spans, store, waiting
from rl_coordinator.rollouts.queue import RolloutQueue
from rl_coordinator.rollouts.store import AttemptKey
from rl_coordinator.runs import task_sets
from rl_coordinator.scheduling import attempts

log = logging.getLogger(__name__)


@dataclass
class Activity:
    """Of a live attempt. After a restart the times begin anew, since no heartbeat could be received meanwhile."""

    last_heartbeat: float = field(default_factory=time.monotonic)
    last_completion: float = field(default_factory=time.monotonic)  # or the attempt's start
    pending_calls: int = 0  # to the model
    streams: set[asyncio.Task[Any]] = field(default_factory=set)  # each ends once its reply is noted as a turn

    def note_completion(self) -> None:
        self.last_completion = time.monotonic()


class RolloutManager:
    def __init__(self, service: Service, on_free_run: Callable[[], None]) -> None:
        """`on_free_run` is called when a run that waited for a runner, or behind such a run, can go to a worker."""
        self._database = service.database
        self._mailbox = service.mailbox
        self._on_free_run = on_free_run
        self._lease_seconds = service.settings.lease_seconds
        self._grace_period = GracePeriod(service.bus, self._lease_seconds)
        self._runner_heartbeats: dict[tuple[str, str], float] = {}  # the latest, by agent and runner
        self._activities: dict[AttemptKey, Activity] = {}
        self._rollout_ended = asyncio.Event()

        self.queue = RolloutQueue(service, self.agents_with_runners)
        self._publisher = service.periodic(self.queue.publish_due, every=TICK_SECONDS)
        self._watchdog = service.periodic(self._watch, every=TICK_SECONDS)
        service.periodic(self._prune, every=3600)

        service.rpc.handle(ENQUEUE_ROLLOUTS, self._enqueue)
        service.rpc.handle(COLLECT_ROLLOUTS, self._collect)
        service.rpc.handle(GET_SPANS, self._get_spans)
        service.rpc.handle(RUNNER_HEARTBEAT, self._heartbeat)
        service.rpc.handle(CLAIM_ROLLOUTS, self._claim)
        service.rpc.handle(GET_RESOURCES, self._get_resources)
        service.rpc.handle(COUNT_TURNS, self._count_turns)
        service.rpc.handle(ADD_SPANS, self.add_spans)
        service.rpc.handle(FINISH_ATTEMPT, self._finish)

        metrics = service.metrics
        self._attempt_counter = metrics.counter(
            "rollout_attempts", "Attempts at rollouts that have ended.", status=("succeeded", *get_args(FailureKind))
        )
        self._span_counter = metrics.counter("spans", "Spans that were sent.", outcome=SpanCounts.model_fields)
        self._waiting_gauge = metrics.gauge("waiting_rollouts", "Rollouts that wait for a runner.")
        metrics.callback_gauge("runners", "Runners heard from lately.", self.count_runners)
        metrics.before_scrape.append(self._count_waiting)

    # Which runners there are.

    def count_runners(self) -> int:
        return len(self._live_runners())

    def count_runners_of(self, name: str) -> int:
        return sum(agent == name for agent, _ in self._live_runners())

    def agents_with_runners(self) -> set[str]:
        return {agent for agent, _ in self._live_runners()}

    def _live_runners(self) -> list[tuple[str, str]]:
        cutoff = time.monotonic() - self._lease_seconds
        self._runner_heartbeats = {runner: at for runner, at in self._runner_heartbeats.items() if at > cutoff}
        return list(self._runner_heartbeats)

    # Requests of workers.

    async def _enqueue(self, request: EnqueueRollouts) -> None:
        def enqueue(tx: Transaction) -> None:
            attempts.current(tx, request)  # raises if the worker has lost its lease
            store.enqueue(tx.sql, request)

        await self._mailbox.transact(enqueue)
        self._publisher.wake()

    async def _collect(self, request: CollectRollouts) -> list[RolloutOutcome]:
        """A long poll."""
        rollout_ended = self._rollout_ended  # taken before the query, so that no end is missed
        collect = partial(outcomes.collect, request=request)
        ended = await self._database.run_grouped(collect)
        if ended:
            return ended
        await wait_at_most(rollout_ended, POLL_SECONDS)
        return await self._database.run_grouped(collect)

    async def _get_spans(self, page: SpansPage) -> list[StoredSpan]:
        def read(sql: Connection) -> list[StoredSpan]:
            rollout = store.get(sql, page.rollout)
            return spans.read(sql, rollout.number, page.attempt, page.skip, MAX_PAYLOAD_BYTES)

        return await self._database.run_grouped(read)

    # Requests of runners and their agents.

    async def _heartbeat(self, heartbeat: RunnerHeartbeat) -> RunnerHeartbeatReply:
        held = set(heartbeat.held)
        for key in self._activities.keys() & held:
            self._activities[key].last_heartbeat = time.monotonic()
        if not heartbeat.leaving:
            is_first_runner = heartbeat.agent not in self.agents_with_runners()
            self._runner_heartbeats[heartbeat.agent, heartbeat.runner] = time.monotonic()
            if is_first_runner:
                self._publisher.wake()
                self._watchdog.wake()

        def reply(sql: Connection) -> RunnerHeartbeatReply:
            live = store.note_heartbeat(sql, held)
            return RunnerHeartbeatReply(
                over=list(held - live),
                seconds=min(1, self._lease_seconds / 4),
                known=bool(task_sets.agents_among(sql, [heartbeat.agent])),
            )

        return await self._database.run_grouped(reply)

    async def _claim(self, claims: ClaimRollouts) -> list[int | None]:
        def claim(sql: Connection) -> list[int | None]:
            return [store.claim(sql, rollout_id, claims.runner, key) for rollout_id, key in claims.keys]

        return await self._database.run_grouped(claim)

    async def _get_resources(self, ref: ResourcesRef) -> Resources:
        return await self._database.run_grouped(partial(store.get_resources, version=ref.version))

    async def _count_turns(self, ref: AttemptRef) -> int:
        await self._wait_for_streams(ref)
        rollout = await self._database.run_grouped(partial(store.get_live, ref=ref))
        return len(rollout.delivered)

    @contextmanager
    def calling_model(self, ref: AttemptRef) -> Iterator[Activity]:
        """While an attempt waits for the model, it can't time out."""
        activity = self._activities.setdefault((ref.rollout, ref.attempt), Activity())
        activity.pending_calls += 1
        try:
            yield activity
        finally:
            activity.pending_calls -= 1

    def note_stream(self, ref: AttemptRef, answering: asyncio.Task[Any]) -> None:
        streams = self._activities.setdefault((ref.rollout, ref.attempt), Activity()).streams

        def forget(_: object) -> None:
            streams.discard(answering)
            if not answering.cancelled():
                answering.exception()  # it is noted as a refusal, and the agent may be gone

        streams.add(answering)
        answering.add_done_callback(forget)

    async def _wait_for_streams(self, ref: AttemptRef) -> None:
        """An agent may stop reading a reply, and go on before it has become a turn."""
        activity = self._activities.get((ref.rollout, ref.attempt))
        if activity and activity.streams:
            await asyncio.wait(activity.streams)

    async def add_spans(self, request: AddSpans) -> SpanCounts:
        """A write whose outcome is unknown counts as failed."""
        encoded = spans.encode(request.spans)
        try:
            counts = await self._database.run_grouped(partial(store.add_spans, ref=request, encoded_spans=encoded))
        except (Conflict, Unavailable):
            counts = SpanCounts(failed=len(request.spans))
        self._count_spans(counts)
        return counts

    async def _finish(self, report: FinishAttempt) -> SpanCounts:
        await self._wait_for_streams(report)
        encoded = spans.encode(report.spans)
        rollout, counts = await self._database.run_grouped(partial(store.finish, report=report, encoded_spans=encoded))
        self._activities.pop((report.rollout, report.attempt), None)
        self._attempt_counter.labels(report.status).inc()
        self._count_spans(counts)
        if rollout.status == "requeuing":
            self._publisher.wake()
        else:
            self._wake_collectors()
        return counts

    # Ending attempts and rollouts.

    async def cancel(self, rollout_id: str) -> None:
        def cancel(sql: Connection) -> None:
            store.cancel(sql, store.get(sql, rollout_id), "It was cancelled on request.", worker_waits=True)

        await self._database.run_grouped(cancel)
        self._wake_collectors()

    async def _watch(self) -> None:
        grace_is_over = self._grace_period.has_passed()
        agents = self.agents_with_runners()

        def review(tx: Transaction) -> tuple[list[store.Rollout], bool]:
            run_is_free = waiting.review_runs(tx, agents, grace_is_over=grace_is_over)
            store.cancel_orphans(tx.sql)
            return store.all_live(tx.sql), run_is_free

        with self._grace_period.restart_on_outage():
            live, run_is_free = await self._mailbox.transact(review)
            if run_is_free:
                self._on_free_run()
            live_keys = {rollout.attempt_key for rollout in live}
            self._activities = {
                key: activity
                for key, activity in self._activities.items()
                if key in live_keys or activity.pending_calls
            }
            for rollout in live:
                await self._end_if_stalled(rollout)

    async def _end_if_stalled(self, rollout: store.Rollout) -> None:
        activity = self._activities.setdefault(rollout.attempt_key, Activity())
        silent_seconds = time.monotonic() - max(activity.last_heartbeat, self._grace_period.since)
        idle_seconds = time.monotonic() - max(activity.last_completion, self._grace_period.since)
        timeout = rollout.limits["timeout"]
        if silent_seconds > self._lease_seconds:
            await self._end_attempt(rollout, "unresponsive", "its runner died or fell silent")
        elif idle_seconds > timeout and not activity.pending_calls:
            reason = f"it neither called the model nor ended within {timeout:g} s (env_timeout)"
            await self._end_attempt(rollout, "timeout", reason)

    async def _end_attempt(self, rollout: store.Rollout, status: FailureKind, reason: str) -> None:
        ref = AttemptRef(rollout=rollout.id, attempt=rollout.attempt)
        try:
            await self._database.run_grouped(
                lambda sql: store.end_attempt(sql, store.get_live(sql, ref), status, reason)
            )
        except (Conflict, NotFound):  # the attempt has just ended by itself
            return
        log.warning("Rollout %s lost attempt %d: %s", ref.rollout, ref.attempt, reason)
        self._attempt_counter.labels(status).inc()
        self._wake_collectors()

    def _wake_collectors(self) -> None:
        self._rollout_ended.set()
        self._rollout_ended = asyncio.Event()

    async def _prune(self) -> None:
        while await self._database.run(partial(outcomes.prune, current_time=now())):
            pass

    # Metrics.

    def _count_spans(self, counts: SpanCounts) -> None:
        for outcome, count in counts:
            if count:
                self._span_counter.labels(outcome).inc(count)

    async def _count_waiting(self) -> None:
        self._waiting_gauge.set(await self._database.run(store.count_waiting))
