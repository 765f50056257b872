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


def stored(mesh, key):
    return mesh.home / "artifacts" / key


def zero(path, size=8192):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(min(size, path.stat().st_size // 4)))


async def gc(mesh, **request):
    return (await mesh.coordinator.http.post("/agentgym/gc", json={"older_than_days": 0} | request)).json()


async def test_final_weights_that_are_cut_short_are_neither_published_nor_promoted(mesh, outsider):
    await mesh.start("controller")
    await report(outsider, [0.3], base_model="tiny")
    await mesh.stop("controller")
    await mesh.start("coordinator", "worker")
    await mesh.train("run")
    os.truncate(stored(mesh, (await outsider.wait("train.completed"))["model_key"]) / WEIGHTS, 1000)
    await mesh.start("publisher", "controller")
    assert "does not match its checksum" in (await outsider.wait("publish.failed"))["reason"]
    assert "does not match its checksum" in (await decided(mesh, "not_judged"))["explanation"]
    assert (await listed(mesh, "champions"), list(mesh.home.glob("published/models/*/*"))) == ([], [])


async def test_a_run_goes_on_from_its_last_good_checkpoint(mesh, outsider):
    async def weights(run_id):
        return (stored(mesh, (await outsider.wait("train.completed", run_id))["model_key"]) / WEIGHTS).read_bytes()

    await mesh.start("coordinator", "worker")
    await mesh.train("calm", steps=12, patience=12)
    expected = await weights("calm")
    for run_id, damage in {"zeros": lambda path: zero(path / WEIGHTS), "missing": shutil.rmtree}.items():
        await mesh.train(run_id, steps=12, patience=12)
        await outsider.wait("train.progress", run_id, count=2)
        await mesh.stop("worker")
        step = (await mesh.status(run_id))["current_epoch"]
        run = (await mesh.status(run_id))["id"]
        damage(next(stored(mesh, f"runs/{run}").glob(f"*/checkpoint-{step}")))
        await mesh.start("worker")
        assert await weights(run_id) == expected
        assert f"went on from step {step - 1}" in "".join((await mesh.status(run_id))["warnings"])
        assert [event["step"] for event in outsider.events("train.progress", run_id)] == list(range(1, 13))


async def test_a_divergence_rolls_the_step_back_with_the_checkpoint(mesh, monkeypatch):
    update = Learner.update
    rates = iter([2e-3, 2e-3, 1e30])
    monkeypatch.setattr(Learner, "update", lambda self, *given: update(self, *given[:2], next(rates, 2e-3)))
    await mesh.start("coordinator", "worker")
    await mesh.train("run")
    status = await ended(mesh, "run")
    assert (status["status"], status["current_epoch"], status["checkpoint_path"][-12:]) == ("failed", 2, "checkpoint-2")


async def test_a_damaged_shard_is_named_and_the_rest_can_be_exported(mesh):
    await mesh.start("coordinator")
    await upload(mesh, [chat(os.urandom(500).hex(), "a")], run_id="harmed")
    zero(next(stored(mesh, "imports").iterdir()))
    await upload(mesh, [chat("Why?", "So.")], run_id="whole")
    refused = await mesh.command("export")
    assert (refused.returncode, refused.stdout, "of run harmed" in refused.stderr) == (1, "", True)
    assert json.loads((await mesh.command("export", "--skip-damaged")).stdout)["final_output"] == "So."


@pytest.mark.parametrize(("place", "left"), [("pack", 0), ("_insert_new", 1200)])
async def test_an_import_that_is_cut_off_leaves_all_or_nothing(mesh, monkeypatch, place, left):
    real = getattr(catalog, place)
    calls = []

    def dying(*given):
        calls.append(place)
        if len(calls) > 1:
            raise RuntimeError("killed")
        return real(*given)

    await mesh.start("coordinator")
    with monkeypatch.context() as patch:
        patch.setattr(catalog, place, dying)
        rows = jsonl([chat(str(number), "a") for number in range(1200)])
        assert (await mesh.coordinator.http.post("/agentgym/trajectories/import", content=rows)).status_code == 500
        await mesh.stop("coordinator")
    await mesh.start("coordinator")
    await upload(mesh, [chat("one", "more")])
    assert len(await export(mesh)) == left + 1


@pytest.mark.parametrize("on_hub", [False, True])
async def test_gc_deletes_nothing_whose_publication_is_damaged_and_publish_mends_that(mesh, outsider, hub, on_hub):
    await mesh.start("coordinator", "worker", "controller")
    await mesh.start("publisher", **{"HF_TOKEN": TOKEN, "HF_ORG": "acme"} if on_hub else {})
    await mesh.train("run")
    published = await outsider.wait("model.published")
    if on_hub:
        hub["dataset", published["dataset_id"]].files["data/train-00000.parquet"] += b"!"
    else:
        zero(folder(published["model_url"]) / WEIGHTS)
    kept = await gc(mesh)
    assert (kept["runs"], kept["spared"]) == ([], {"unverified": 1})
    assert (await gc(mesh, unverified=True, dry_run=True))["runs"] == ["run"]

    assert (await mesh.command("publish", "run")).returncode == 0
    assert (await gc(mesh))["runs"] == ["run"]


async def test_a_run_that_was_asked_to_be_published_early_still_is_when_its_event_is_lost(mesh, outsider, monkeypatch):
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
    assert (await outsider.wait("model.published"))["training_run_id"] == "run"


async def test_a_local_publication_is_synced_with_its_name(mesh, outsider, monkeypatch):
    synced = set()
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino) or fsync(file))
    await mesh.start("coordinator", "publisher")
    await upload(mesh, [chat("Why?", "So.")], run_id="run")
    await outsider.send("publish.requested", {"training_run_id": "run"})
    dataset = folder((await outsider.wait("model.published"))["repo_url"])
    assert {path.stat().st_ino for path in (dataset.parent, dataset, *dataset.rglob("*"))} <= synced


async def test_a_full_disk_uses_up_no_tries_of_a_run_or_of_a_publication(mesh, outsider, monkeypatch):
    def full_at_first(real):
        failures = [OSError(errno.ENOSPC, "No space left on device")] * 2

        def call(*given):
            if failures:
                raise failures.pop()
            return real(*given)

        return call

    monkeypatch.setattr("rl_coordinator.scheduling.attempts.MOST_SETBACKS", 1)
    monkeypatch.setattr(Learner, "save", full_at_first(Learner.save))
    monkeypatch.setattr(Artifacts, "verify", full_at_first(Artifacts.verify))
    await mesh.start("coordinator", "worker", "publisher", EVOMESH_PUBLISH_ATTEMPTS=1)
    await mesh.train("run")
    assert "model_url" in await outsider.wait("model.published")


def test_the_reserve_is_given_up_only_on_a_full_disk(tmp_path, monkeypatch):
    reserve = Reserve(tmp_path)
    reserve.fill()
    assert (reserve.release_if_full(), (tmp_path / "reserve").stat().st_size) == (False, 8 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert reserve.release_if_full()
    reserve.fill()
    assert not (tmp_path / "reserve").exists()


async def test_too_many_rows_and_too_large_a_row_get_413(mesh):
    await mesh.start("coordinator")
    http = mesh.coordinator.http
    many = await http.put("/agentgym/tasks/many", content=b"prompt,answer\n" + b"q,a\n" * 1_000_001)
    row = await asyncio.to_thread(jsonl, [chat("x" * 70_000_000, "a")])
    large = await http.post("/agentgym/trajectories/import", content=row)
    assert (many.status_code, large.status_code) == (413, 413)
