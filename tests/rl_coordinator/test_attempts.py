"""The fence between attempts. The test plays the workers' part, so that it can misbehave as a frozen one would."""

import asyncio

import pytest

from evomesh.contracts.workers import attempt_folder
from evomesh.infra.storage.artifacts import Artifacts
from rl_coordinator.scheduling.attempts import MAX_LOST_ATTEMPTS
from tests.support.broker import until


@pytest.fixture(autouse=True)
async def coordinator(mesh):
    await mesh.start("coordinator", EVOMESH_LEASE_SECONDS=1)
    await mesh.train("run", base_model=None)


def claim(outsider, name):
    return outsider.ask("claim", {"id": name, "worker": name, "device": "cpu", "default_model": f"org/{name}"})


def attempt(lease):
    return {"run_id": lease["run_id"], "attempt": lease["attempt"]}


def write_step(mesh, lease, step):
    folder = attempt_folder(lease["run_uuid"], lease["attempt"])
    batch = {"kind": "step", "step": step, "key": f"{folder}/step-{step}.jsonl.gz", "episodes": 1, "metrics": {}}
    for key in (batch["key"], f"{folder}/checkpoint-{step}/weights"):
        Artifacts(mesh.home).write(key, b"")
    setup = {"revision": None, "max_new_tokens": 8, "versions": {}}
    return attempt(lease) | {"batch": batch, "setup": setup, "weights": f"{folder}/checkpoint-{step}"}


def files(mesh):
    return {"/".join(path.parts[-2:]) for path in (mesh.home / "artifacts").glob("runs/*/*/*")}


async def test_a_run_goes_to_one_worker_and_a_lost_reply_costs_nothing(outsider):
    lease = await claim(outsider, "a")
    assert await claim(outsider, "a") == lease
    assert await claim(outsider, "b") is None
    assert (await outsider.wait("train.started"))["base_model"] == "org/a"


async def test_only_the_current_attempts_recorded_checkpoint_counts(mesh, outsider):
    first = await claim(outsider, "a")
    for step in (1, 2, 2):
        assert await outsider.ask("progress", write_step(mesh, first, step)) is None
    late = write_step(mesh, first, 3)

    second = await until(lambda: claim(outsider, "b"))
    assert second["attempt"] == 2
    assert second["step"] == 2
    assert second["base_model"] == "org/a"
    assert second["checkpoint"].endswith("attempt-1/checkpoint-2")
    stop = attempt(first) | {"reason": "late", "worker": "a", "phase": "training"}
    for method, report in (
        ("progress", late),
        ("complete", late),
        ("fail", stop),
        ("heartbeat", stop),
        ("hand_back", stop),
    ):
        assert (await outsider.ask(method, report))["status"] == 409
    kept = {f"attempt-1/{name}" for step in (1, 2) for name in (f"step-{step}.jsonl.gz", f"checkpoint-{step}")}
    await until(lambda: files(mesh) == kept)

    await outsider.wait("train.progress", count=2)
    assert [event["step"] for event in outsider.events("train.progress")] == [1, 2]
    assert len(outsider.events("train.started")) == 1


async def test_garbage_collection_spares_what_a_live_attempt_is_writing(mesh, outsider):
    lease = await claim(outsider, "a")
    reports = [write_step(mesh, lease, step) for step in (1, 2, 3, 4)]
    for report in reports[:3]:
        await outsider.ask("progress", report)

    async def is_collected():
        await outsider.ask("heartbeat", attempt(lease) | {"worker": "a", "phase": "training"})
        return "attempt-1/checkpoint-1" not in files(mesh)

    await until(is_collected)
    assert {*(f"attempt-1/checkpoint-{step}" for step in (2, 3, 4)), "attempt-1/step-4.jsonl.gz"} < files(mesh)


async def test_unfinished_runs_are_offered_again_from_the_database(mesh, broker, outsider):
    lease = await claim(outsider, "a")
    await outsider.ask("progress", write_step(mesh, lease, 1))
    await mesh.stop()
    broker.kill(lose_store=True)
    broker.start()
    await mesh.start("coordinator", EVOMESH_LEASE_SECONDS=1)
    await until(lambda: outsider.client.is_connected)
    assert (await until(lambda: claim(outsider, "b")))["step"] == 1


async def test_the_coordinators_own_absence_does_not_count_against_a_worker(mesh, outsider):
    await mesh.stop()
    await mesh.start("coordinator", EVOMESH_LEASE_SECONDS=3)
    lease = await claim(outsider, "a")
    await mesh.stop()
    await asyncio.sleep(3.1)
    await mesh.start("coordinator", EVOMESH_LEASE_SECONDS=3)
    assert await outsider.ask("heartbeat", attempt(lease) | {"worker": "a", "phase": "training"}) is None


async def test_a_run_that_kills_every_worker_fails(mesh, outsider):
    for number in range(MAX_LOST_ATTEMPTS):
        await until(lambda number=number: claim(outsider, f"w{number}"))
    assert "run out of memory" in (await outsider.wait("train.failed"))["reason"]
    assert (await mesh.coordinator.http.post("/agentgym/train/cancel/run")).status_code == 409


async def test_a_released_lease_is_no_lost_attempt(outsider):
    for number in range(MAX_LOST_ATTEMPTS + 1):
        lease = await claim(outsider, f"w{number}")
        await outsider.ask("hand_back", attempt(lease))
    assert lease["attempt"] == MAX_LOST_ATTEMPTS + 1


async def test_garbage_collection_spares_a_checkpoint_that_another_run_starts_from_and_stray_files(mesh, outsider):
    lease = await claim(outsider, "a")
    await outsider.ask("progress", write_step(mesh, lease, 1))
    await mesh.train("child", base_model=None, from_run="run")
    (mesh.home / "artifacts" / attempt_folder(lease["run_uuid"], 1) / "my notes.txt").touch()
    for step in (2, 3):
        await outsider.ask("progress", write_step(mesh, lease, step))
    await mesh.coordinator.http.post("/agentgym/train/cancel/run")
    await until(lambda: "attempt-1/checkpoint-2" not in files(mesh))
    assert {"attempt-1/checkpoint-1", "attempt-1/my notes.txt"} < files(mesh)
    child = await claim(outsider, "b")
    assert child["base_model"] == "org/a"
    assert child["start"].endswith("/checkpoint-1")
