"""What earlier versions stored opens whole, and their producers and consumers go on working."""

import json
import subprocess
import sys
import tarfile
from copy import deepcopy
from pathlib import Path

import pytest

from evomesh.contracts.events.compatibility import breaks
from evomesh.contracts.events.schemas import render
from evomesh.core.run_config import DERIVED
from tests.support.broker import ROOT, subject
from tests.support.runners import ended, whole_run


def holds(now, before):
    """Later versions may add keys."""
    if isinstance(before, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], before[key]) for key in before)
    if isinstance(before, list):
        return isinstance(now, list) and len(now) == len(before) and all(map(holds, now, before))
    return now == before


@pytest.mark.parametrize("archive", sorted((ROOT / "tests/states").iterdir()), ids=lambda path: path.name)
async def test_a_stored_state_opens_whole_in_another_place_and_goes_on(mesh, outsider, archive):
    mesh.settings.pop("DATABASE_URL", None)  # it is SQLite's
    with tarfile.open(archive) as packed:
        packed.extractall(filter="data")
    Path("home").rename(mesh.home)
    await mesh.start("coordinator", "publisher", "controller")
    seen = json.loads(Path("seen.json").read_text())
    for path, before in seen.items():
        assert holds((await mesh.coordinator.http.get(path)).json(), before), path

    await mesh.start("worker", EVOMESH_MODEL_ALIASES={"tiny": Path("tiny")})
    assert [(await ended(mesh, "unfinished"))[key] for key in ("status", "attempt", "current_epoch")] == [
        "completed",
        2,
        8,
    ]
    assert (await outsider.wait("model.published", "unfinished"))["trajectory_count"] == 8 + 8 * 32 + 8
    again = await whole_run(mesh, "again", environment="fetch", algorithm="baseline", from_run="champion", eval_tasks=8)
    assert again["task_success_rate"] == (await mesh.status("champion"))["task_success_rate"] > 0.8
    assert (await whole_run(mesh, "sums", environment="sums", algorithm="baseline", base_model="tiny"))[
        "status"
    ] == "completed"
    assert len({one["id"] for one in outsider.documents("model.published")}) == 2  # the old one again, and the new
    if "/agentgym/train/status/collapsed" in seen:  # from version 2 on, with its best weights beside its last
        best = await whole_run(
            mesh, "best", environment="fetch", algorithm="baseline", from_run="collapsed", eval_tasks=8
        )
        assert best["task_success_rate"] == (await mesh.status("collapsed"))["task_success_rate"] > 0.8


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
    change(schema := json.loads(old[path := f"schemas/{subject(name)}.schema.json"]))
    found = list(breaks(old.get, (deepcopy(old) | {path: json.dumps(schema)}).get))
    assert [problem in one for one in found] == [True] if problem else found == []


def test_a_derived_setting_may_lose_its_default():
    new = render()
    schema = json.loads(new[path := f"schemas/{subject('train.requested')}.schema.json"])
    assert [name for name in DERIVED if "default" in schema["properties"][name]] == []
    schema["properties"]["steps"]["default"] = 24
    assert list(breaks((new | {path: json.dumps(schema)}).get, new.get)) == []


def test_a_subject_that_is_gone_is_found():
    (topics := json.loads((old := render())["topics.json"]))["topics"].pop(subject("train.failed"))
    assert len(list(breaks(old.get, (old | {"topics.json": json.dumps(topics)}).get))) == 1


def test_the_check_finds_a_break_that_later_commits_have_buried():
    def commit(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "A change"]):
            subprocess.run([*git, *words], check=True, capture_output=True)

    def check():
        done = subprocess.run(
            [sys.executable, "-m", "evomesh.contracts.events.compatibility"], capture_output=True, text=True
        )
        return done.returncode, done.stderr.partition(" (since")[0]

    files = {f"contracts/{path}": text for path, text in render().items()}
    commit(files | {"src/events/compatibility.py": ""})
    schema = json.loads(files[path := f"contracts/schemas/{subject('train.failed')}.schema.json"])
    schema["properties"]["added"] = {"type": "string"}
    commit({path: json.dumps(schema)})
    assert check() == (0, "")

    commit({path: files[path]})
    commit({"contracts/README.md": "Later."})
    assert check() == (1, f"{subject('train.failed')}.added: it is gone")
