"""Sending events through the coordinator, by its route and by the command."""

import asyncio
import json
import logging
from uuid import uuid4

import pytest

from tests.support.broker import envelope, subject, until
from tests.support.commands import evomesh

FETCH = {"environment": "fetch"}
REQUESTED = subject("train.requested")


@pytest.mark.parametrize("wire", ["envelope", "bare"])
async def test_sending_is_idempotent_and_an_id_cannot_be_reused_for_another_event(mesh, outsider, wire):
    await mesh.start("coordinator", EVOMESH_WIRE=wire)
    post = mesh.coordinator.http.post
    event = {"id": str(uuid4()), "topic": REQUESTED, "payload": FETCH}
    for _ in range(2):
        assert (await post("/events/publish", json=event)).json() == {"published": REQUESTED, "id": event["id"]}
    assert (await post("/events/publish", json=event | {"payload": FETCH | {"steps": 2}})).status_code == 409
    assert (await post("/events/publish", json=event | {"id": "7"})).status_code == 422

    await outsider.send("train.requested", envelope("train.requested", FETCH, id=event["id"]))
    await post("/events/publish", json=event | {"id": None})
    await outsider.wait("train.requested", count=2)
    await outsider.drained("rl-coordinator", "train.requested")
    assert len(outsider.events("train.requested")) == 2
    assert len(await mesh.jobs()) == 2


async def test_the_command_forwards_an_envelope_whole(mesh, outsider):
    await mesh.start("coordinator")

    async def send(*arguments):
        done = await asyncio.to_thread(
            evomesh, "events", "send", REQUESTED, *arguments, EVOMESH_URL=mesh.coordinator.url
        )
        assert done.returncode == 0, done.stderr

    head = {"ts": "2026-01-02T03:04:05Z", "correlation_id": "chain", "parent_id": "p", "actor": "me", "labels": ["a"]}
    sent = envelope("train.requested", FETCH, **head)
    chosen_id = str(uuid4())
    await send(json.dumps(sent))
    await send(json.dumps(sent))
    await send(json.dumps(FETCH), "--id", chosen_id)
    await outsider.wait("train.requested", count=2)
    first, second = outsider.documents("train.requested")
    assert first == sent
    assert second["id"] == chosen_id


async def test_a_client_that_leaves_in_mid_body_is_no_error(mesh, caplog):
    await mesh.start("coordinator")
    _, writer = await asyncio.open_connection("127.0.0.1", mesh.coordinator.http.base_url.port)
    writer.write(b"POST /events/publish HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{")
    await mesh.coordinator.health()
    writer.close()
    await until(mesh.coordinator.health)
    await mesh.stop()
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
