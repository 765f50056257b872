"""The coordinator's side of rollouts: it answers workers and runners, and notices when an attempt stalls."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from sqlalchemy import Connection, exists, func, select

from evomesh.contracts.rollouts import (
    LIVE,
    MAX_PAYLOAD_BYTES,
    WAITING,
    AddSpans,
    AttemptRef,
    AttemptState,
    ClaimRollouts,
    FailureKind,
    FinishAttempt,
    ResourcesRef,
    RolloutOutcome,
    RunnerHeartbeat,
    RunnerHeartbeatReply,
    SpanCounts,
)
from evomesh.contracts.workers import POLL_SECONDS, Collect, Enqueue, SpansPage
from evomesh.core.clock import now
from evomesh.core.concurrency import wait_at_most
from evomesh.core.errors import Conflict, NotFound, Unavailable
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.service.grace_period import TICK_SECONDS, GracePeriod
from evomesh.infra.service.service import Service
from rl_coordinator.rollouts import outcomes, spans, store, waiting
from rl_coordinator.rollouts.queue import Queue
from rl_coordinator.runs import task_sets
from rl_coordinator.scheduling import attempts
from rl_coordinator.tables import rollouts, runs

log = logging.getLogger(__name__)

Key = tuple[str, int]  # a rollout's id, and an attempt's number

_ORPHANED = ~exists().where(
    runs.c.run_id == rollouts.c.run_id, runs.c.attempt == rollouts.c.run_attempt, runs.c.worker.is_not(None)
)


@dataclass
class _Clock:
    """Of a live attempt. After a restart it begins anew, since nobody could be heard meanwhile."""

    heard: float = field(default_factory=time.monotonic)
    active: float = field(default_factory=time.monotonic)  # when it began, or last had an answer from the model
    calls: int = 0  # that wait for the model


class RolloutManager:
    def __init__(self, service: Service, on_free_run: Callable[[], None]) -> None:
        self._service, self._on_free_run, self._together = service, on_free_run, service.database.together
        self._lease = service.settings.lease_seconds
        self._hearing = GracePeriod(service.bus, self._lease)
        self._runners: dict[tuple[str, str], float] = {}  # by agent and runner
        self._clocks: dict[Key, _Clock] = {}
        self._ended = asyncio.Event()
        self.queue = Queue(service, self.present)
        self._offers = service.periodic(self.queue.offer, every=TICK_SECONDS)
        self._watchdog = service.periodic(self._watch, every=TICK_SECONDS)
        service.periodic(self._prune, every=3600)

        add, read = service.rpc.add, self._together
        add("enqueue", Enqueue, self._enqueue)
        add("collect", Collect, self._collect)
        add("spans_of", SpansPage, lambda page: read(partial(_spans_of, page)))
        add("runner_beat", RunnerHeartbeat, self._beat)
        add("claim_rollouts", ClaimRollouts, self._claim)
        add("resources", ResourcesRef, lambda ref: read(partial(outcomes.resources_of, version=ref.version)))
        add("turns", AttemptRef, lambda ref: read(lambda sql: len(store.live(sql, ref).delivered)))
        add("add_spans", AddSpans, self.add_spans)
        add("finish", FinishAttempt, self._finish)

        metrics, endings = service.metrics, ("succeeded", *get_args(FailureKind))
        self._attempts = metrics.counter("rollout_attempts", "Attempts at rollouts that have ended.", status=endings)
        self._spans = metrics.counter("spans", "Spans that were sent.", outcome=SpanCounts.model_fields)
        self._waiting = metrics.gauge("waiting_rollouts", "Rollouts that wait for a runner.")
        metrics.reading("runners", "Runners heard from lately.", self.runners)
        metrics.before_scrape.append(self._count_waiting)

    def runners(self) -> int:
        return len(self._recent())

    async def _count_waiting(self) -> None:
        waiting = select(func.count()).where(rollouts.c.status.in_(WAITING))
        self._waiting.set(await self._service.database.run(lambda sql: sql.execute(waiting).scalar_one()))

    def present(self) -> set[str]:
        """The agents that have a runner."""
        return {agent for agent, _ in self._recent()}

    def runners_of(self, name: str) -> int:
        return sum(agent == name for agent, _ in self._recent())

    @contextmanager
    def calling(self, key: Key) -> Iterator[Callable[[], None]]:
        """Time spent waiting for the model is not the agent's. It yields what to call when there was an answer."""
        clock = self._clocks.setdefault(key, _Clock())
        clock.calls += 1
        try:
            yield lambda: setattr(clock, "active", time.monotonic())
        finally:
            clock.calls -= 1

    async def add_spans(self, batch: AddSpans) -> SpanCounts:
        """A write whose outcome is unknown counts as failed."""
        try:
            tally = await self._together(partial(store.add_spans, ref=batch, batch=spans.pack(batch.spans)))
        except (Conflict, Unavailable):
            tally = SpanCounts(failed=len(batch.spans))
        return self._counted(tally)

    async def cancel(self, rollout_id: str) -> None:
        await self._together(
            lambda sql: store.cancel(sql, store.find(sql, rollout_id), "It was cancelled on request.", awaited=True)
        )
        self._announce_end()

    def _recent(self) -> dict[tuple[str, str], float]:
        self._runners = {key: at for key, at in self._runners.items() if time.monotonic() - at < self._lease}
        return self._runners

    async def _enqueue(self, request: Enqueue) -> None:
        def enqueue(tx: Transaction) -> None:
            attempts.current(tx, request)
            store.enqueue(tx.sql, request)

        await self._service.mailbox.transact(enqueue)
        self._offers.wake()

    async def _collect(self, request: Collect) -> list[RolloutOutcome]:
        ended = self._ended
        if found := await self._together(partial(outcomes.collect, request=request)):
            return found
        await wait_at_most(ended, POLL_SECONDS)
        return await self._together(partial(outcomes.collect, request=request))

    async def _beat(self, beat: RunnerHeartbeat) -> RunnerHeartbeatReply:
        def note(sql: Connection) -> tuple[set[Key], bool]:
            named = rollouts.c.id.in_([rollout for rollout, _ in beat.held]), rollouts.c.status.in_(LIVE)
            held = [one for one in store.where(sql, *named) if (one.id, one.attempt) in beat.held]
            for rollout in held:
                store.stir(sql, rollout)
            return {(one.id, one.attempt) for one in held}, bool(task_sets.agents_among(sql, [beat.agent]))

        for key in self._clocks.keys() & set(beat.held):
            self._clocks[key].heard = time.monotonic()
        if not beat.leaving:
            new = beat.agent not in self.present()
            self._runners[beat.agent, beat.runner] = time.monotonic()
            for chore in (self._offers, self._watchdog) if new else ():
                chore.wake()
        alive, known = await self._together(note)
        return RunnerHeartbeatReply(over=list(set(beat.held) - alive), seconds=min(1, self._lease / 4), known=known)

    async def _claim(self, claims: ClaimRollouts) -> list[int | None]:
        return await self._together(
            lambda sql: [store.claim(sql, rollout, claims.runner, key) for rollout, key in claims.keys]
        )

    async def _finish(self, report: FinishAttempt) -> SpanCounts:
        rollout, tally = await self._together(partial(store.finish, report=report, batch=spans.pack(report.spans)))
        self._clocks.pop((report.rollout, report.attempt), None)
        self._attempts.labels(report.status).inc()
        self._offers.wake() if rollout.status == "requeuing" else self._announce_end()
        return self._counted(tally)

    def _counted(self, tally: SpanCounts) -> SpanCounts:
        for outcome, count in tally:
            if count:
                self._spans.labels(outcome).inc(count)
        return tally

    def _announce_end(self) -> None:
        self._ended.set()
        self._ended = asyncio.Event()

    async def _watch(self) -> None:
        sure, present = self._hearing.long_enough(), self.present()

        def look(tx: Transaction) -> tuple[list[store.Standing], bool]:
            freed = waiting.review(tx, present, sure=sure)
            for rollout in store.where(tx.sql, rollouts.c.status.in_((*WAITING, *LIVE)), _ORPHANED):
                store.cancel(tx.sql, rollout, "Its run has ended, or lost its worker.", awaited=False)
            return store.where(tx.sql, rollouts.c.status.in_(LIVE)), freed

        with self._hearing.deaf_in_outages():
            live, freed = await self._service.mailbox.transact(look)
            if freed:
                self._on_free_run()
            keys = {(rollout.id, rollout.attempt) for rollout in live}
            self._clocks = {key: clock for key, clock in self._clocks.items() if key in keys or clock.calls}
            for rollout in live:
                if verdict := self._stalled(rollout):
                    await self._end(AttemptRef(rollout=rollout.id, attempt=rollout.attempt), *verdict)

    def _stalled(self, rollout: store.Standing) -> tuple[AttemptState, str] | None:
        clock, moment = self._clocks.setdefault((rollout.id, rollout.attempt), _Clock()), time.monotonic()
        if moment - max(clock.heard, self._hearing.since) > self._lease:
            return "unresponsive", "its runner died or fell silent"
        if not clock.calls and moment - max(clock.active, self._hearing.since) > (limit := rollout.terms["timeout"]):
            return "timeout", f"it neither called the model nor ended within {limit:g} s (env_timeout)"
        return None

    async def _end(self, ref: AttemptRef, status: AttemptState, why: str) -> None:
        try:
            await self._together(lambda sql: store.end(sql, store.live(sql, ref), status, why))
        except (Conflict, NotFound):  # it has just ended by itself
            return
        log.warning("Rollout %s lost attempt %d: %s", ref.rollout, ref.attempt, why)
        self._attempts.labels(status).inc()
        self._announce_end()

    async def _prune(self) -> None:
        while await self._service.database.run(partial(outcomes.prune, now())):
            pass


def _spans_of(page: SpansPage, sql: Connection) -> list[dict[str, Any]]:
    return spans.of(sql, store.find(sql, page.rollout).number, page.attempt, page.skip, MAX_PAYLOAD_BYTES)
