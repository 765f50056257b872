"""Two copies of a service, two meshes, a clock that jumps, and a broker that has lost JetStream."""

import asyncio
from contextlib import ExitStack
from datetime import datetime, timedelta
from functools import partial

import pytest
from sqlalchemy import func, select

from evo_controller.tables import agents
from evomesh.cli.local.mesh import LocalMesh
from evomesh.cli.local.nats_server import has_lost_jetstream
from evomesh.core import clock
from evomesh.core.errors import Superseded
from evomesh.core.settings import Settings
from evomesh.infra.storage.lease import Lease, Timers
from evomesh.model import hardware
from tests.support.agents import listed, report
from tests.support.broker import Broker, envelope, until
from tests.support.commands import free_offset
from tests.support.databases import migrated
from tests.support.episodes import chat, folder, publish, upload
from tests.support.hub import TOKEN
from tests.support.mesh import Mesh
from tests.support.runners import ended


async def start_standby(mesh, role):
    mesh.running["active"] = mesh.running.pop(role)
    await mesh.start(role, wait=False)

    async def is_standby():
        return (await mesh.running[role].health())[1].get("standby")

    await until(is_standby)


async def test_a_second_publisher_waits_and_takes_over(mesh, outsider):
    await mesh.start("coordinator", "publisher")
    await start_standby(mesh, "publisher")
    for number in range(10):
        await upload(
            mesh, [chat(f"{number} {split}", "a", split=split) for split in ("train", "test")], run_id=f"r{number}"
        )
        await outsider.send("publish.requested", {"training_run_id": f"r{number}"})
        if number == 5:
            await outsider.wait("model.published", count=3)
            await mesh.stop("active")
    # A subscriber may hear an event again, under the same id, if its sender stopped just after sending it.
    await until(lambda: len({event["id"] for event in outsider.documents("model.published")}) >= 10)
    published = [event["payload"] for event in await outsider.stored("model.published")]
    assert sorted(event["training_run_id"] for event in published) == [f"r{number}" for number in range(10)]
    assert all(
        list(folder(event["repo_url"]).glob(f"data/{split}-*")) for event in published for split in ("train", "test")
    )
    assert "standby" not in (await mesh.publisher.health())[1]


async def test_a_standby_coordinator_refuses_requests_and_then_has_the_runs(mesh):
    await mesh.start("coordinator")
    await mesh.train("run")
    await start_standby(mesh, "coordinator")
    refused = await mesh.coordinator.http.get("/agentgym/train/jobs")
    assert (refused.status_code, "standby" in refused.json()["detail"]) == (503, True)
    await mesh.stop("active")

    async def listed_runs():
        return (await mesh.coordinator.http.get("/agentgym/train/jobs")).json().get("jobs")

    assert [run["run_id"] for run in await until(listed_runs)] == ["run"]


async def test_a_holder_that_stood_still_is_fenced_off(tmp_path, database_url):
    first, second = (migrated("hf-publisher", tmp_path, database_url) for _ in range(2))
    for machine, mailbox in (("a", first), ("b", second)):
        await Lease(mailbox.database, mailbox.tables.lease, tmp_path / machine, 0.5, Timers()).acquire()
        assert await mailbox.database.run(lambda sql: sql.scalar(select(1))) == 1
    with pytest.raises(Superseded):
        await first.database.run(lambda sql: sql.scalar(select(1)))


async def test_a_second_mesh_is_refused_the_first_ones_champion_and_dataset(mesh, hub, novice, nats_server, tmp_path):
    other = Mesh(Broker(nats_server, tmp_path / "other broker"), tmp_path / "other home")
    other.broker.start()

    async def agent_of(one):
        (agent,) = await listed(one, "agents")
        return (agent["repository"] or agent["repository_problem"]) and agent

    try:
        found = []
        for one in (mesh, other):
            one.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "HF_TOKEN": TOKEN, "HF_ORG": "acme"}
            await one.start("coordinator", "publisher", "controller", "worker")
            await one.coordinator.http.post(
                "/events/publish",
                json=envelope("fitness.reported", {"environment": "fetch", "base_model": "tiny", "fitness": 1}),
            )
            await until(partial(listed, one, "agents"))
            await one.train("run")
            found.append((await until(partial(agent_of, one)), await publish(one, "shared", run_id="run")))
            await one.stop("worker")
    finally:
        await other.stop()
        other.broker.kill()
    (first, accepted), (second, refused) = found
    assert ("Another mesh wrote" in second["repository_problem"], "Another mesh wrote" in refused.text) == (True, True)
    assert (accepted.status_code, len(hub["model", first["repository"]["hf_id"]].commits)) == (200, 2)


@pytest.mark.parametrize("days", [-1, 1])
async def test_a_run_that_waits_goes_on_after_the_clock_jumps(mesh, novice, monkeypatch, days):
    class Jumped(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(days)

    async def is_unfit():
        return "a worker that fits" in (await mesh.status("run"))["phase"]

    await mesh.start("coordinator", "worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    monkeypatch.setattr(hardware, "free_memory", lambda: 5 * 10**9)
    await mesh.train("run", steps=1, memory_budget_gb=10)
    await until(is_unfit)
    monkeypatch.setattr(clock, "datetime", Jumped)
    await asyncio.sleep(2.5)
    await mesh.stop("worker")
    monkeypatch.setattr(hardware, "free_memory", lambda: 50 * 10**9)
    await mesh.start("worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    assert (await ended(mesh, "run"))["status"] == "completed"


async def test_a_local_broker_that_has_lost_jetstream_or_met_a_full_disk_is_started_again(
    tmp_path, nats_server, monkeypatch
):
    offset = free_offset()
    local = LocalMesh(Settings(EVOMESH_HOME=tmp_path), 0, offset, print)
    with ExitStack() as stack:
        await asyncio.to_thread(stack.enter_context, local.running(log_to_files=True))
        broker = local.children["broker"]
        command = broker._command
        broker._command = command[: command.index("-js")]  # as it is after a full disk
        broker.process.kill()
        await until(lambda: broker.revive(print) or has_lost_jetstream("127.0.0.1", 4222 + offset))
        broker._command = command
        await until(lambda: local.revive() or "-js" in broker.process.args)

        first = broker.process
        looks = iter([True, True])
        monkeypatch.setattr("evomesh.cli.local.mesh.is_full", lambda _: next(looks, False))
        await until(lambda: local.revive() or broker.process is not first)


async def test_a_mistyped_agent_costs_nothing_and_can_be_removed(mesh, outsider):
    def awake(sql):
        return sql.scalar(select(func.count()).where(agents.c.reconsider_at < clock.now() + timedelta(hours=1)))

    await mesh.start("coordinator", "controller")
    await report(outsider, [0.3], environment="fecth")
    await report(outsider, [0.3])

    async def all_rest():
        return await mesh.controller.process.database.run(awake) == 0

    await until(all_rest)
    assert "fecth is removed" in (await mesh.command("watch", "fecth", "--remove")).stdout
    assert [one["environment"] for kind in ("agents", "fitness") for one in await listed(mesh, kind)] == ["fetch"] * 2


async def test_thousands_of_idle_agents_are_not_looked_at_again(mesh, outsider):
    def count(*conditions):
        return mesh.controller.process.database.run(
            lambda sql: sql.scalar(select(func.count(agents.c.number)).where(*conditions))
        )

    async def all_rest():
        return await count() == 3000 and await count(agents.c.reconsider_at < clock.now() + timedelta(minutes=10)) == 0

    await mesh.start("controller")
    for number in range(3000):
        await outsider.send("fitness.reported", {"environment": f"typo-{number}", "fitness": 0.3})
    await until(all_rest, timeout=180)
    assert (await mesh.controller.health())[0] == 200
