import pytest

from tests.support.broker import envelope, subject, until

FETCH = {"environment": "fetch"}
SERVICES = ("coordinator", "publisher", "controller")


async def test_bad_events_are_rejected_and_kept_and_hold_up_nothing(mesh, outsider):
    await mesh.start(*SERVICES)
    bad = [
        ("train.requested", b"{oops", "not JSON"),
        ("train.requested", b"", "not JSON"),
        ("train.requested", FETCH | {"steps": 0}, "steps"),
        ("train.requested", FETCH | {"training_run_id": "../x"}, "training_run_id"),
        ("train.requested", envelope("train.requested", FETCH, version="v9"), "version"),
        ("agentgym.train.requested.v2", FETCH, "version"),
        ("train.requested", b"\xff" * (2**20 - 10), "not JSON"),
    ]
    for name, body, _ in bad:
        await outsider.send(name, body)
    await outsider.send("train.requested", FETCH | {"training_run_id": "good"})

    await outsider.wait("event.rejected", count=len(bad))
    for (name, _, reason), event in zip(bad, outsider.events("event.rejected"), strict=True):
        assert event["subject"] == subject(name)
        assert reason in event["reason"]
    assert outsider.events("event.rejected")[0]["body"] == "{oops"
    assert {row["id"] for row in await mesh.rejected()} == {
        e["rejection_id"] for e in outsider.events("event.rejected")
    }
    assert [job["run_id"] for job in await until(mesh.jobs)] == ["good"]
    assert "v2" not in (await mesh.coordinator.http.get("/metrics")).text, "labels come from our subjects alone"


async def test_a_bad_message_is_rejected_once_and_a_rejection_never(mesh, outsider):
    await mesh.start(*SERVICES)
    bad = envelope("train.completed", {"training_run_id": 5})  # two services take this subject
    await outsider.send("train.completed", bad)
    await outsider.send("train.completed", bad)
    await outsider.send("event.rejected", b"{oops")
    for service in ("hf-publisher", "evo-controller"):
        await outsider.drained(service, "train.completed")
    await outsider.send("train.completed", b"last")
    await outsider.send("fitness.reported", b"last")
    await outsider.send("train.requested", b"last")
    await until(lambda: sum(event["body"] == "last" for event in outsider.events("event.rejected")) == 3)
    assert len(outsider.events("event.rejected")) == len(await mesh.rejected()) == 4


async def test_replay_needs_a_valid_message_and_works_once(mesh, outsider):
    await mesh.start(*SERVICES)
    await outsider.send("fitness.reported", FETCH | {"fitness": "high"})
    path = f"/events/rejected/{(await outsider.wait('event.rejected'))['rejection_id']}/replay"
    post = mesh.coordinator.http.post
    mended = FETCH | {"fitness": 0.9}

    still_bad = await post(path)
    assert still_bad.status_code == 422
    assert "still invalid (fitness: " in still_bad.json()["detail"]
    sent = (await post(path, json={"payload": mended})).json()
    assert await outsider.wait("fitness.reported") == mended
    assert [row["replayed_as"] for row in await mesh.rejected()] == [sent["id"]]
    assert (await post(path, json={"payload": mended})).status_code == 409
    assert (await post("/events/rejected/nothing/replay")).status_code == 404


async def test_the_list_says_which_services_are_missing(mesh):
    await mesh.start("coordinator", "publisher")
    assert (await mesh.coordinator.http.get("/events/rejected")).json()["unavailable"] == ["evo-controller"]
    assert (await mesh.coordinator.http.post("/events/rejected/any/replay")).status_code == 503


async def test_a_rejection_stays_in_its_senders_chain(mesh, outsider):
    await mesh.start("coordinator")
    sent = [
        envelope("train.requested", FETCH | {"steps": 0}, correlation_id="chain"),
        envelope("train.requested", FETCH, correlation_id="chain", version="v2"),
        envelope("train.requested", FETCH, correlation_id=["no", "label"]),
    ]
    for one in sent:
        await outsider.send("train.requested", one)
    await outsider.wait("event.rejected", count=3)
    rejections = outsider.documents("event.rejected")
    assert [one["correlation_id"] for one in rejections] == ["chain", "chain", sent[2]["id"]]
    assert [one["parent_id"] for one in rejections] == [one["id"] for one in sent]


V1 = "agentgym.train.requested.v1"
V2 = "agentgym.train.requested.v2"


@pytest.mark.parametrize(
    ("bad", "mend"),
    [
        (envelope(V2, FETCH, version="v2"), {"topic": V1}),
        (envelope(V1, FETCH, version="v2"), {"topic": V1}),
        (envelope(V1, {"steps": 0}), {"payload": FETCH}),
        (envelope(V1, {"steps": 0}), {"payload": envelope(V1, FETCH)}),
        (envelope(V2, FETCH, version="v2"), {"payload": envelope(V1, FETCH)}),
        (envelope(V2, {}, version="v2"), {"topic": V1, "payload": envelope(V2, FETCH, version="v2")}),
    ],
)
async def test_an_enveloped_message_is_mended_within_its_chain(mesh, outsider, bad, mend):
    await mesh.start("coordinator")
    await outsider.send(bad["topic"], bad | {"correlation_id": "chain"})
    path = f"/events/rejected/{(await outsider.wait('event.rejected'))['rejection_id']}/replay"
    assert (await mesh.coordinator.http.post(path)).status_code == 422
    assert (await mesh.coordinator.http.post(path, json=mend)).json()["published"] == V1
    assert await outsider.wait(V1) == FETCH
    [sent] = outsider.documents(V1)
    assert sent["correlation_id"] == "chain"
    assert sent["parent_id"] == bad["id"]


async def test_a_conflict_that_stands_does_not_use_up_the_replay(mesh, outsider):
    await mesh.start("coordinator")
    await mesh.train("taken")
    await outsider.send("train.requested", FETCH | {"training_run_id": "taken"})
    path = f"/events/rejected/{(await outsider.wait('event.rejected'))['rejection_id']}/replay"
    refused = await mesh.coordinator.http.post(path)
    assert refused.status_code == 409
    assert "exists with other settings" in refused.json()["detail"]
    mended = {"payload": FETCH | {"training_run_id": "free"}}
    assert (await mesh.coordinator.http.post(path, json=mended)).status_code == 200
    await outsider.wait("train.requested")
    await outsider.drained("rl-coordinator", "train.requested")
    assert [job["run_id"] for job in await mesh.jobs()] == ["free", "taken"]


async def test_a_replay_is_refused_once_its_sender_has_mended_the_event(mesh, outsider):
    await mesh.start("coordinator")
    bad = envelope("train.requested", FETCH | {"steps": 0})
    await outsider.send("train.requested", bad)
    path = f"/events/rejected/{(await outsider.wait('event.rejected'))['rejection_id']}/replay"
    await outsider.send("train.requested", bad | {"payload": FETCH})
    await until(mesh.jobs)
    refused = await mesh.coordinator.http.post(path, json={"payload": FETCH})
    assert refused.status_code == 409
    assert "handled already" in refused.text
    assert len(await mesh.jobs()) == 1
