"""What earlier versions stored opens whole, and their producers and consumers go on working."""

import json
import subprocess
import sys
import tarfile
import time
from datetime import timedelta
from pathlib import Path

import pytest

from evomesh.contracts.events.compatibility import breaks
from evomesh.contracts.events.schemas import render
from evomesh.core.run_config import DERIVED
from tests.support.broker import ROOT, subject, until
from tests.support.clock import shift_clock
from tests.support.runners import ended, whole_run


def preserves(now, before):
    """Whether a reply holds all that it held before. Later versions may add keys."""
    if isinstance(before, dict):
        return isinstance(now, dict) and all(key in now and preserves(now[key], before[key]) for key in before)
    if isinstance(before, list):
        return isinstance(now, list) and len(now) == len(before) and all(map(preserves, now, before))
    return now == before


def schema_path(name):
    return f"schemas/{subject(name)}.schema.json"


def breaking_changes(old_files, new_files):
    return list(breaks(old_files.get, new_files.get))


async def check_score_is_reproduced(mesh, run_id, *, new_run_id):
    retested = await whole_run(
        mesh, new_run_id, environment="fetch", algorithm="baseline", from_run=run_id, eval_tasks=8
    )
    original = await mesh.status(run_id)
    assert retested["task_success_rate"] == original["task_success_rate"]
    assert original["task_success_rate"] > 0.8


@pytest.mark.parametrize("archive", sorted((ROOT / "tests/states").iterdir()), ids=lambda path: path.name)
async def test_a_stored_state_opens_whole_in_another_place_and_goes_on(mesh, outsider, archive, monkeypatch):
    mesh.settings.pop("DATABASE_URL", None)  # the stored state is in SQLite
    with tarfile.open(archive) as packed:
        packed.extractall(filter="data")
        stored_at = packed.getmember("seen.json").mtime
    # Rollouts, sent events and recorded calls expire, so the state is opened an hour after it was stored.
    shift_clock(monkeypatch, timedelta(seconds=stored_at - time.time(), hours=1))
    Path("home").rename(mesh.home)
    await mesh.start("coordinator", "publisher", "controller")
    old_replies = json.loads(Path("seen.json").read_text())
    for path, old_reply in old_replies.items():
        response = await mesh.coordinator.http.get(path)
        assert preserves(response.json(), old_reply), path

    await mesh.start("worker", EVOMESH_MODEL_ALIASES={"tiny": Path("tiny")})
    resumed = await ended(mesh, "unfinished")
    assert resumed["status"] == "completed"
    assert resumed["attempt"] == 2
    assert resumed["current_epoch"] == 8
    published = await outsider.wait("model.published", "unfinished")
    assert published["trajectory_count"] == 8 + 8 * 32 + 8

    await check_score_is_reproduced(mesh, "champion", new_run_id="again")
    on_uploaded_tasks = await whole_run(mesh, "sums", environment="sums", algorithm="baseline", base_model="tiny")
    assert on_uploaded_tasks["status"] == "completed"
    publications = {event["id"]: event["payload"] for event in outsider.documents("model.published")}
    published_runs = [payload["training_run_id"] for payload in publications.values()]
    assert published_runs.count("champion") == 1  # the old event, sent again to the new stream
    assert published_runs.count("unfinished") == 1
    assert all(
        run_id in ("champion", "unfinished") or run_id.startswith(("pop-", "search-")) for run_id in published_runs
    )

    if "/agentgym/populations/pop/lineage" in old_replies:
        assert (await ended(mesh, "queued"))["status"] == "completed"
        (population, *_) = await until(
            lambda: [event for event in outsider.events("evolution.completed") if event["population_id"] == "pop"]
        )
        assert population["status"] == "completed"
        assert population["generations"] == 2
        assert population["score"] > 0.8
    if "/agentgym/train/status/collapsed" in old_replies:  # from version 2 on, with its best weights beside its last
        await check_score_is_reproduced(mesh, "collapsed", new_run_id="best")


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("train.requested", lambda s: s["properties"].update(new={"type": "string"}), None),
        ("train.requested", lambda s: s["properties"]["algorithm"]["enum"].append("new"), None),
        ("train.requested", lambda s: s["properties"]["steps"].update(maximum=10**9, description="Other."), None),
        ("train.requested", lambda s: s["properties"].pop("seed"), "seed: it is gone"),
        ("train.requested", lambda s: s["required"].append("seed"), "seed: it is now required"),
        ("train.requested", lambda s: s["properties"]["algorithm"]["enum"].pop(), "lost a value"),
        ("train.requested", lambda s: s["properties"]["steps"].update(maximum=10), "maximum is tighter"),
        ("train.requested", lambda s: s["properties"]["steps"].update(default=1), "default has changed"),
        ("train.requested", lambda s: s["properties"]["seed"].pop("default"), "seed: its default has changed"),
        ("train.requested", lambda s: s["properties"]["base_model"]["anyOf"][0].update(pattern="^a$"), "pattern"),
        ("train.progress", lambda s: s["required"].remove("step"), "step: it is no longer required"),
        (
            "train.progress",
            lambda s: s["properties"].update(step={"anyOf": [s["properties"]["step"], {"type": "null"}]}),
            "types",
        ),
        (
            "train.progress",
            lambda s: s["properties"]["metrics"].update(additionalProperties={"type": "string"}),
            "type was",
        ),
        ("train.progress", lambda s: s.update(additionalProperties=False), "no longer takes other keys"),
        ("model.published", lambda s: s["definitions"]["Gate"]["properties"].pop("passed"), "gate.passed: it is gone"),
    ],
)
def test_a_change_that_would_break_a_producer_or_a_consumer_is_found(name, change, problem):
    old = render()
    path = schema_path(name)
    schema = json.loads(old[path])
    change(schema)
    found = breaking_changes(old, old | {path: json.dumps(schema)})
    if problem is None:
        assert found == []
    else:
        assert len(found) == 1
        assert problem in found[0]


def test_a_derived_setting_may_lose_its_default():
    new = render()
    path = schema_path("train.requested")
    schema = json.loads(new[path])
    assert [name for name in DERIVED if "default" in schema["properties"][name]] == []
    schema["properties"]["steps"]["default"] = 24
    old = new | {path: json.dumps(schema)}
    assert breaking_changes(old, new) == []


def test_a_subject_that_is_gone_is_found():
    old = render()
    topics = json.loads(old["topics.json"])
    del topics["topics"][subject("train.failed")]
    new = old | {"topics.json": json.dumps(topics)}
    assert len(breaking_changes(old, new)) == 1


def test_the_check_finds_a_break_that_later_commits_have_buried():
    def commit(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "A change"]):
            subprocess.run([*git, *arguments], check=True, capture_output=True)

    def check():
        command = [sys.executable, "-m", "evomesh.contracts.events.compatibility"]
        return subprocess.run(command, capture_output=True, text=True)

    files = {f"contracts/{path}": text for path, text in render().items()}
    commit(files | {"src/events/compatibility.py": ""})
    path = f"contracts/{schema_path('train.failed')}"
    schema = json.loads(files[path])
    schema["properties"]["added"] = {"type": "string"}
    commit({path: json.dumps(schema)})
    passed = check()
    assert passed.returncode == 0
    assert passed.stderr == ""

    commit({path: files[path]})
    commit({"contracts/README.md": "Later."})
    failed = check()
    assert failed.returncode == 1
    problem, _, _ = failed.stderr.partition(" (since")
    assert problem == f"{subject('train.failed')}.added: it is gone"
