"""Streams, consumers and outages, on a real broker."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

import nats
import pytest
from nats.js.api import RetentionPolicy
from nats.js.errors import BadRequestError

from evomesh.core.hosts import without_secrets
from evomesh.infra.messaging.streams import consumer_name, covers, ensure_streams
from tests.support.broker import envelope, subject, until

FETCH = {"environment": "fetch"}


def named(run_id):
    return FETCH | {"training_run_id": run_id}


async def run_ids(mesh):
    return sorted(job["run_id"] for job in await mesh.jobs())


async def has_runs(mesh, *expected):
    async def check():
        return await run_ids(mesh) == sorted(expected)

    return await until(check)


@pytest.mark.parametrize(
    ("pattern", "given", "covered"),
    [
        ("a.>", "a.b.*", True),
        ("a.*.c", "a.b.c", True),
        ("a.b.c", "a.b.*", False),
        ("a.>", "a", False),
        ("a", "a.b", False),
    ],
)
def test_covers(pattern, given, covered):
    assert covers(pattern, given) == covered


def test_urls_are_logged_without_credentials():
    assert without_secrets("nats://me:p@ss@a:1,token@b:2,nats://c") == "nats://a:1,b:2,nats://c"


async def test_processes_may_start_before_the_broker(mesh, broker):
    broker.kill()
    await mesh.start("worker", "publisher", "coordinator", "controller", wait=False)
    for running in mesh.running.values():
        assert "NATS" in (await running.wait_health(503))["reason"]
        assert await running.metric("evomesh_nats_connected") == 0
    broker.start()
    for running in mesh.running.values():
        assert (await running.wait_health(200))["nats"] == "connected"


async def test_a_broker_without_jetstream_is_named(mesh, broker):
    broker.kill()
    broker.start(jetstream=False)
    await mesh.start("publisher", wait=False)

    async def explained():
        return "has no JetStream" in (await mesh.publisher.health())[1]["reason"]

    assert await until(explained)


async def test_a_wrong_password_is_named_and_not_shown(mesh, broker):
    broker.kill()
    broker.start("--user", "me", "--pass", "right")
    await mesh.start("publisher", wait=False, NATS_URL=broker.url.replace("//", "//me:hunter2@"))
    await mesh.start("controller", NATS_URL=broker.url.replace("//", "//me:right@"))

    async def reason():
        found = (await mesh.publisher.health())[1]["reason"]
        return "Authorization" in found and found

    assert "hunter2" not in await until(reason)


async def test_accepted_means_committed_even_with_the_broker_down(mesh, broker, outsider):
    await mesh.start("coordinator")
    broker.kill()
    await mesh.coordinator.wait_health(503)
    event = {"topic": subject("train.requested"), "payload": named("sent")}
    assert (await mesh.coordinator.http.post("/events/publish", json=event)).status_code == 200
    await mesh.train("started")
    assert await mesh.coordinator.metric("evomesh_outbox_events") == 1
    await mesh.stop()
    broker.start()
    await mesh.start("coordinator")
    assert await has_runs(mesh, "sent", "started")


@pytest.mark.parametrize("wire", ["envelope", "bare"])
@pytest.mark.parametrize("loss", ["store", "stream"])
async def test_a_stream_made_anew_gets_the_outbox_again_and_nothing_happens_twice(mesh, broker, outsider, wire, loss):
    await mesh.start("coordinator", EVOMESH_WIRE=wire)
    await outsider.send("train.requested", named("first"))
    event = {"topic": subject("train.requested"), "payload": FETCH}  # without a run id, a repeat would be a new run
    await mesh.coordinator.http.post("/events/publish", json=event)
    await outsider.wait("train.requested")
    await outsider.drained("rl-coordinator", "train.requested")
    [_, sent] = await outsider.stored("train.requested")
    before = await run_ids(mesh)

    if loss == "store":
        broker.kill(lose_store=True)
        await mesh.coordinator.wait_health(503)
        broker.start()
    else:
        await outsider.jetstream.delete_stream("EVOMESH")
    labels = {"subject": subject("train.requested"), "outcome": "duplicate"}
    await until(lambda: mesh.coordinator.metric("evomesh_events_received_total", **labels))
    await until(lambda: outsider.client.is_connected)
    assert await outsider.stored("train.requested") == [sent]
    assert await run_ids(mesh) == before


async def test_a_new_stream_reuses_sequence_numbers_and_its_messages_are_new(mesh, broker, outsider):
    await mesh.start("coordinator")
    for count in (1, 2):
        await until(lambda: outsider.client.is_connected)
        assert (await outsider.jetstream.publish(subject("train.requested"), json.dumps(FETCH).encode())).seq == 1
        await outsider.drained("rl-coordinator", "train.requested")
        assert len(await mesh.jobs()) == count
        broker.kill(lose_store=True)
        await mesh.coordinator.wait_health(503)
        broker.start()
        await mesh.coordinator.wait_health(200)


async def test_a_restarted_broker_keeps_its_stream_and_gets_nothing_again(mesh, broker, outsider):
    await mesh.start("coordinator")
    await mesh.coordinator.http.post(
        "/events/publish", json={"topic": subject("train.requested"), "payload": named("a")}
    )
    await has_runs(mesh, "a")
    broker.process.terminate()
    await mesh.coordinator.wait_health(503)
    broker.process.wait()
    broker.start()
    await mesh.coordinator.wait_health(200)
    await until(lambda: outsider.client.is_connected)
    await outsider.send("train.requested", named("b"))
    await has_runs(mesh, "a", "b")
    assert await mesh.coordinator.metric("evomesh_events_sent_total", subject=subject("train.requested")) == 1


async def test_a_service_that_starts_late_finds_what_was_sent_to_it(mesh, outsider):
    await mesh.start("publisher")
    await outsider.send("train.requested", named("early"))
    await mesh.start("coordinator")
    assert await has_runs(mesh, "early")


@pytest.mark.parametrize("pattern", ["agentgym.>", "agentgym.train.requested.v1", "agentgym.train.*.v1"])
async def test_someone_elses_stream_is_reused_and_its_history_does_not_train(mesh, outsider, pattern):
    subjects = [pattern, "geometry.>"]
    await outsider.jetstream.add_stream(name="THEIRS", subjects=subjects)
    await outsider.jetstream.publish(subject("train.requested"), json.dumps(named("history")).encode())
    await mesh.start("publisher")
    await outsider.send("train.requested", named("new"))
    await mesh.start("coordinator")
    assert await has_runs(mesh, "new")
    assert (await outsider.jetstream.stream_info("THEIRS")).config.subjects == subjects


async def test_another_version_in_someone_elses_stream_does_not_block_ours(mesh, outsider):
    await outsider.jetstream.add_stream(name="THEIRS", subjects=["agentgym.*.*.v2"])
    await mesh.start("coordinator")
    await outsider.send("train.requested", named("new"))
    assert await has_runs(mesh, "new")


async def test_a_lost_consumer_on_someone_elses_stream_starts_where_the_first_did(mesh, outsider):
    await outsider.jetstream.add_stream(name="THEIRS", subjects=["agentgym.>"])
    await outsider.jetstream.publish(subject("train.requested"), json.dumps(named("history")).encode())
    await mesh.start("coordinator")
    await outsider.send("train.requested", FETCH)
    [seen] = await until(lambda: run_ids(mesh))
    await mesh.stop()
    await outsider.jetstream.delete_consumer("THEIRS", consumer_name("rl-coordinator", subject("train.requested")))
    await outsider.send("train.requested", named("missed"))
    await mesh.start("coordinator")
    assert await has_runs(mesh, seen, "missed")


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        ({"subjects": ["evomesh.>"]}, "THEIRS captures evomesh.rpc"),
        ({"subjects": ["evomesh.*.*.claim"]}, "THEIRS captures evomesh.rpc"),
        ({"subjects": ["agentgym.>"], "retention": RetentionPolicy.WORK_QUEUE}, "THEIRS refuses"),
    ],
)
async def test_a_stream_that_we_cannot_live_with_is_named(mesh, outsider, stream, reason):
    await outsider.jetstream.add_stream(name="THEIRS", **stream)
    await mesh.start("coordinator", wait=False)

    async def explained():
        return reason in (await mesh.coordinator.health())[1]["reason"]

    assert await until(explained)


async def test_a_database_outage_turns_health_red_and_parks_nothing(mesh, outsider):
    mesh.settings.pop("DATABASE_URL", None)  # it locks the file
    await mesh.start("coordinator")
    with closing(sqlite3.connect(mesh.home / "databases" / "coordinator.sqlite3", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        await outsider.send("train.requested", envelope("train.requested", named("patient")))
        assert "database" in (await mesh.coordinator.wait_health(503))["reason"]
        assert (await mesh.coordinator.http.get("/agentgym/train/jobs")).status_code == 503
        assert await mesh.coordinator.metric("agentgym_up") == 1
    await mesh.coordinator.wait_health(200)
    assert await has_runs(mesh, "patient")
    assert await mesh.rejected() == []


async def test_a_backlog_is_taken_whole_and_in_order(mesh, outsider):
    await mesh.start("publisher")
    for number in range(250):
        await outsider.send("train.requested", named(f"r{number}"))
    await mesh.start("coordinator")
    await outsider.drained("rl-coordinator", "train.requested")
    assert [job["run_id"] for job in await mesh.jobs()] == [f"r{number}" for number in reversed(range(250))]


@pytest.mark.parametrize("race", ["listed before it has a date", "refused as overlapping"])
async def test_a_stream_that_another_service_creates_at_the_same_moment_is_used(broker, monkeypatch, race):
    """NATS 2.9 gives each of these answers in about one of 600 such starts."""
    async with await nats.connect(broker.url) as client:
        jetstream = client.jetstream()
        add_stream = jetstream.add_stream
        streams_info = jetstream.streams_info
        undated = [race == "listed before it has a date"]

        async def add(config):
            await add_stream(config)
            if race == "refused as overlapping":
                raise BadRequestError(code=400, err_code=10065, description="subjects overlap with an existing stream")

        async def listed(offset):
            streams = await streams_info(offset=offset)
            if streams and undated and undated.pop():
                return [replace(stream, created=datetime(1, 1, 1, tzinfo=UTC)) for stream in streams]
            return streams

        monkeypatch.setattr(jetstream, "add_stream", add)
        monkeypatch.setattr(jetstream, "streams_info", listed)
        assert await ensure_streams(jetstream, 1) == await ensure_streams(client.jetstream(), 1)
