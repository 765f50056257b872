"""The controller: store each report, apply the plateau rule, ask for a run, and follow it to its end."""

import logging
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from prometheus_client import Counter, Gauge
from sqlalchemy import Connection, Row, delete, func, insert, select, update

from evo_controller.tables import fitness, launches
from evo_controller.triggers import is_plateau
from evomesh.clock import now
from evomesh.errors import NotFound, Unavailable
from evomesh.events.payloads import FitnessReported, TrainCancelled, TrainCompleted, TrainFailed, TrainRequested
from evomesh.events.topics import CONTROLLER, COORDINATOR
from evomesh.events.wire import Origin
from evomesh.messaging.mailbox import Event, Transaction
from evomesh.messaging.rpc import call
from evomesh.runs import FINAL_STATES, RunRecord, RunRef
from evomesh.runtime.service import Service
from evomesh.settings import Settings

log = logging.getLogger(__name__)

Launch = Row[*tuple[Any, ...]]

_PLATEAU = "fitness_plateau"
_ASK_AGAIN_AFTER = timedelta(minutes=1)
_FITNESS_RETENTION = timedelta(days=30)


class Controller(Service):
    def __init__(self, settings: Settings) -> None:
        super().__init__(CONTROLLER, settings, Path(__file__).parent / "migrations")
        self._follower = self.chore(self._follow, every=5)
        self.chore(lambda: self.database.run(partial(_prune, now(), settings.plateau_window)), every=3600)
        self.on(FitnessReported, self._on_fitness)
        self.on(TrainCompleted, self._on_end)
        self.on(TrainFailed, self._on_end)
        self.on(TrainCancelled, self._on_end)

        metric = partial(Counter, registry=self.metrics)
        self._plateaus = metric("evomesh_triggers", "Runs asked for.", ["reason"]).labels(_PLATEAU)
        self._ended = metric("evomesh_triggered_runs_ended", "Runs followed to their end.", ["outcome"])
        for outcome in FINAL_STATES:
            self._ended.labels(outcome)
        self._in_flight = Gauge("evomesh_triggered_runs_in_flight", "Runs being followed.", registry=self.metrics)
        self.before_scrape.append(self._count_in_flight)

    def _on_fitness(self, tx: Transaction, event: Event[FitnessReported]) -> None:
        report = event.payload
        agent = {"environment": report.environment, "base_model": report.base_model or ""}
        row = {"fitness": report.fitness, "constellation_id": report.constellation_id, "reported_at": event.stored_at}
        tx.sql.execute(insert(fitness), agent | row)
        self._consider(tx, agent, event.origin)

    def _consider(self, tx: Transaction, agent: dict[str, str], origin: Origin) -> None:
        settings = self.settings
        if not (settings.triggers_enabled and settings.trigger_on_plateau):
            return
        last = tx.sql.execute(select(launches).filter_by(**agent).order_by(launches.c.number.desc()).limit(1)).first()
        if last and last.outcome is None:
            return
        # By the broker's time, not ours: after a crash, reports can be delivered out of order.
        newest = (
            select(fitness.c.fitness).filter_by(**agent).order_by(fitness.c.reported_at.desc(), fitness.c.number.desc())
        )
        if last:  # earlier reports are about the agent as it was before that run
            newest = newest.where(fitness.c.reported_at > last.ended_at)
        window = list(tx.sql.scalars(newest.limit(settings.plateau_window)))[::-1]
        if not is_plateau(window, settings.plateau_window):
            return

        run_id = f"plateau-{uuid4().hex[:12]}"
        request = TrainRequested(
            training_run_id=run_id,
            environment=agent["environment"],
            base_model=agent["base_model"] or None,
            algorithm="grpo",
            trigger_reason=_PLATEAU,
        )
        event_id = tx.send(request, origin)
        launch = {"run_id": run_id, "request": request.as_sent(), "window": window, "sent_at": now()}
        tx.sql.execute(insert(launches), agent | launch | {"correlation_id": origin.correlation_id or str(event_id)})
        tx.after_commit(self._plateaus.inc)
        log.info("Fitness in %s is flat at %s: asking for run %s", request.environment, window, run_id)

    def _on_end(self, tx: Transaction, _: Event[Any]) -> None:
        tx.after_commit(self._follower.wake)  # anyone can send such an event, so the coordinator is asked

    async def _follow(self) -> None:
        in_flight = select(launches).where(launches.c.outcome.is_(None))
        for launch in await self.database.run(lambda sql: sql.execute(in_flight).all()):
            try:
                await self._follow_one(launch)
            except Unavailable:  # the same for all of them
                raise
            except Exception:
                log.exception("Following run %s failed, and will be tried again", launch.run_id)

    async def _follow_one(self, launch: Launch) -> None:
        try:
            run = RunRecord.model_validate(await call(self.bus, COORDINATOR, "record", RunRef(run_id=launch.run_id)))
        except NotFound:
            if now() - launch.sent_at > _ASK_AGAIN_AFTER:
                await self.mailbox.transact(partial(_ask_again, launch))
            return
        if run.status in FINAL_STATES:
            await self.mailbox.transact(partial(self._close, launch, run))

    def _close(self, launch: Launch, run: RunRecord, tx: Transaction) -> None:
        _change(tx, launch, outcome=run.status, ended_at=run.completed_at)
        tx.after_commit(self._ended.labels(run.status).inc)
        log.info("Run %s is %s", run.run_id, run.status)
        # Reports may have come between its end and now.
        self._consider(tx, {"environment": launch.environment, "base_model": launch.base_model}, Origin())

    async def _count_in_flight(self) -> None:
        count = select(func.count()).where(launches.c.outcome.is_(None))
        self._in_flight.set(await self.database.run(lambda sql: sql.execute(count).scalar_one()))


def _prune(moment: datetime, window: int, sql: Connection) -> None:
    """An agent that reports seldom keeps enough for a plateau."""
    place = func.row_number().over(
        partition_by=(fitness.c.environment, fitness.c.base_model),
        order_by=(fitness.c.reported_at.desc(), fitness.c.number.desc()),
    )
    ranked = select(fitness.c.number, place.label("place")).subquery()
    spare = fitness.c.number.in_(select(ranked.c.number).where(ranked.c.place > window))
    sql.execute(delete(fitness).where(fitness.c.reported_at < moment - _FITNESS_RETENTION, spare))


def _ask_again(launch: Launch, tx: Transaction) -> None:
    """The request never arrived. A second one with the same run id is harmless."""
    tx.send(TrainRequested.model_validate(launch.request), Origin(launch.correlation_id))
    _change(tx, launch, sent_at=now())


def _change(tx: Transaction, launch: Launch, **values: Any) -> None:
    tx.sql.execute(update(launches).where(launches.c.number == launch.number).values(values))
