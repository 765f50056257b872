"""Publishing to the local folder, in a real mesh."""

import asyncio
import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub import DatasetCard, ModelCard

from tests.support.broker import BENCHMARK, until
from tests.support.episodes import files_in, folder, load
from tests.support.models import solved


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings = {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "EVOMESH_PUBLISH_ATTEMPTS": 2}
    await mesh.start("coordinator", "worker", "publisher")
    return mesh


async def earlier_jobs_done(outsider):
    """Jobs are done in order, so once this one is refused, all before it are done."""
    await outsider.drained("hf-publisher", "train.completed")
    count = len(outsider.events("publish.failed", "marker")) + 1
    await outsider.send("publish.requested", {"training_run_id": "marker"})
    await outsider.wait("publish.failed", "marker", count)


@pytest.mark.parametrize("merge", [False, True])
async def test_both_repositories_load_and_name_no_local_path(mesh, outsider, novice, tmp_path, capsys, merge):
    await mesh.train("run", merge=merge)
    published = await outsider.wait("model.published")
    model = folder(published["model_url"])
    dataset = folder(published["repo_url"])
    assert published["dataset_id"] == "local/agentgym-run"
    assert published["gate"]["passed"] is True
    assert "hf_id" not in published
    assert (await outsider.wait(BENCHMARK))["repo_url"] == published["repo_url"]
    assert (await mesh.status("run"))["publication"] == {"status": "published", "reason": None, "event": published}
    for file in (*model.iterdir(), *dataset.rglob("*.*")):
        assert str(novice).encode() not in file.read_bytes(), file

    splits = await asyncio.to_thread(load, files_in(published["repo_url"]))
    assert str(novice) not in repr([list(rows) for rows in splits.values()])
    assert all(len(row["sampled_ids"]) == len(row["turn_rewards"]) > 0 for row in splits["train"])
    assert (await mesh.coordinator.http.get("/agentgym/stats")).json()["published_count"] == 192
    assert len(splits["train"]) == 160
    assert len(splits["test"]) == 32
    assert published["trajectory_count"] == 192
    assert not set(splits["train"]["task_id"]) & set(splits["test"]["task_id"])
    assert "evomesh" in DatasetCard.load(dataset / "README.md").data.tags

    card = ModelCard.load(model / "README.md")
    assert card.data.library_name == ("transformers" if merge else "peft")
    assert card.data.datasets == ["local/agentgym-run"]
    assert card.data.base_model is None
    assert (model / "model.safetensors").exists() == merge
    shutil.copytree(model, tmp_path / "model")
    shutil.copytree(novice, tmp_path / "model" / "tiny")  # where a reader of the card has the base model
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path / "model")
        exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1])
    assert re.fullmatch(r"find \w+\n", capsys.readouterr().out)
    assert "eos_token_id=[2]" in card.text


async def test_a_secret_in_a_run_of_ours_is_in_no_card_row_or_token_ids(mesh, outsider):
    secret = (await asyncio.to_thread(solved, 1))[0][0]["content"][:30]  # the opening of every prompt
    Path(".env").write_text(f"GAME_PASSWORD='{secret}'")
    await mesh.stop("publisher")
    await mesh.start("publisher")
    await mesh.train("run")
    published = await outsider.wait("model.published")
    rows = [row for split in load(files_in(published["repo_url"])).values() for row in split]
    assert {(row["messages"][0]["content"][:10], len(row["sampled_ids"])) for row in rows} == {("[REDACTED]", 0)}
    card = files_in(published["model_url"])["README.md"].decode()
    assert secret not in card + repr(rows)
    assert "[REDACTED]" in card


async def test_a_model_that_learnt_nothing_is_held_back_and_its_dataset_is_not(mesh, outsider):
    await mesh.train("both", steps=1, learning_rate=1e-9)
    await mesh.train("model", steps=1, learning_rate=1e-9, publish="model")
    published = await outsider.wait("model.published", "both")
    assert published["gate"]["passed"] is False
    assert "model_url" not in published
    assert folder(published["repo_url"]).is_dir()
    assert "did not pass the gate" in (await outsider.wait("publish.failed", "model"))["reason"]
    assert not (mesh.home / "published" / "models").exists()
    assert await mesh.publisher.metric("evomesh_publications_total", outcome="refused") == 1
    assert await mesh.publisher.metric("evomesh_publications_total", outcome="failed") == 0


async def test_a_run_chooses_what_is_published(mesh, outsider):
    for choice in ("none", "model", "dataset"):
        await mesh.train(choice, publish=choice)
    await outsider.wait("model.published", "dataset")
    written = {path.relative_to(mesh.home / "published").as_posix() for path in mesh.home.glob("published/*/local/*")}
    assert written == {"models/local/agentgym-model", "datasets/local/agentgym-dataset"}
    assert [event["training_run_id"] for event in outsider.events("model.published")] == ["model", "dataset"]
    assert (await mesh.status("none"))["publication"] is None


async def test_an_outside_completed_is_ignored_for_a_run_of_ours(mesh, outsider):
    await mesh.stop("worker")
    await mesh.train("run")
    forged = {"training_run_id": "run", "mean_reward": -9, "model_id": "org/other"}
    await outsider.send("train.completed", forged)
    await earlier_jobs_done(outsider)
    assert outsider.events("model.published") == []
    assert outsider.events("publish.failed", "run") == []
    assert (await mesh.status("run"))["status"] == "pending"

    await mesh.start("worker")
    assert (await outsider.wait("model.published"))["model_id"] == "tiny"
    await outsider.send("train.completed", forged)
    await outsider.send("publish.requested", {"training_run_id": "run"})
    await earlier_jobs_done(outsider)
    assert outsider.events("publish.failed", "run") == []
    assert len(outsider.events("model.published")) == len(outsider.events(BENCHMARK)) == 1


async def test_a_run_from_another_trainer_without_trajectories_is_answered(mesh, outsider):
    await outsider.send("train.completed", {"training_run_id": "theirs", "trajectory_ids": ["episode-1"]})
    assert "did not train" in (await outsider.wait("publish.failed", "theirs"))["reason"]


async def test_a_job_waits_for_the_coordinator(mesh, outsider):
    await mesh.stop("publisher")
    await mesh.train("run")
    await outsider.wait("train.completed")
    assert (await mesh.status("run"))["publication"]["status"] == "unknown"
    await mesh.stop("coordinator")
    await mesh.start("publisher")
    await outsider.drained("hf-publisher", "train.completed")
    await mesh.stop("publisher")
    await mesh.start("publisher", "coordinator")
    assert (await outsider.wait("model.published"))["gate"]["passed"]


async def test_a_crash_between_writing_and_announcing_writes_nothing_twice(mesh, outsider):
    await mesh.train("run")
    first = await outsider.wait("model.published")
    await mesh.stop("publisher")
    with closing(sqlite3.connect(mesh.home / "databases" / "publisher.sqlite3")) as database, database:
        database.execute("DELETE FROM publisher_jobs")
    written = folder(first["model_url"]).stat().st_ino
    await mesh.start("publisher")
    await outsider.send("publish.requested", {"training_run_id": "run"})
    second = await outsider.wait("model.published", count=2)
    assert second["model_url"] == first["model_url"]
    assert folder(second["model_url"]).stat().st_ino == written


async def test_another_runs_repository_is_never_overwritten(mesh, outsider):
    theirs = mesh.home / "published" / "models" / "local" / "agentgym-run"
    theirs.mkdir(parents=True)
    (theirs / "notes").touch()
    await mesh.train("run")
    published = await outsider.wait("model.published")
    assert json.loads((folder(published["model_url"]) / "adapter_config.json").read_text())["r"] == 8
    assert list(theirs.iterdir()) == [theirs / "notes"]


async def test_a_lasting_failure_is_announced_and_can_be_tried_again(mesh, outsider):
    obstacle = mesh.home / "published"
    obstacle.write_text("a file, where a folder should be")
    await mesh.train("run")
    assert "evomesh publish run" in (await outsider.wait("publish.failed", "run"))["reason"]
    assert (await mesh.status("run"))["publication"]["status"] == "failed"
    obstacle.unlink()
    await outsider.send("publish.requested", {"training_run_id": "run"})
    assert "model_url" in await outsider.wait("model.published")
    assert await until(lambda: mesh.publisher.metric("evomesh_publications_total", outcome="with_weights")) == 1
