"""Messages that the client library or the broker won't take, on a real broker."""

import asyncio
import json

import pytest
from nats.js.api import DiscardPolicy

from evomesh.contracts.runs import LIST_RUNS, RunsQuery
from evomesh.core.errors import Unavailable
from evomesh.core.settings import Settings
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.messaging.rpc import call_method
from tests.infra.test_messaging import FETCH, has_runs, named
from tests.support.broker import subject, until

REQUESTED = subject("train.requested")


async def publish_raw(broker, to, headers, document):
    """As a client that checks nothing."""
    body = headers + json.dumps(document).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", broker.port)
    writer.write(b'CONNECT {"headers": true, "verbose": false}\r\n')
    writer.write(b"HPUB %b %d %d\r\n%b\r\nPING\r\n" % (to, len(headers), len(body), body))
    await reader.readuntil(b"PONG")
    writer.close()


async def test_no_header_or_subject_stops_a_consumer(mesh, broker):
    headers = [b"\r\nStatus: %b" % status for status in (b"done", b"100", b"404", b"408", b"409", b"503")]
    headers += [b" 404 No Messages", b" 100 Idle Heartbeat", b" 500 \xff", b"\r\nA: \xff"]
    await mesh.start("publisher")
    for when in ("backlog", "live"):
        await publish_raw(broker, b"agentgym.train.requested.\xff", b"NATS/1.0\r\n\r\n", FETCH)
        for number, header in enumerate(headers):
            await publish_raw(broker, REQUESTED.encode(), b"NATS/1.0%b\r\n\r\n" % header, named(f"{when}{number}"))
        if when == "backlog":
            await mesh.start("coordinator")
    assert await has_runs(mesh, *(f"{when}{n}" for when in ("backlog", "live") for n in range(len(headers))))
    assert ["unknown version" in row["reason"] for row in await mesh.rejected()] == [True, True]


async def test_a_consumer_that_is_deleted_under_a_service_comes_back(mesh, outsider):
    await mesh.start("coordinator")
    await outsider.jetstream.delete_consumer("EVOMESH", "evomesh-rl-coordinator-agentgym-train-requested-v1")
    await outsider.send("train.requested", named("after"))
    assert await has_runs(mesh, "after")


async def test_an_unexpected_error_is_logged_and_the_bus_connects_again(broker, caplog):
    bus = Bus(Settings(NATS_URL=broker.url), "test")
    sessions = []

    async def prepare(client):
        sessions.append(client)
        if len(sessions) == 1:
            raise KeyError("surprise")
        return []

    running = asyncio.create_task(bus.run(prepare))
    await until(lambda: running.done() or bus.problem is None)
    assert running.cancel()
    await asyncio.wait([running])
    assert len(sessions) == 2
    assert "KeyError: 'surprise'" in caplog.text


async def post(mesh, name, payload):
    response = await mesh.coordinator.http.post("/events/publish", json={"topic": subject(name), "payload": payload})
    response.raise_for_status()


async def refusal(mesh):
    code, health = await mesh.coordinator.health()
    return "refuses" in health["reason"] and (code, health["status"], health["reason"])


async def test_a_full_stream_holds_up_only_its_own_subject_and_gets_it_later_in_order(mesh, outsider, caplog):
    theirs = {"name": "THEIRS", "subjects": [subject("fitness.reported")], "discard": DiscardPolicy.NEW}
    await outsider.jetstream.add_stream(**theirs, max_msgs=1)
    await mesh.start("coordinator")
    connection = mesh.coordinator.process.bus.client
    for value in range(120):  # more than the relay reads at once
        await post(mesh, "fitness.reported", FETCH | {"fitness": value})
    await post(mesh, "train.requested", named("other"))

    reason = f"The stream THEIRS refuses {subject('fitness.reported')}: maximum messages exceeded."
    assert await until(lambda: refusal(mesh)) == (200, "degraded", f"{reason} No worker is connected, so runs wait.")
    assert await has_runs(mesh, "other")
    assert (await outsider.ask("jobs", {}))["count"] == 1

    async def recovered():
        return not await refusal(mesh)

    await outsider.jetstream.update_stream(**theirs, max_msgs=-1)
    await until(recovered)
    assert [one["payload"]["fitness"] for one in await outsider.stored("fitness.reported", "THEIRS")] == [*range(120)]
    assert mesh.coordinator.process.bus.client is connection
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("limit", ["max_msg_size", "max_payload"])
async def test_smaller_events_pass_one_that_is_too_large_which_goes_once_it_fits(
    mesh, broker, outsider, tmp_path, limit
):
    theirs = {"name": "THEIRS", "subjects": ["agentgym.>"]}
    await outsider.jetstream.add_stream(**theirs, max_msg_size=4000 if limit == "max_msg_size" else -1)
    if limit == "max_payload":
        (tmp_path / "nats.conf").write_text("max_payload: 4000")
        broker.kill()
        broker.start("-c", tmp_path / "nats.conf")
    await mesh.start("coordinator")
    connection = mesh.coordinator.process.bus.client
    # The first fits without its headers.
    for padding in (3680, 9000, 0):
        await post(mesh, "fitness.reported", FETCH | {"fitness": 1, "note": "x" * padding})

    async def unsent(count):
        return await mesh.coordinator.metric("evomesh_outbox_events") == count

    await until(lambda: unsent(2))
    assert f"THEIRS refuses {subject('fitness.reported')}: " in (await refusal(mesh))[2]
    assert mesh.coordinator.process.bus.client is connection

    if limit == "max_payload":
        broker.kill()
        broker.start()
    else:
        await outsider.jetstream.update_stream(**theirs, max_msg_size=-1)
    await until(lambda: unsent(0))
    await until(lambda: outsider.client.is_connected)
    stored = await outsider.stored("fitness.reported", "THEIRS")
    assert sorted(len(one["payload"]["note"]) for one in stored) == [0, 3680, 9000]


async def test_a_stream_that_never_acknowledges_costs_no_connection(mesh, outsider):
    await outsider.jetstream.add_stream(name="THEIRS", subjects=[subject("fitness.reported")], no_ack=True)
    await mesh.start("coordinator")
    connection = mesh.coordinator.process.bus.client
    await post(mesh, "fitness.reported", FETCH | {"fitness": 1})
    await post(mesh, "train.requested", named("other"))
    assert await has_runs(mesh, "other")
    assert "no acknowledgement" in (await refusal(mesh))[2]
    assert mesh.coordinator.process.bus.client is connection


async def test_an_answer_over_the_servers_limit_is_an_error_and_no_disconnection(mesh, broker, outsider, tmp_path):
    (tmp_path / "nats.conf").write_text("max_payload: 4000")
    broker.kill()
    broker.start("-c", tmp_path / "nats.conf")
    await mesh.start("coordinator")
    for number in range(10):
        await mesh.train(f"r{number}")
    await until(lambda: outsider.client.is_connected)
    assert "too large" in (await outsider.ask("jobs", {}))["detail"]


async def test_a_streams_acknowledgement_is_no_answer(mesh, outsider):
    await outsider.jetstream.add_stream(name="THEIRS", subjects=["evomesh.>"])
    await mesh.start("worker")
    with pytest.raises(Unavailable, match="No stream may capture"):
        await call_method(mesh.worker.process.bus, LIST_RUNS, RunsQuery())
