"""The work queue that runners pull from. The database is the record: whatever the broker loses is offered again."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, RetentionPolicy, StreamConfig
from nats.js.errors import APIError, NotFoundError
from sqlalchemy import Connection, Row, bindparam, select, update

from evomesh.contracts.rollouts import STREAM, SUBJECTS, WAITING, QueuedRollout, queue_of
from evomesh.core.clock import now
from evomesh.core.errors import Unavailable
from evomesh.infra.messaging.bus import NATS_ERRORS, replicas
from evomesh.infra.service.service import Service
from rl_coordinator.tables import rollouts

_PAGE, _CHECK_SECONDS, _ACK_WAIT_SECONDS, _MAX_AGE_SECONDS = 200, 3, 5, 86_400

_r = rollouts.c
_WAITING = _r.status.in_(WAITING)


class Queue:
    def __init__(self, service: Service, present: Callable[[], Collection[str]]) -> None:
        self._bus, self._database, self._settings, self._present = (
            service.bus,
            service.database,
            service.settings,
            present,
        )
        self._checked_at: dict[str, float] = {}
        self.problem: str | None = None

    async def offer(self) -> None:
        """Only one call may run at a time."""
        jetstream = self._bus.client.jetstream(timeout=5)
        try:
            for agent in self._present():
                await self._check(jetstream, agent)
            while due := await self._database.run(partial(_due, self._present())):
                await asyncio.gather(*(_publish(jetstream, row) for row in due))
                await self._database.run(partial(_mark_offered, due))
        except NATS_ERRORS as error:
            self._checked_at.clear()
            if isinstance(error, APIError):
                self.problem = f"The broker refuses the stream {STREAM}: {error.description}."
            raise Unavailable(f"Rollouts can't be offered: {error!r}") from error
        self.problem = None

    async def _check(self, jetstream: JetStreamContext, agent: str) -> None:
        if time.monotonic() < self._checked_at.get(agent, -_CHECK_SECONDS) + _CHECK_SECONDS:
            return
        try:
            info = await jetstream.consumer_info(STREAM, queue_of(agent))
        except NotFoundError:
            info = await _create(jetstream, agent, replicas(self._bus.client, self._settings))
        # A runner acknowledges an offer only after its claim, so with none left, what still waits has lost its own.
        if not (info.num_pending or info.num_ack_pending):
            lost = update(rollouts).where(_WAITING, _r.agent == agent, _r.offered).values(offered=False)
            await self._database.run(lambda sql: sql.execute(lost))
        self._checked_at[agent] = time.monotonic()


async def _create(jetstream: JetStreamContext, agent: str, copies: int) -> Any:
    try:
        await jetstream.stream_info(STREAM)
    except NotFoundError:
        kind = {"retention": RetentionPolicy.WORK_QUEUE, "max_age": _MAX_AGE_SECONDS, "num_replicas": copies}
        await jetstream.add_stream(StreamConfig(STREAM, subjects=[f"{SUBJECTS}.*"]).evolve(**kind))
    name = queue_of(agent)
    config = ConsumerConfig(
        durable_name=name,
        filter_subject=f"{SUBJECTS}.{name}",
        ack_policy=AckPolicy.EXPLICIT,
        ack_wait=_ACK_WAIT_SECONDS,
    )
    return await jetstream.add_consumer(STREAM, config)


async def _publish(jetstream: JetStreamContext, row: Row[Any]) -> None:
    offer = QueuedRollout.model_validate(row, from_attributes=True)
    await jetstream.publish(f"{SUBJECTS}.{queue_of(row.agent)}", offer.model_dump_json().encode())


def _due(agents: Collection[str], sql: Connection) -> Sequence[Row[Any]]:
    query = select(rollouts).where(_WAITING, ~_r.offered, _r.not_before <= now(), _r.agent.in_(agents))
    return sql.execute(query.order_by(_r.number).limit(_PAGE)).all()


def _mark_offered(rows: Sequence[Row[Any]], sql: Connection) -> None:
    """Not one that has had another attempt since, and needs a new offer."""
    same = update(rollouts).where(_r.number == bindparam("of"), _r.attempt == bindparam("after")).values(offered=True)
    sql.execute(same, [{"of": row.number, "after": row.attempt} for row in rows])
