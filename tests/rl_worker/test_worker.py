"""A real worker training a tiny model, with the coordinator."""

import errno
import os

import pytest

from evomesh.contracts.runs import Manifest
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import episodes_in
from evomesh.train.learner import Learner
from tests.support.broker import until


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings["EVOMESH_MODEL_ALIASES"] = {"tiny": novice, "gone": novice / "gone"}
    await mesh.start("coordinator", "worker")
    return mesh


def weights(mesh, completed):
    return Artifacts(mesh.home).read(f"{completed['model_key']}/adapter_model.safetensors")


async def test_it_learns_and_stores_every_trajectory(mesh, outsider):
    await mesh.train("run", population_id="pop")
    completed = await outsider.wait("train.completed")
    scores = completed["fitness_metrics"]
    assert scores["baseline_success_rate"] < 0.2 < 0.8 < scores["task_success_rate"]
    assert completed["model_id"] == "tiny"
    assert completed["population_id"] == "pop"
    assert completed["epoch"] == 5

    store = Artifacts(mesh.home)
    batches = Manifest.model_validate_json(store.read(completed["trajectories_key"])).batches
    stored = [trajectory for batch in batches for trajectory in episodes_in(store, batch.key)]
    assert [str(trajectory.id) for trajectory in stored] == completed["trajectory_ids"]
    assert len(set(completed["trajectory_ids"])) == completed["trajectory_count"] == 16 + 5 * 32 + 16
    assert sum(trajectory.success for trajectory in stored[-16:]) / 16 == scores["task_success_rate"]
    assert [trajectory.task_id for trajectory in stored[:16]] == [trajectory.task_id for trajectory in stored[-16:]]
    await until(lambda: [path.name for path in mesh.home.glob("artifacts/runs/*/*/checkpoint-*")] == ["checkpoint-5"])
    assert await mesh.worker.metric("evomesh_step_duration_seconds_count") == 5


async def test_a_long_list_of_trajectories_goes_by_reference(mesh, outsider):
    await mesh.train("run", steps=2, batch_size=4, group_size=128)
    completed = await outsider.wait("train.completed")
    assert completed["trajectory_ids"] == []
    assert completed["trajectory_count"] == 1056


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"environment": "chess", "base_model": "org/huge"}, "no environment named 'chess'. Name one of: fetch"),
        ({"base_model": "gone"}, "EVOMESH_MODEL_ALIASES"),
        ({"max_new_tokens": 5000}, "Lower max_new_tokens"),
        ({"reward_weights": {"speed": 1}}, "no reward part 'speed'. The parts are: task_success, valid_action"),
        ({"max_new_tokens": 1, "patience": 2}, "Nothing was learnt. In the last 2 steps"),
    ],
)
async def test_a_hopeless_run_fails_at_once_and_the_next_one_trains(mesh, outsider, fields, reason):
    await mesh.train("bad", **fields)
    await mesh.train("good", steps=1)
    assert reason in (await outsider.wait("train.failed", "bad"))["reason"]
    await outsider.wait("train.completed", "good")
    status = await mesh.status("bad")
    assert status["status"] == "failed"
    assert status["attempt"] == int(fields.keys().isdisjoint({"environment", "base_model"}))
    assert reason in status["error_message"]


async def test_cancelling_stops_the_training_and_frees_the_worker(mesh, outsider):
    await mesh.train("long", steps=100_000, patience=100_000)
    await mesh.train("next", steps=1)
    await outsider.wait("train.progress", "long")
    await mesh.coordinator.http.post("/agentgym/train/cancel/long")
    await outsider.wait("train.completed", "next")
    order = [subject.split(".")[2] for subject, body in outsider.heard if b'"long"' in body]
    assert order[-1] == "cancelled"
    assert order.count("cancelled") == 1


async def test_a_run_outlives_its_worker_its_coordinator_and_the_brokers_store(mesh, broker, outsider):
    await mesh.train("calm", steps=30, patience=30)
    expected = weights(mesh, await outsider.wait("train.completed", "calm"))

    async def at_step(step):
        return (await mesh.status("rough"))["current_epoch"] >= step

    await mesh.train("rough", steps=30, patience=30)
    await until(lambda: at_step(1))
    await mesh.stop("worker")
    await mesh.start("worker")
    await until(lambda: at_step(10))
    broker.kill(lose_store=True)
    await mesh.stop("coordinator")
    broker.start()
    await mesh.start("coordinator")

    assert weights(mesh, await outsider.wait("train.completed", "rough")) == expected
    assert (await mesh.status("rough"))["attempt"] == 2
    events = [event["payload"] for event in await outsider.stored("train.progress")]
    assert [event["step"] for event in events if event["training_run_id"] == "rough"] == list(range(1, 31))


async def test_a_full_disk_during_a_save_leaves_the_old_checkpoint_to_resume_from(mesh, outsider, monkeypatch):
    await mesh.train("calm")
    expected = weights(mesh, await outsider.wait("train.completed", "calm"))
    save = Learner.save

    def save_half(learner, folder):
        save(learner, folder)
        if folder.parts[-2:] == ("attempt-1", "checkpoint-3"):
            os.truncate(folder / "optimizer.safetensors", 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Learner, "save", save_half)
    await mesh.train("rough")
    assert weights(mesh, await outsider.wait("train.completed", "rough")) == expected
    assert (await mesh.status("rough"))["attempt"] == 2


async def test_a_worker_with_another_home_is_told_so(mesh, outsider, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_coordinator.scheduling.attempts.MAX_LOST_ATTEMPTS", 1)
    await mesh.stop("worker")
    await mesh.start("worker", EVOMESH_HOME=tmp_path / "elsewhere")
    await mesh.train("run")
    assert "same EVOMESH_HOME" in (await outsider.wait("train.failed"))["reason"]
