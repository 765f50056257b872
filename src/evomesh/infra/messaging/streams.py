"""Making sure that a stream covers every subject, and that every service has its durable consumers."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import zip_longest

from nats.errors import NoRespondersError
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, StreamConfig, StreamInfo
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError

from evomesh.contracts.events.topics import TOPICS, any_version
from evomesh.core.clock import now
from evomesh.core.errors import Unavailable

OUR_STREAM = "EVOMESH"
RETENTION = timedelta(days=7)  # of our stream, and of sent events in an outbox
_ACK_WAIT_SECONDS = 10
_CREATION_SECONDS = 2
# JetStream's error codes.
_NO_LEADER = 10008
_SUBJECTS_OVERLAP = 10065


@dataclass(frozen=True)
class Route:
    """Where a subject's messages are stored."""

    stream: str
    identity: str  # differs when the stream is recreated under its old name
    filter: str  # takes in other versions of the subject where it can, so that they are rejected and not lost


def consumer_name(reader: str, subject: str) -> str:
    return f"evomesh-{reader}-{subject.replace('.', '-')}"


def covers(pattern: str, subject: str) -> bool:
    """Whether the pattern matches all that the subject, which may hold `*`, does."""
    for wanted, given in zip_longest(pattern.split("."), subject.split(".")):
        if wanted == ">" and given is not None:
            return True
        if given is None or wanted not in ("*", given):
            return False
    return True


async def list_streams(jetstream: JetStreamContext) -> list[StreamInfo]:
    streams: list[StreamInfo] = []
    try:
        while page := await jetstream.streams_info(offset=len(streams)):
            streams += page
    except (NoRespondersError, ServiceUnavailableError) as error:
        if getattr(error, "err_code", None) == _NO_LEADER:
            raise Unavailable("The NATS cluster has no leader. Most of its servers must be up") from error
        raise Unavailable(
            "The NATS server has no JetStream. Start it with `nats-server -js`, or unset NATS_URL to have evomesh "
            "start its own."
        ) from error
    return streams


async def _list_created_streams(jetstream: JetStreamContext) -> list[StreamInfo]:
    """NATS lists a stream that it is still creating with the year 1, so it would seem recreated a moment later."""
    deadline = time.monotonic() + _CREATION_SECONDS
    while True:
        streams = await list_streams(jetstream)
        is_creating = any(stream.created and stream.created.year == 1 for stream in streams)
        if not is_creating or time.monotonic() > deadline:
            return streams
        await asyncio.sleep(0.02)


def refuse_rpc_capture(streams: list[StreamInfo]) -> None:
    for stream in streams:
        for pattern in stream.config.subjects or []:
            rest = ".".join(pattern.split(".")[2:])  # capturing a single method is enough
            if covers(pattern, f"evomesh.rpc.{rest or '*'}"):
                raise Unavailable(
                    f"The stream {stream.config.name} captures evomesh.rpc.> with {pattern}, and would answer our "
                    "requests. Narrow it."
                )


async def ensure_streams(jetstream: JetStreamContext, replicas: int) -> dict[str, Route]:
    """Streams may not overlap, so one that covers a subject already is used as it is, and ours takes the rest."""
    streams = await _list_created_streams(jetstream)
    refuse_rpc_capture(streams)
    ours = next((stream.config for stream in streams if stream.config.name == OUR_STREAM), None)
    uncovered = [_widest_free_pattern(streams, subject) for subject in TOPICS if not _route(streams, subject)]
    if uncovered or (ours and (ours.num_replicas or 1) < replicas):
        config = ours or StreamConfig(OUR_STREAM, max_age=RETENTION.total_seconds())
        config = config.evolve(
            subjects=[*(config.subjects or []), *uncovered], num_replicas=max(replicas, config.num_replicas or 1)
        )
        try:
            if ours:
                await jetstream.update_stream(config)
            else:
                await jetstream.add_stream(config)
        except APIError as error:
            streams = await _list_created_streams(jetstream)
            was_created_meanwhile = error.err_code == _SUBJECTS_OVERLAP and all(
                _route(streams, name) for name in TOPICS
            )
            if not was_created_meanwhile:
                hint = f" It asks for {replicas} replicas (EVOMESH_REPLICAS)." if replicas > 1 else ""
                raise Unavailable(f"NATS refuses the stream {OUR_STREAM}: {error.description}.{hint}") from error
        else:
            streams = await _list_created_streams(jetstream)

    routes = {}
    for subject in TOPICS:
        route = _route(streams, subject)
        if route is None:
            raise Unavailable("The streams changed while they were being set up")
        routes[subject] = route
    return routes


async def ensure_consumers(
    jetstream: JetStreamContext, routes: Mapping[str, Route], since: Mapping[str, datetime]
) -> dict[str, datetime]:
    """Create the consumers that are missing, and return when each subject's consumer was created.

    Those of all services are created, so that a service which starts late on a foreign stream misses nothing.
    """
    created = {}
    for subject, topic in TOPICS.items():
        route = routes[subject]
        for service in topic.consumers:
            created[subject] = await ensure_consumer(
                jetstream, consumer_name(service, subject), route, since.get(subject)
            )
    return created


async def ensure_consumer(jetstream: JetStreamContext, name: str, route: Route, since: datetime | None) -> datetime:
    try:
        info = await jetstream.consumer_info(route.stream, name)
    except NotFoundError:
        try:
            info = await jetstream.add_consumer(route.stream, _consumer_config(name, route, since))
        except APIError as error:
            raise Unavailable(f"The stream {route.stream} refuses {name}: {error.description}") from error
    created: datetime = info.created
    return created


def _consumer_config(name: str, route: Route, since: datetime | None) -> ConsumerConfig:
    config = ConsumerConfig(
        durable_name=name, filter_subject=route.filter, ack_policy=AckPolicy.EXPLICIT, ack_wait=_ACK_WAIT_SECONDS
    )
    if route.stream == OUR_STREAM:
        return config.evolve(deliver_policy=DeliverPolicy.ALL)
    if since is None:  # the history of someone else's stream must not train again
        return config.evolve(deliver_policy=DeliverPolicy.NEW)
    return config.evolve(deliver_policy=DeliverPolicy.BY_START_TIME, opt_start_time=max(since, now() - RETENTION))


def _route(streams: list[StreamInfo], subject: str) -> Route | None:
    for wanted in (any_version(subject), subject):
        for stream in streams:
            if any(covers(pattern, wanted) for pattern in stream.config.subjects or []):
                return Route(str(stream.config.name), f"{stream.config.name}@{stream.created}", wanted)
    return None


def _widest_free_pattern(streams: list[StreamInfo], subject: str) -> str:
    stem = subject.rpartition(".")[0]
    patterns = (pattern for stream in streams for pattern in stream.config.subjects or [])
    taken = any(covers(pattern.rpartition(".")[0], stem) for pattern in patterns)
    return subject if taken else any_version(subject)
