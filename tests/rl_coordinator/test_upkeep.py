"""A mesh that is left alone: runs find a worker that fits or end, they survive outages, and old files are deleted."""

import asyncio
import json
import os
import time
from datetime import timedelta

import pytest

from evomesh.model import hardware
from evomesh.train.learner import Learner
from tests.support.broker import until
from tests.support.runners import ended, exported


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings["EVOMESH_MODEL_ALIASES"] = {"tiny": novice}
    return mesh


async def wait_for_phase(mesh, run_id, words):
    async def status_if_in_phase():
        status = await mesh.status(run_id)
        return status if words in (status["phase"] or "") else None

    return await until(status_if_in_phase)


async def test_a_gpu_goes_first_and_the_others_get_what_it_declines_or_has_no_time_for(mesh, outsider):
    async def claim(device, **more):
        request = {"id": device, "worker": device, "device": device, "default_model": f"for-{device}", "fits": []}
        reply = await outsider.ask("claim", request | more)
        if reply is None:
            return None
        kind = "lease" if "attempt" in reply else "proposal"
        return reply["run_id"], reply["base_model"], kind

    await mesh.start("coordinator")
    assert await claim("cuda") is None
    for run_id in ("a", "b"):
        await mesh.train(run_id, base_model=None)
    assert await claim("cpu") is None
    assert await claim("cuda") == ("a", "for-cuda", "proposal")
    unfit = {"run_id": "a", "reason": "It lacks it.", "unknown": True}
    assert await claim("cuda", unfit=unfit) == ("b", "for-cuda", "proposal")
    assert await claim("cpu") == ("a", "for-cpu", "proposal")
    assert await claim("cuda", fits=["b"]) == ("b", "for-cuda", "lease")
    assert await claim("cpu", fits=["a"]) == ("a", "for-cpu", "lease")
    assert [(run["run_id"], run["device"]) for run in await mesh.jobs()] == [("b", "cuda"), ("a", "cpu")]


async def test_a_run_waits_a_bounded_time_for_a_worker_that_fits_and_holds_up_no_other(mesh, outsider, monkeypatch):
    await mesh.start("coordinator", "worker", EVOMESH_WORKER_WAIT_SECONDS=4)
    monkeypatch.setattr(hardware, "free_memory", lambda: 5 * 10**9)
    await mesh.train("large", memory_budget_gb=10, steps=1)
    await mesh.train("gpu", device="cuda" if hardware.device().type == "cpu" else "cpu")
    await mesh.train("small", steps=1)
    status = await wait_for_phase(mesh, "large", "waiting for a worker that fits")
    assert status["status"] == "pending"
    assert "needs about 10.0 GB" in status["phase"]

    monkeypatch.setattr(hardware, "free_memory", lambda: 50 * 10**9)
    mesh.running["first"] = mesh.running.pop("worker")
    await mesh.start("worker")
    assert (await ended(mesh, "small"))["status"] == "completed"
    assert (await ended(mesh, "large"))["status"] == "completed"
    assert (await ended(mesh, "gpu"))["status"] == "failed"
    failed = await outsider.wait("train.failed")
    assert failed["reason"].startswith("No worker that fits came within 4 s. It asks for")
    assert outsider.events("train.started", "gpu") == []


async def test_an_older_run_outwaits_the_restart_of_the_only_worker_that_knows_its_model(mesh, monkeypatch):
    monkeypatch.setattr("rl_coordinator.scheduling.recovery._NEW_RUN_AGE", timedelta())
    await mesh.start("coordinator")
    await mesh.train("run", steps=1)
    await mesh.start("worker", EVOMESH_MODEL_ALIASES={"tiny": "nowhere"})
    await wait_for_phase(mesh, "run", "names no folder on this worker")
    await mesh.stop("worker")
    await mesh.start("worker")
    assert (await ended(mesh, "run"))["status"] == "completed"


async def test_a_run_with_a_typo_behind_another_run_fails_when_its_turn_comes(mesh, outsider, monkeypatch):
    monkeypatch.setattr("rl_coordinator.scheduling.recovery._NEW_RUN_AGE", timedelta())
    await mesh.start("coordinator", "worker")
    await mesh.train("first", steps=1)
    await outsider.wait("train.started")
    await mesh.train("typo", environment="fecth")
    failed = await outsider.wait("train.failed")
    assert failed["training_run_id"] == "typo"
    assert "fecth" in failed["reason"]


async def test_gc_spares_a_run_whose_later_publication_has_failed(mesh, outsider, hub):
    await mesh.start("coordinator", "worker", "publisher", "controller")
    await mesh.train("run", steps=1)
    await outsider.wait("model.published")
    await mesh.stop("publisher")
    await mesh.start("publisher", HF_TOKEN="wrong", HF_ORG="acme")
    await outsider.send("publish.requested", {"training_run_id": "run"})
    await outsider.wait("publish.failed")
    report = (await mesh.coordinator.http.post("/agentgym/gc", json={"older_than_days": 0})).json()
    assert report["runs"] == []
    assert report["spared"] == {"unpublished": 1}


async def test_a_deadline_ends_a_run_and_does_not_count_a_shutdown(mesh, outsider):
    await mesh.start("coordinator")
    await mesh.train("run", deadline=3)
    await mesh.stop()
    await asyncio.sleep(3)
    await mesh.start("coordinator")
    await asyncio.sleep(1.1)
    assert (await mesh.status("run"))["status"] == "pending"
    assert "deadline of 3 s" in (await outsider.wait("train.failed"))["reason"]


async def test_a_step_may_block_past_the_lease_and_sigterm_keeps_it(mesh, outsider, monkeypatch):
    updates = []
    update = Learner.update

    def slow(self, *arguments):
        updates.append(len(updates))
        if len(updates) == 1:
            time.sleep(3)
        return update(self, *arguments)

    monkeypatch.setattr(Learner, "update", slow)
    await mesh.start("coordinator", "worker", EVOMESH_LEASE_SECONDS=2, EVOMESH_DRAIN_SECONDS=60)
    await mesh.train("run", steps=2)
    await until(lambda: updates)
    mesh.running["first"] = mesh.running.pop("worker")
    await mesh.start("worker")
    await mesh.stop("first")
    assert (await mesh.status("run"))["current_epoch"] >= 1
    assert (await ended(mesh, "run"))["attempt"] == 2
    assert updates == [0, 1]


async def test_attempts_that_fail_in_an_outage_of_the_store_do_not_count_as_lost(mesh, outsider, monkeypatch):
    monkeypatch.setattr("rl_coordinator.scheduling.attempts.MAX_LOST_ATTEMPTS", 1)
    mesh.home.mkdir()
    (mesh.home / "store").mkdir()
    (mesh.home / "file").touch()

    def point_to(name):
        (mesh.home / "link").symlink_to(name)
        (mesh.home / "link").replace(mesh.home / "artifacts")

    point_to("store")
    await mesh.start("coordinator", "worker")
    await mesh.train("run", steps=8)
    await outsider.wait("train.progress")
    point_to("file")
    await wait_for_phase(mesh, "run", "waiting")
    _, health = await mesh.coordinator.health()
    assert "The artifact store is unavailable" in health["reason"]
    point_to("store")
    assert (await ended(mesh, "run"))["status"] == "completed"
    assert len(await exported(mesh, "run")) == 16 + 8 * 32 + 16


async def test_a_run_is_published_even_if_the_broker_loses_the_event_after_acknowledging_it(
    mesh, outsider, monkeypatch
):
    monkeypatch.setattr("hf_publisher.service._OVERDUE", timedelta(seconds=0.2))
    await mesh.start("coordinator", "worker")
    await mesh.train("run", steps=1)
    await outsider.wait("train.completed")
    await until(lambda: outsider.stored("train.completed"))
    await outsider.jetstream.purge_stream("EVOMESH")
    await mesh.start("publisher")
    assert (await outsider.wait("model.published"))["training_run_id"] == "run"


async def test_l10_a_5_mb_trajectory_and_a_body_just_under_the_brokers_limit_arrive_whole(mesh, outsider):
    await mesh.start("coordinator", "publisher")
    text = os.urandom(2_500_000).hex()
    row = json.dumps({"messages": [{"role": "user", "content": text}]})
    await mesh.coordinator.http.post("/agentgym/trajectories/import?run_id=large", content=row)
    await outsider.send("publish.requested", {"training_run_id": "large"})
    assert (await outsider.wait("model.published"))["trajectory_count"] == 1
    assert (await exported(mesh, "large"))[0]["messages"][0]["content"] == text

    overhead = len(json.dumps({"session_id": "s", "text": ""}))
    filler = text[: outsider.client.max_payload - 10 - overhead]
    await outsider.send("geometry.event.v1", {"session_id": "s", "text": filler})
    await outsider.drained("rl-coordinator", "geometry.event.v1")
    assert filler in (await mesh.coordinator.http.get("/agentgym/trajectories?session_id=s")).text


async def test_old_runs_files_go_and_never_a_champions_or_a_publications(mesh, outsider):
    def files(run_id):
        return sorted(path.name for path in mesh.home.glob(f"artifacts/runs/{ids[run_id]}/*/*"))

    def published():
        return {path: path.read_bytes() for path in (mesh.home / "published").rglob("*") if path.is_file()}

    def files_by_run():
        return {run_id: files(run_id) for run_id in ids}

    async def gc(*flags):
        return json.loads((await mesh.command("gc", "--json", *flags)).stdout)

    await mesh.start("coordinator", "worker", "publisher", "controller")
    await mesh.train("shown")
    await outsider.wait("model.published", "shown")
    await outsider.send("fitness.reported", {"environment": "fetch", "base_model": "tiny", "fitness": 1})
    await outsider.drained("evo-controller", "fitness.reported")
    await mesh.train("champion")
    await outsider.wait("champion.changed")
    for run_id in ("plain", "named", "parent"):
        await mesh.train(run_id, steps=1, publish="none")
    await ended(mesh, "parent")
    (await mesh.coordinator.http.post("/agentgym/dataset/publish?dataset_name=mine&run_id=named")).raise_for_status()
    await mesh.stop("worker")
    await mesh.train("child", from_run="parent", steps=1, publish="none")
    ids = {run["run_id"]: run["id"] for run in await mesh.jobs()}
    published_before = published()
    await until(lambda: "checkpoint-4" not in files("champion"))
    files_before = files_by_run()

    assert (await gc())["runs"] == []
    planned = await gc("--older-than-days", 0, "--dry-run")
    assert planned["runs"] == ["shown", "plain", "parent"]
    assert files_by_run() == files_before
    total = planned["bytes_freed"] + planned["bytes_left"]
    assert (await gc("--budget-gb", (total - 1) / 1e9))["runs"] == ["shown"]
    await mesh.stop("coordinator")
    await mesh.start("coordinator", EVOMESH_DISK_BUDGET_GB=1e-6)

    async def over_budget():
        return "all that is left is needed" in (await mesh.coordinator.health())[1].get("reason", "")

    await until(over_budget)
    assert files_by_run() == files_before | {"shown": ["model"], "plain": [], "parent": ["checkpoint-1"]}
    assert sum(size for _, size, _ in mesh.coordinator.process.artifacts.files()) == planned["bytes_left"]
    assert published() == published_before
    assert (await mesh.status("plain"))["files_left"] == "none"
    listed = (await mesh.coordinator.http.get("/agentgym/trajectories?limit=1000")).json()["trajectories"]
    assert len(listed) == len(await exported(mesh, "champion")) + len(await exported(mesh, "named"))
    assert "were deleted" in (await mesh.command("eval", "fetch", "--from-run", "plain")).stderr
    await mesh.start("worker")
    assert (await ended(mesh, "child"))["status"] == "completed"


async def test_lists_are_paged(mesh, outsider):
    async def page_sizes(path, key, cursor):
        sizes = []
        query = {"limit": 2}
        while True:
            page = (await mesh.coordinator.http.get(path, params=query)).json()[key]
            if not page:
                return sizes
            sizes.append(len(page))
            query["before"] = page[-1][cursor]

    await mesh.start("coordinator", "publisher")
    for number in range(3):
        await mesh.train(f"run-{number}")
        await outsider.send("train.requested", b"{")
        await mesh.coordinator.http.post("/agentgym/trajectories/import", json={"query": str(number)})
        await mesh.coordinator.http.post(f"/agentgym/dataset/publish?dataset_name=set-{number}")
    await outsider.wait("event.rejected", count=3)
    assert await page_sizes("/agentgym/train/jobs", "jobs", cursor="number") == [2, 1]
    assert await page_sizes("/agentgym/trajectories", "trajectories", cursor="number") == [2, 1]
    assert await page_sizes("/agentgym/datasets", "datasets", cursor="number") == [2, 1]
    assert await page_sizes("/events/rejected", "rejected", cursor="rejected_at") == [2, 1]


async def test_gc_clears_a_run_that_has_nothing_to_publish(mesh, outsider):
    await mesh.start("coordinator", "worker", "publisher", "controller")
    await mesh.train("run", steps=1, learning_rate=1e-9, publish="model")
    await outsider.wait("publish.failed")
    assert (await mesh.coordinator.http.post("/agentgym/gc", json={"older_than_days": 0})).json()["runs"] == ["run"]
