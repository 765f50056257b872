"""Two copies of a service, two meshes, a clock that jumps, and a broker that has lost JetStream."""

import asyncio
from contextlib import ExitStack
from datetime import timedelta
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
from tests.support.clock import shift_clock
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
        _, health = await mesh.running[role].health()
        return health.get("standby")

    await until(is_standby)


async def test_a_second_publisher_waits_and_takes_over(mesh, outsider):
    await mesh.start("coordinator", "publisher")
    await start_standby(mesh, "publisher")
    for number in range(10):
        rows = [chat(f"{number} {split}", "a", split=split) for split in ("train", "test")]
        await upload(mesh, rows, run_id=f"r{number}")
        await outsider.send("publish.requested", {"training_run_id": f"r{number}"})
        if number == 5:
            await outsider.wait("model.published", count=3)
            await mesh.stop("active")
    # A subscriber may hear an event again, under the same id, if its sender stopped just after sending it.
    await until(lambda: len({event["id"] for event in outsider.documents("model.published")}) >= 10)
    published = [event["payload"] for event in await outsider.stored("model.published")]
    assert sorted(event["training_run_id"] for event in published) == [f"r{number}" for number in range(10)]
    for event in published:
        dataset = folder(event["repo_url"])
        assert list(dataset.glob("data/train-*"))
        assert list(dataset.glob("data/test-*"))
    _, health = await mesh.publisher.health()
    assert "standby" not in health


async def test_a_standby_coordinator_refuses_requests_and_then_has_the_runs(mesh):
    await mesh.start("coordinator")
    await mesh.train("run")
    await start_standby(mesh, "coordinator")
    refused = await mesh.coordinator.http.get("/agentgym/train/jobs")
    assert refused.status_code == 503
    assert "standby" in refused.json()["detail"]
    await mesh.stop("active")

    async def listed_runs():
        response = await mesh.coordinator.http.get("/agentgym/train/jobs")
        return response.json().get("jobs")

    assert [run["run_id"] for run in await until(listed_runs)] == ["run"]


async def test_a_lease_holder_that_stalled_is_fenced_off(tmp_path, database_url):
    first = migrated("hf-publisher", tmp_path, database_url)
    second = migrated("hf-publisher", tmp_path, database_url)
    for machine, mailbox in (("a", first), ("b", second)):
        await Lease(mailbox.database, mailbox.tables.lease, tmp_path / machine, 0.5, Timers()).acquire()
        assert await mailbox.database.run(lambda sql: sql.scalar(select(1))) == 1
    with pytest.raises(Superseded):
        await first.database.run(lambda sql: sql.scalar(select(1)))


async def test_a_second_mesh_is_refused_the_first_ones_champion_and_dataset(mesh, hub, novice, nats_server, tmp_path):
    other = Mesh(Broker(nats_server, tmp_path / "other broker"), tmp_path / "other home")
    other.broker.start()

    async def agent_once_published(owner):
        """The agent, once its repository is written or refused."""
        (agent,) = await listed(owner, "agents")
        return agent if agent["repository"] or agent["repository_problem"] else None

    async def train_and_publish(owner):
        """Returns the agent, and the response to publishing the dataset `shared`."""
        owner.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "HF_TOKEN": TOKEN, "HF_ORG": "acme"}
        await owner.start("coordinator", "publisher", "controller", "worker")
        fitness = envelope("fitness.reported", {"environment": "fetch", "base_model": "tiny", "fitness": 1})
        await owner.coordinator.http.post("/events/publish", json=fitness)
        await until(partial(listed, owner, "agents"))
        await owner.train("run")
        agent = await until(partial(agent_once_published, owner))
        response = await publish(owner, "shared", run_id="run")
        await owner.stop("worker")
        return agent, response

    try:
        first_agent, accepted = await train_and_publish(mesh)
        second_agent, refused = await train_and_publish(other)
    finally:
        await other.stop()
        other.broker.kill()
    assert accepted.status_code == 200
    assert "Another mesh wrote" in refused.text
    assert "Another mesh wrote" in second_agent["repository_problem"]
    assert len(hub["model", first_agent["repository"]["hf_id"]].commits) == 2


@pytest.mark.parametrize("days", [-1, 1])
async def test_a_run_that_waits_goes_on_after_the_clock_jumps(mesh, novice, monkeypatch, days):
    async def waits_for_memory():
        status = await mesh.status("run")
        return "a worker that fits" in status["phase"]

    await mesh.start("coordinator", "worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    monkeypatch.setattr(hardware, "free_memory", lambda: 5 * 10**9)
    await mesh.train("run", steps=1, memory_budget_gb=10)
    await until(waits_for_memory)
    shift_clock(monkeypatch, timedelta(days))
    await asyncio.sleep(2.5)
    await mesh.stop("worker")
    monkeypatch.setattr(hardware, "free_memory", lambda: 50 * 10**9)
    await mesh.start("worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    status = await ended(mesh, "run")
    assert status["status"] == "completed"


async def test_a_local_broker_that_has_lost_jetstream_or_met_a_full_disk_is_started_again(
    tmp_path, nats_server, monkeypatch
):
    offset = free_offset()
    local = LocalMesh(Settings(EVOMESH_HOME=tmp_path), 0, offset, print)
    with ExitStack() as stack:
        await asyncio.to_thread(stack.enter_context, local.running(log_to_files=True))
        broker = local.children["broker"]
        command = broker._command

        def restarted_without_jetstream():
            broker.restart_exited(print)
            return has_lost_jetstream("127.0.0.1", 4222 + offset)

        def restarted_with_jetstream():
            local.restart_exited()
            return "-js" in broker.process.args

        broker._command = command[: command.index("-js")]  # as it is after a full disk
        broker.process.kill()
        await until(restarted_without_jetstream)
        broker._command = command
        await until(restarted_with_jetstream)

        before_full_disk = broker.process

        def restarted_again():
            local.restart_exited()
            return broker.process is not before_full_disk

        disk_is_full = iter([True, True])
        monkeypatch.setattr("evomesh.cli.local.mesh.is_full", lambda _: next(disk_is_full, False))
        await until(restarted_again)


async def count_agents(mesh, *, due_within=None):
    """All of the controller's agents, or those that it is going to look at again within a time."""
    query = select(func.count(agents.c.number))
    if due_within:
        query = query.where(agents.c.reconsider_at < clock.now() + due_within)
    return await mesh.controller.process.database.run(lambda sql: sql.scalar(query))


async def test_a_mistyped_agent_costs_nothing_and_can_be_removed(mesh, outsider):
    async def all_are_idle():
        return await count_agents(mesh, due_within=timedelta(hours=1)) == 0

    await mesh.start("coordinator", "controller")
    await report(outsider, [0.3], environment="fecth")
    await report(outsider, [0.3])
    await until(all_are_idle)

    removed = await mesh.command("watch", "fecth", "--remove")
    assert "fecth is removed" in removed.stdout
    assert [agent["environment"] for agent in await listed(mesh, "agents")] == ["fetch"]
    assert [fitness["environment"] for fitness in await listed(mesh, "fitness")] == ["fetch"]


async def test_thousands_of_idle_agents_are_not_looked_at_again(mesh, outsider):
    async def all_are_idle():
        if await count_agents(mesh) != 3000:
            return False
        return await count_agents(mesh, due_within=timedelta(minutes=10)) == 0

    await mesh.start("controller")
    for number in range(3000):
        await outsider.send("fitness.reported", {"environment": f"typo-{number}", "fitness": 0.3})
    await until(all_are_idle, timeout=180)
    status_code, _ = await mesh.controller.health()
    assert status_code == 200
