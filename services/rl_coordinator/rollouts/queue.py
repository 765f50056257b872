"""The work queue that runners pull from. The database is the truth: a message that the broker loses is sent again."""

import asyncio
import time
from collections.abc import Callable, Collection
from functools import partial

from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, ConsumerInfo, RetentionPolicy, StreamConfig
from nats.js.errors import APIError, NotFoundError
from sqlalchemy import Connection, bindparam, select, update

from evomesh.contracts.rollouts import STREAM, SUBJECTS, WAITING, QueuedRollout, queue_of
from evomesh.core.clock import now
from evomesh.core.errors import Unavailable
from evomesh.infra.messaging.bus import NATS_ERRORS, replicas
from evomesh.infra.service.service import Service
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.tables import RolloutRow, rollouts

_PUBLISH_BATCH = 200
_CHECK_EVERY_SECONDS = 3
_ACK_WAIT_SECONDS = 5
_MAX_AGE_SECONDS = 86_400

_IS_WAITING = rollouts.c.status.in_(WAITING)


class RolloutQueue:
    def __init__(self, service: Service, agents_with_runners: Callable[[], Collection[str]]) -> None:
        self._bus = service.bus
        self._database = service.database
        self._settings = service.settings
        self._agents_with_runners = agents_with_runners
        self._next_check: dict[str, float] = {}  # by agent
        self.problem: str | None = None

    async def publish_due(self) -> None:
        """Only one call may run at a time."""
        jetstream = self._bus.client.jetstream(timeout=5)
        try:
            for agent in self._agents_with_runners():
                await self._check_consumer(jetstream, agent)
            while due := await self._database.run(partial(_due, agents=self._agents_with_runners())):
                await asyncio.gather(*(_publish(jetstream, rollout) for rollout in due))
                await self._database.run(partial(_mark_published, published=due))
        except NATS_ERRORS as error:
            self._next_check.clear()
            if isinstance(error, APIError):
                self.problem = f"The broker refuses the stream {STREAM}: {error.description}."
            raise Unavailable(f"Rollouts can't be queued: {error!r}") from error
        self.problem = None

    async def _check_consumer(self, jetstream: JetStreamContext, agent: str) -> None:
        """Create the agent's consumer if it is missing, and find the rollouts whose messages were lost."""
        if time.monotonic() < self._next_check.get(agent, 0):
            return
        try:
            consumer = await jetstream.consumer_info(STREAM, queue_of(agent))
        except NotFoundError:
            consumer = await _create_consumer(jetstream, agent, replicas(self._bus.client, self._settings))
        # Runners acknowledge a message only after the claim. If none is left, a waiting rollout has lost its message.
        if not (consumer.num_pending or consumer.num_ack_pending):
            lost = update(rollouts).where(_IS_WAITING, rollouts.c.agent == agent, rollouts.c.offered)
            await self._database.run(lambda sql: sql.execute(lost.values(offered=False)))
        self._next_check[agent] = time.monotonic() + _CHECK_EVERY_SECONDS


async def _create_consumer(jetstream: JetStreamContext, agent: str, num_replicas: int) -> ConsumerInfo:
    try:
        await jetstream.stream_info(STREAM)
    except NotFoundError:
        stream = StreamConfig(
            STREAM,
            subjects=[f"{SUBJECTS}.*"],
            retention=RetentionPolicy.WORK_QUEUE,
            max_age=_MAX_AGE_SECONDS,
            num_replicas=num_replicas,
        )
        await jetstream.add_stream(stream)
    name = queue_of(agent)
    consumer = ConsumerConfig(
        durable_name=name,
        filter_subject=f"{SUBJECTS}.{name}",
        ack_policy=AckPolicy.EXPLICIT,
        ack_wait=_ACK_WAIT_SECONDS,
    )
    return await jetstream.add_consumer(STREAM, consumer)


async def _publish(jetstream: JetStreamContext, rollout: RolloutRow) -> None:
    message = QueuedRollout.model_validate(rollout, from_attributes=True)
    await jetstream.publish(f"{SUBJECTS}.{queue_of(rollout.agent)}", message.model_dump_json().encode())


def _due(sql: Connection, agents: Collection[str]) -> list[RolloutRow]:
    query = select(rollouts).where(
        _IS_WAITING, ~rollouts.c.offered, rollouts.c.not_before <= now(), rollouts.c.agent.in_(agents)
    )
    return all_rows(sql, RolloutRow, query.order_by(rollouts.c.number).limit(_PUBLISH_BATCH))


def _mark_published(sql: Connection, published: list[RolloutRow]) -> None:
    """A rollout that has had another attempt since stays unmarked, because it needs a new message."""
    unchanged = update(rollouts).where(
        rollouts.c.number == bindparam("rollout_number"), rollouts.c.attempt == bindparam("last_attempt")
    )
    parameters = [{"rollout_number": rollout.number, "last_attempt": rollout.attempt} for rollout in published]
    sql.execute(unchanged.values(offered=True), parameters)
