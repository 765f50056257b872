"""The coordinator's part in learning from traffic: the events, requests and periodic tasks."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection, select

from evomesh.contracts.controller import LIST_AGENTS, AgentsQuery
from evomesh.contracts.events.feedback import FeedbackReported
from evomesh.contracts.runs import OPEN_STATES
from evomesh.contracts.traffic import (
    GET_LIVE_STATE,
    CallList,
    CallsQuery,
    FeedbackSet,
    ForgetRequest,
    Forgotten,
    Improvement,
    StoredFeedback,
    Traffic,
)
from evomesh.core.clock import now
from evomesh.core.errors import Invalid, Unavailable
from evomesh.infra.messaging.mailbox import Event, Transaction
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.runs import lifecycle
from rl_coordinator.tables import CallRow, Run, calls, runs
from rl_coordinator.traffic import deletion, feedback_sets, scores, store
from rl_coordinator.traffic.judge import TrafficJudge
from rl_coordinator.traffic.recorder import Recorder

_COLLECT_SECONDS = 2
_JUDGE_SECONDS = 2
_EXPIRY_SECONDS = 60
_REST_FACTOR = 10  # an overview is reused for so many times as long as it took


class TrafficManager:
    def __init__(
        self,
        service: Service,
        artifacts: Artifacts,
        on_ready_run: Callable[[], None],
        collect_garbage: Callable[[], None],
    ) -> None:
        self.recorder = Recorder(service)
        self.judge = TrafficJudge(service)
        self._service = service
        self._database = service.database
        self._artifacts = artifacts
        self._on_ready_run = on_ready_run
        self._collect_garbage = collect_garbage
        self._copying = asyncio.Lock()  # so that no run gets a copy of what is being deleted
        self._overviews: dict[str, tuple[float, Traffic]] = {}
        outcomes = ("stored", "unchanged", "outdated")
        self._reported = service.metrics.counter("feedback", "Feedback that has arrived.", outcome=outcomes)

        service.on(FeedbackReported, self._on_feedback)
        service.rpc.handle(GET_LIVE_STATE, lambda query: asyncio.to_thread(scores.live_state, self._database, query))
        self.collecting = service.periodic(self._collect_for_waiting_runs, every=_COLLECT_SECONDS)
        service.periodic(self._judge_calls, every=_JUDGE_SECONDS)
        service.periodic(self._delete_expired, every=_EXPIRY_SECONDS)

    async def report(self, report: FeedbackReported) -> StoredFeedback:
        await self.recorder.flush()  # or feedback that follows its reply at once would seem to have no call
        add = partial(store.add_feedback, report=report, arrived_at=now(), redactor=self._service.redactor)
        stored = await self._database.run_grouped(add)
        self._reported.labels(stored.outcome).inc()
        return stored

    def _on_feedback(self, tx: Transaction, event: Event[FeedbackReported]) -> None:
        stored = store.add_feedback(tx.sql, event.payload, event.stored_at, self._service.redactor)
        tx.after_commit(self._reported.labels(stored.outcome).inc)

    async def forget(self, request: ForgetRequest) -> Forgotten:
        await self.recorder.flush()
        async with self._copying:
            forgotten = await deletion.forget(self._service.mailbox, request)
        self._overviews.clear()
        self._collect_garbage()  # the copies of the runs that are cancelled
        return forgotten

    async def overview(self, environment: str) -> Traffic:
        started = time.monotonic()
        self._overviews = {name: kept for name, kept in self._overviews.items() if kept[0] > started}
        if environment in self._overviews:
            return self._overviews[environment][1]
        trusted = await self._trusted_sources(environment)
        asked = time.monotonic()
        traffic = await asyncio.to_thread(scores.overview, self._database, environment, trusted)
        self._overviews[environment] = (asked + _REST_FACTOR * (time.monotonic() - asked), traffic)
        return traffic

    async def list_calls(self, query: CallsQuery) -> CallList:
        await self.recorder.flush()
        newest = select(calls).filter_by(environment=query.environment).order_by(calls.c.number.desc())
        if query.before is not None:
            newest = newest.where(calls.c.number < query.before)

        def read(sql: Connection) -> CallList:
            found = store.with_feedback(sql, all_rows(sql, CallRow, newest.limit(query.limit)))
            return CallList(calls=found, count=len(found))

        return await self._database.run(read)

    async def _improving(self, environment: str | None = None) -> dict[str, Improvement]:
        """By environment."""
        query = AgentsQuery(environment=environment, limit=500, improving=True)
        reply = await call_method(self._service.bus, LIST_AGENTS, query)
        return {agent.environment: agent.improvement for agent in reply.agents if agent.improvement}

    async def _trusted_sources(self, environment: str) -> list[str]:
        return (await self._improving(environment)).get(environment, Improvement()).trusted_sources

    async def _collect_for_waiting_runs(self) -> None:
        waiting = select(runs).where(runs.c.status.in_(OPEN_STATES), runs.c.awaits_feedback).order_by(runs.c.number)
        for run in await self._database.run(lambda sql: all_rows(sql, Run, waiting)):
            trusted = await self._trusted_sources(run.config["environment"])
            await self.recorder.flush()
            async with self._copying:
                outcome: FeedbackSet | str
                try:
                    collect = partial(feedback_sets.collect, self._database, self._artifacts, run, trusted)
                    outcome = await asyncio.to_thread(collect)
                except Invalid as error:
                    outcome = str(error)
                await self._service.mailbox.transact(partial(_hand_over, run.run_id, outcome))
            self._on_ready_run()

    async def _judge_calls(self) -> None:
        await self.judge.rate_all(await self._improving())

    async def _delete_expired(self) -> None:
        await deletion.delete_expired(self._database)
        with suppress(Unavailable):
            keep_days = {environment: each.keep_days for environment, each in (await self._improving()).items()}
            await deletion.apply_shorter_limits(self._database, keep_days)


def _hand_over(run_id: str, outcome: FeedbackSet | str, tx: Transaction) -> None:
    """A text says why the run can't have any feedback."""
    run = lifecycle.get(tx.sql, run_id)
    if run.status not in OPEN_STATES:
        lifecycle.change(tx, run, needs_gc=True)  # for the file
    elif isinstance(outcome, str):
        lifecycle.fail(tx, run, outcome)
    else:
        lifecycle.change(tx, run, feedback=outcome, awaits_feedback=None)
