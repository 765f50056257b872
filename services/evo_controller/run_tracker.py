"""Asking the coordinator and the publisher how things stand, and moving on from their answers.

Events only say when to ask. Anyone can send one, so none is believed.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from sqlalchemy import Connection, Select, delete, func, select, update

from evo_controller import store
from evo_controller.champions import contests as champions
from evo_controller.monitoring.monitor import FitnessMonitor
from evo_controller.populations import evolution
from evo_controller.tables import Record, contests, launches, populations, unverified_completions
from evomesh.contracts.events.payloads import Gate, TrainRequested
from evomesh.contracts.events.topics import COORDINATOR
from evomesh.contracts.runs import FINAL_STATES, OPEN_STATES, RunIds, RunRecord, RunRef
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, EvomeshError, Full, Invalid, NotFound, Unavailable
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.service import Service

log = logging.getLogger(__name__)

_ASK_DIRECTLY_AFTER = timedelta(seconds=10)


class RunTracker:
    def __init__(self, service: Service, watcher: FitnessMonitor, on_end: Callable[[str, str], None]) -> None:
        self._service, self._watcher, self._on_end = service, watcher, on_end
        self._transact = service.mailbox.transact
        self._ask = partial(call, service.bus, COORDINATOR)

    async def follow(self) -> None:
        first_of_each = select(func.min(contests.c.number)).filter_by(status="pending").group_by(contests.c.agent)
        await self._confirm_rumours()
        await self._transact(self._watcher.start_checks)
        await self._each(select(launches).filter_by(outcome=None), self._follow_launch)
        await self._each(select(contests).where(contests.c.number.in_(first_of_each)), self._judge)
        await self._each(select(populations).where(populations.c.status.in_(OPEN_STATES)), self._advance)
        await self._release()

    async def _record(self, run_id: str) -> RunRecord:
        return RunRecord.model_validate(await self._ask("record", RunRef(run_id=run_id)))

    async def _confirm_rumours(self) -> None:
        for number, run_id in await self._rows(select(unverified_completions).limit(100)):
            run = None
            with suppress(NotFound):
                run = await self._record(run_id)
            await self._service.database.run(partial(_confirm, number, run))

    async def _rows(self, query: Select[*tuple[Any, ...]]) -> Sequence[Record]:
        return await self._service.database.run(lambda sql: sql.execute(query.order_by("number")).all())

    async def _each(self, query: Select[*tuple[Any, ...]], work: Callable[[Record], Awaitable[None]]) -> None:
        for row in await self._rows(query):
            try:
                await work(row)
            except Unavailable:  # the same for all of them
                raise
            except Exception:
                log.exception("Following %s failed, and will be tried again", getattr(row, "run_id", row.number))

    async def _follow_launch(self, launch: Record) -> None:
        try:
            run = await self._record(launch.run_id)
            if run.correlation_id != launch.correlation_id:  # it may be someone else's run of that name
                await self._ask("start", TrainRequested.model_validate(launch.request))
        except NotFound:
            if now() - launch.sent_at > _ASK_DIRECTLY_AFTER or launch.unwanted:
                await self._start(launch)
            return
        except (Conflict, Invalid) as error:
            return await self._transact(partial(self._close, launch, None, str(error)))
        if launch.unwanted and run.status not in FINAL_STATES:
            with suppress(Conflict):
                await self._ask("cancel", RunRef(run_id=launch.run_id))
        elif run.status in FINAL_STATES:
            await self._transact(partial(self._close, launch, run, run.error_message))
        return None

    async def _start(self, launch: Record) -> None:
        """The event was lost or refused. Asking again under the same run id is harmless, and tells which.

        While the queue is full, it is asked for again each time.
        """
        try:
            await self._ask("start", TrainRequested.model_validate(launch.request))
        except Full as error:
            if launch.unwanted:
                await self._transact(partial(self._close, launch, None, str(error)))
        except (Conflict, Invalid) as error:
            await self._transact(partial(self._close, launch, None, str(error)))

    def _close(self, launch: Record, run: RunRecord | None, error: str | None, tx: Transaction) -> None:
        launch = store.change(tx.sql, launches, launch.number, outcome=run.status if run else "failed", error=error)
        tx.after_commit(lambda: self._on_end(launch.kind, launch.outcome))
        match launch.kind:
            case "retrain":
                self._watcher.retrained(tx, launch, run)
            case "check":
                self._watcher.checked(tx, launch, run)
            case "member":
                evolution.member_ended(tx.sql, launch, run)
            case "final":
                evolution.winner_tested(tx.sql, launch, run)

    async def _judge(self, contest: Record) -> None:
        if match := await self._transact(lambda tx: champions.arrange(tx, contest.number)):
            try:
                gate = Gate.model_validate(await self._ask("verdict", match, timeout=120))
            except Unavailable:
                raise
            except EvomeshError as error:
                await self._transact(partial(champions.annul, number=contest.number, why=str(error)))
            else:
                await self._transact(partial(champions.decide, number=contest.number, gate=gate))

    async def _advance(self, population: Record) -> None:
        await self._transact(lambda tx: evolution.advance(tx, population.number))

    async def _release(self) -> None:
        if run_ids := [launch.run_id for launch in (await self._rows(select(launches).filter_by(spare=True)))[:500]]:
            await self._ask("release", RunIds(run_ids=run_ids))
            done = update(launches).where(launches.c.run_id.in_(run_ids)).values(spare=False)
            await self._service.database.run(lambda sql: sql.execute(done))


def _confirm(number: int, run: RunRecord | None, sql: Connection) -> None:
    sql.execute(delete(unverified_completions).filter_by(number=number))
    if run and run.status == "completed" and run.publish in ("both", "model") and not run.recipe.mix:
        named, unnamed = (store.find_agent(sql, run.environment, model) for model in (run.base_model, None))
        champion = store.champion_of(sql, unnamed) if unnamed else None
        fits = champion.recipe["base_model"] == run.base_model if champion else not run.model_was_named
        if agent := named or (unnamed if fits else None):
            champions.enter(sql, agent, run)
