"""Stored files that are damaged or lost, and work that is cut off."""

import asyncio
import errno
import json
import os
import shutil
from datetime import timedelta
from types import SimpleNamespace

import pytest

from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.disk import Reserve
from evomesh.train.learner import Learner
from rl_coordinator.trajectories import catalog
from tests.support.agents import decided, listed, report
from tests.support.broker import until
from tests.support.episodes import chat, export, folder, jsonl, upload
from tests.support.hub import TOKEN
from tests.support.runners import ended

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings["EVOMESH_MODEL_ALIASES"] = {"tiny": novice}
    return mesh


def artifact_path(mesh, key):
    return mesh.home / "artifacts" / key


def corrupt(path, size=8192):
    """Overwrite the middle of a file with zeros."""
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(min(size, path.stat().st_size // 4)))


async def gc(mesh, **request):
    response = await mesh.coordinator.http.post("/agentgym/gc", json={"older_than_days": 0} | request)
    return response.json()


async def test_final_weights_that_are_cut_short_are_neither_published_nor_promoted(mesh, outsider):
    await mesh.start("controller")
    await report(outsider, [0.3], base_model="tiny")
    await mesh.stop("controller")
    await mesh.start("coordinator", "worker")
    await mesh.train("run")
    completed = await outsider.wait("train.completed")
    os.truncate(artifact_path(mesh, completed["model_key"]) / WEIGHTS, 1000)

    await mesh.start("publisher", "controller")
    failure = await outsider.wait("publish.failed")
    assert "does not match its checksum" in failure["reason"]
    decision = await decided(mesh, "not_judged")
    assert "does not match its checksum" in decision["explanation"]
    assert await listed(mesh, "champions") == []
    assert list(mesh.home.glob("published/models/*/*")) == []


async def test_a_run_resumes_from_its_last_good_checkpoint(mesh, outsider):
    async def final_weights(run_id):
        completed = await outsider.wait("train.completed", run_id)
        return (artifact_path(mesh, completed["model_key"]) / WEIGHTS).read_bytes()

    def corrupt_weights(checkpoint):
        corrupt(checkpoint / WEIGHTS)

    await mesh.start("coordinator", "worker")
    await mesh.train("undisturbed", steps=12, patience=12)
    expected = await final_weights("undisturbed")
    for run_id, damage in {"zeros": corrupt_weights, "missing": shutil.rmtree}.items():
        await mesh.train(run_id, steps=12, patience=12)
        await outsider.wait("train.progress", run_id, count=2)
        await mesh.stop("worker")
        status = await mesh.status(run_id)
        step = status["current_epoch"]
        run_folder = artifact_path(mesh, f"runs/{status['id']}")
        damage(next(run_folder.glob(f"*/checkpoint-{step}")))

        await mesh.start("worker")
        assert await final_weights(run_id) == expected
        status = await mesh.status(run_id)
        assert f"went on from step {step - 1}" in "".join(status["warnings"])
        assert [event["step"] for event in outsider.events("train.progress", run_id)] == list(range(1, 13))


async def test_a_divergence_rolls_the_step_back_with_the_checkpoint(mesh, monkeypatch):
    real_update = Learner.update
    learning_rates = iter([2e-3, 2e-3, 1e30])

    def diverge_at_the_third_step(self, *arguments):
        return real_update(self, *arguments[:2], next(learning_rates, 2e-3))

    monkeypatch.setattr(Learner, "update", diverge_at_the_third_step)
    await mesh.start("coordinator", "worker")
    await mesh.train("run")
    status = await ended(mesh, "run")
    assert status["status"] == "failed"
    assert status["current_epoch"] == 2
    assert status["checkpoint_path"].endswith("checkpoint-2")


async def test_a_damaged_shard_is_named_and_the_rest_can_be_exported(mesh):
    await mesh.start("coordinator")
    await upload(mesh, [chat(os.urandom(500).hex(), "a")], run_id="harmed")
    shard = next(artifact_path(mesh, "imports").iterdir())
    corrupt(shard)
    await upload(mesh, [chat("Why?", "So.")], run_id="whole")
    refused = await mesh.command("export")
    assert refused.returncode == 1
    assert refused.stdout == ""
    assert "of run harmed" in refused.stderr
    rest = await mesh.command("export", "--skip-damaged")
    assert json.loads(rest.stdout)["final_output"] == "So."


@pytest.mark.parametrize(("function_name", "rows_kept"), [("pack", 0), ("_insert_new", 1200)])
async def test_an_import_that_is_cut_off_leaves_all_or_nothing(mesh, monkeypatch, function_name, rows_kept):
    real = getattr(catalog, function_name)
    calls = []

    def fail_from_the_second_call(*arguments):
        calls.append(function_name)
        if len(calls) > 1:
            raise RuntimeError("killed")
        return real(*arguments)

    await mesh.start("coordinator")
    with monkeypatch.context() as patch:
        patch.setattr(catalog, function_name, fail_from_the_second_call)
        rows = jsonl([chat(str(number), "a") for number in range(1200)])
        response = await mesh.coordinator.http.post("/agentgym/trajectories/import", content=rows)
        assert response.status_code == 500
        await mesh.stop("coordinator")
    await mesh.start("coordinator")
    await upload(mesh, [chat("one", "more")])
    assert len(await export(mesh)) == rows_kept + 1


@pytest.mark.parametrize("on_hub", [False, True])
async def test_gc_deletes_nothing_whose_publication_is_damaged_and_publish_repairs_it(mesh, outsider, hub, on_hub):
    await mesh.start("coordinator", "worker", "controller")
    hub_settings = {"HF_TOKEN": TOKEN, "HF_ORG": "acme"} if on_hub else {}
    await mesh.start("publisher", **hub_settings)
    await mesh.train("run")
    published = await outsider.wait("model.published")
    if on_hub:
        hub["dataset", published["dataset_id"]].files["data/train-00000.parquet"] += b"!"
    else:
        corrupt(folder(published["model_url"]) / WEIGHTS)

    while_damaged = await gc(mesh)
    assert while_damaged["runs"] == []
    assert while_damaged["spared"] == {"unverified": 1}
    forced = await gc(mesh, unverified=True, dry_run=True)
    assert forced["runs"] == ["run"]

    republished = await mesh.command("publish", "run")
    assert republished.returncode == 0
    after_repair = await gc(mesh)
    assert after_repair["runs"] == ["run"]


async def test_a_run_is_published_despite_an_early_request_and_a_lost_completion_event(mesh, outsider, monkeypatch):
    monkeypatch.setattr("hf_publisher.service._OVERDUE", timedelta(seconds=0.2))
    await mesh.start("coordinator", "publisher")
    await mesh.train("run", steps=1)
    await outsider.send("publish.requested", {"training_run_id": "run"})
    await outsider.wait("publish.failed")
    await mesh.stop("publisher")
    await mesh.start("worker")
    await until(lambda: outsider.stored("train.completed"))
    await outsider.jetstream.purge_stream("EVOMESH")
    await mesh.start("publisher")
    published = await outsider.wait("model.published")
    assert published["training_run_id"] == "run"


async def test_a_local_publication_is_synced_to_disk_with_its_parent_folder(mesh, outsider, monkeypatch):
    synced_inodes = set()
    real_fsync = os.fsync

    def recording_fsync(file):
        synced_inodes.add(os.fstat(file).st_ino)
        real_fsync(file)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    await mesh.start("coordinator", "publisher")
    await upload(mesh, [chat("Why?", "So.")], run_id="run")
    await outsider.send("publish.requested", {"training_run_id": "run"})
    published = await outsider.wait("model.published")
    dataset = folder(published["repo_url"])
    for path in (dataset.parent, dataset, *dataset.rglob("*")):
        assert path.stat().st_ino in synced_inodes, path


async def test_a_full_disk_uses_up_no_attempts_of_a_run_or_of_a_publication(mesh, outsider, monkeypatch):
    def full_at_first(real):
        failures = [OSError(errno.ENOSPC, "No space left on device")] * 2

        def call(*arguments):
            if failures:
                raise failures.pop()
            return real(*arguments)

        return call

    monkeypatch.setattr("rl_coordinator.scheduling.attempts.MAX_LOST_ATTEMPTS", 1)
    monkeypatch.setattr(Learner, "save", full_at_first(Learner.save))
    monkeypatch.setattr(Artifacts, "verify", full_at_first(Artifacts.verify))
    await mesh.start("coordinator", "worker", "publisher", EVOMESH_PUBLISH_ATTEMPTS=1)
    await mesh.train("run")
    assert "model_url" in await outsider.wait("model.published")


def test_the_reserve_is_released_only_on_a_full_disk(tmp_path, monkeypatch):
    reserve = Reserve(tmp_path)
    reserve.fill()
    assert not reserve.release_if_full()
    assert (tmp_path / "reserve").stat().st_size == 8 * 2**20

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert reserve.release_if_full()
    reserve.fill()
    assert not (tmp_path / "reserve").exists()


async def test_too_many_rows_and_too_large_a_row_get_413(mesh):
    await mesh.start("coordinator")
    http = mesh.coordinator.http
    too_many = await http.put("/agentgym/tasks/many", content=b"prompt,answer\n" + b"q,a\n" * 1_000_001)
    assert too_many.status_code == 413
    row = await asyncio.to_thread(jsonl, [chat("x" * 70_000_000, "a")])
    too_large = await http.post("/agentgym/trajectories/import", content=row)
    assert too_large.status_code == 413
