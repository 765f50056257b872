"""Polls the coordinator for the runs in flight, and advances contests and populations from its replies.

Events only wake the tracker. Anyone can send an event, so their content is not trusted.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection, Select, delete, func, select, update

from evo_controller import store
from evo_controller.champions.contests import add_challenger, decide_contest, prepare_contest, void_contest
from evo_controller.monitoring.monitor import FitnessMonitor
from evo_controller.populations import evolution
from evo_controller.tables import (
    OPEN_CONTESTS,
    Agent,
    AgentOwned,
    Contest,
    Launch,
    Population,
    UnverifiedCompletion,
    contests,
    launches,
    populations,
    unverified_completions,
)
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.runs import (
    CANCEL_RUN,
    FINAL_STATES,
    GET_RUN,
    GET_VERDICT,
    OPEN_STATES,
    RELEASE_CHECKPOINTS,
    START_RUN,
    RunIds,
    RunRecord,
    RunRef,
)
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, EvomeshError, Full, Invalid, NotFound, Unavailable
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.service import Service
from evomesh.infra.storage.rows import all_rows

log = logging.getLogger(__name__)

R = TypeVar("R", bound=AgentOwned)

_RESEND_AFTER = timedelta(seconds=10)
_VERDICT_SECONDS = 120


class RunTracker:
    def __init__(self, service: Service, monitor: FitnessMonitor) -> None:
        self._bus = service.bus
        self._database = service.database
        self._transact = service.mailbox.transact
        self._monitor = monitor
        metrics = service.metrics
        self._ended = metrics.counter("triggered_runs_ended", "Runs followed to their end.", outcome=FINAL_STATES)
        self._in_flight = metrics.gauge("triggered_runs_in_flight", "Runs being followed.")
        metrics.before_scrape.append(self._count_in_flight)

    async def poll(self) -> None:
        open_launches = select(launches).filter_by(outcome=None)
        is_open = contests.c.status.in_(OPEN_CONTESTS)
        oldest_of_each_agent = select(func.min(contests.c.number)).where(is_open).group_by("agent")
        next_contests = select(contests).filter_by(status="pending").where(contests.c.number.in_(oldest_of_each_agent))
        open_populations = select(populations).where(populations.c.status.in_(OPEN_STATES))

        await self._verify_completions()
        await self._transact(self._monitor.start_due_checks)
        await self._for_each(Launch, open_launches, self._follow_launch)
        await self._for_each(Contest, next_contests, self._judge)
        await self._for_each(Population, open_populations, self._advance)
        await self._release_checkpoints()

    async def _for_each(
        self, row_type: type[R], query: Select[*tuple[Any, ...]], work: Callable[[R], Awaitable[None]]
    ) -> None:
        """A row that fails does not hold up the others."""
        rows = await self._database.run(lambda sql: all_rows(sql, row_type, query.order_by("number")))
        for row in rows:
            try:
                await work(row)
            except Unavailable:  # an outage affects every row
                raise
            except Exception:
                log.exception("Following %s failed, and will be tried again", getattr(row, "run_id", row.number))

    async def _verify_completions(self) -> None:
        query = select(unverified_completions).order_by("number").limit(100)
        completions = await self._database.run(lambda sql: all_rows(sql, UnverifiedCompletion, query))
        for completion in completions:
            run = await self._find_run(completion.run_id)
            await self._database.run(partial(_resolve_completion, completion, run))

    async def _find_run(self, run_id: str) -> RunRecord | None:
        with suppress(NotFound):
            return await call_method(self._bus, GET_RUN, RunRef(run_id=run_id))
        return None

    async def _follow_launch(self, launch: Launch) -> None:
        try:
            run = await self._find_run(launch.run_id)
            if _is_in_doubt(launch, run):  # a request with the same run id is idempotent, and its reply ends the doubt
                await call_method(self._bus, START_RUN, TrainRequested.model_validate(launch.request))
        except (Conflict, Invalid) as error:
            # While the queue is full, each poll requests the run again.
            if launch.to_cancel or not isinstance(error, Full):
                await self._transact(partial(self._close, launch, None, str(error)))
            return

        if run and run.status in FINAL_STATES:
            await self._transact(partial(self._close, launch, run, run.error_message))
        elif run and launch.to_cancel:
            with suppress(Conflict):
                await call_method(self._bus, CANCEL_RUN, RunRef(run_id=launch.run_id))

    def _close(self, launch: Launch, run: RunRecord | None, error: str | None, tx: Transaction) -> None:
        """`run` is None if the coordinator refused it."""
        outcome = run.status if run else "failed"
        launch = store.change(tx.sql, Launch, launch.number, outcome=outcome, error=error)
        match launch.kind:
            case "retrain":
                tx.after_commit(self._ended.labels(outcome).inc)
                self._monitor.retraining_ended(tx, launch, run)
            case "check":
                self._monitor.check_ended(tx, launch, run)
            case "member":
                evolution.member_ended(tx.sql, launch, run)
            case "final":
                evolution.winner_tested(tx.sql, launch, run)

    async def _judge(self, contest: Contest) -> None:
        request = await self._transact(lambda tx: prepare_contest(tx, contest.number))
        if request is None:
            return
        try:
            gate = await call_method(self._bus, GET_VERDICT, request, timeout=_VERDICT_SECONDS)
        except Unavailable:
            raise
        except EvomeshError as error:
            await self._transact(partial(void_contest, number=contest.number, explanation=str(error)))
        else:
            await self._transact(partial(decide_contest, number=contest.number, gate=gate))

    async def _advance(self, population: Population) -> None:
        await self._transact(lambda tx: evolution.advance(tx, population.number))

    async def _release_checkpoints(self) -> None:
        query = select(launches.c.run_id).filter_by(to_release=True).order_by("number").limit(500)
        run_ids = await self._database.run(lambda sql: list(sql.scalars(query)))
        if run_ids:
            await call_method(self._bus, RELEASE_CHECKPOINTS, RunIds(run_ids=run_ids))
            released = update(launches).where(launches.c.run_id.in_(run_ids)).values(to_release=False)
            await self._database.run(lambda sql: sql.execute(released))

    async def _count_in_flight(self) -> None:
        count = select(func.count()).where(launches.c.outcome.is_(None), launches.c.kind == "retrain")
        self._in_flight.set(await self._database.run(lambda sql: sql.execute(count).scalar_one()))


def _is_in_doubt(launch: Launch, run: RunRecord | None) -> bool:
    """Whether the run may be someone else's with the same id, or the launch's event may be lost or refused."""
    if run:
        return run.correlation_id != launch.correlation_id
    return launch.to_cancel or now() - launch.sent_at > _RESEND_AFTER


def _resolve_completion(completion: UnverifiedCompletion, run: RunRecord | None, sql: Connection) -> None:
    """Someone else's run challenges a champion if it is completed, has one environment, and offers its model."""
    sql.execute(delete(unverified_completions).filter_by(number=completion.number))
    if run is None or run.status != "completed" or run.config.mix:
        return
    if run.publish in ("both", "model") or (run.config.learns_from_feedback and run.config.eval_split == "test"):
        agent = _agent_of(sql, run)
        if agent:
            add_challenger(sql, agent, run)


def _agent_of(sql: Connection, run: RunRecord) -> Agent | None:
    """The agent that names the run's base model, or else the agent that names none, if the run's model suits it."""
    named = store.find_agent(sql, run.environment, run.base_model)
    if named:
        return named
    unnamed = store.find_agent(sql, run.environment, None)
    champion = store.champion_of(sql, unnamed) if unnamed else None
    if champion:
        return unnamed if champion.config.base_model == run.base_model else None
    return None if run.model_was_named else unnamed
