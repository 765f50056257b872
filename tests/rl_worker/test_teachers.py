"""Runs that learn from a teacher: a function, an outside model, another run, or the model itself with a hint."""

import json
import re

import pytest

from evomesh.train import demonstrations
from tests.support.broker import until
from tests.support.runners import ended, exported, model_server

GUIDE = """
def teach(messages, task):
    turn = sum(message["role"] == "assistant" for message in messages) - 6  # the prompt has two examples
    if task["thing"] > "t":
        return "seek key"
    steps = [f"find {task['thing']}", f"go {task['room']}", f"take {task['thing']}"]
    return {"content": steps[turn], "weight": int(turn < 2)}
"""


def obey_hint(body):
    return body["messages"][-1]["content"].rpartition("Say ")[2]


@pytest.fixture
def large():
    with model_server(obey_hint) as model:
        yield model


@pytest.fixture
async def mesh(mesh, novice, large, tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/guide.py").write_text(GUIDE)
    (tmp_path / "plugins/broken.py").write_text("def teach(messages, task):\n    return 'seek'\n")
    mesh.settings |= {
        "EVOMESH_MODEL_ALIASES": {"tiny": novice},
        "EVOMESH_MODEL_SERVERS": {"large": {"url": large.url}},
        "EVOMESH_PLUGINS": tmp_path / "plugins",
        "EVOMESH_PUBLISH_TO": "local",
    }
    await mesh.start("coordinator", "worker")
    return mesh


def die_once_at(mesh, monkeypatch, kind, step):
    send_report = type(mesh.worker.process)._send_report

    async def die_before_reporting(worker, lease, report):
        batch = getattr(report, "batch", None)
        if batch and (lease.attempt, batch.kind, batch.step) == (1, kind, step):
            raise RuntimeError("killed")
        await send_report(worker, lease, report)

    monkeypatch.setattr(type(mesh.worker.process), "_send_report", die_before_reporting)


async def test_a_function_teaches_and_rl_goes_on_in_one_run_that_survives_a_kill(mesh, outsider, monkeypatch):
    imitated = []
    turns_to_imitate = demonstrations.turns_to_imitate

    def spy(policy, episode):
        turns = turns_to_imitate(policy, episode)
        imitated.append((episode, len(turns)))
        return turns

    monkeypatch.setattr(demonstrations, "turns_to_imitate", spy)
    die_once_at(mesh, monkeypatch, "warm_start", 8)
    await mesh.start("publisher")
    await mesh.train("student", teacher="guide", warm_start=8, steps=2, eval_tasks=32)
    status = await ended(mesh, "student")
    assert (status["status"], status["attempt"], status["current_epoch"]) == ("completed", 2, 10), status[
        "error_message"
    ]
    fitness = status["result"]["fitness_metrics"]
    assert fitness["baseline_success_rate"] < 0.2 < 0.8 < min(fitness["warm_start_score"], status["score"])

    tested = [row for row in await exported(mesh, "student", split="test") if "teacher" in row["metadata"]]
    assert fitness["teacher_score"] == sum(row["task"]["thing"] <= "t" for row in tested) / 32
    assert {(episode.success, turns) for episode, turns in imitated} == {(True, 2)}, "without failures and weights of 0"
    assert not {episode.task.id for episode, _ in imitated} & {row["task_id"] for row in tested}

    await outsider.wait("model.published", "student")
    (card,) = mesh.home.glob("**/models/**/README.md")
    assert "the episodes of the teacher `guide`" in card.read_text()
    assert "| The teacher, `guide` |" in card.read_text()


async def test_an_outside_model_plays_each_task_once_and_its_hint_is_never_trained_on(mesh, large, monkeypatch):
    tasks = "prompt,answer,split\n" + "".join(f"go {n},hall,{'test' if n < 8 else 'train'}\n" for n in range(28))
    (await mesh.coordinator.http.put("/agentgym/tasks/ways", content=tasks)).raise_for_status()
    die_once_at(mesh, monkeypatch, "step", 2)
    settings = {"algorithm": "sft", "epochs": 8, "steps": 8, "learning_rate": 1e-2, "eval_tasks": None}
    await mesh.train("student", environment="ways", teacher="large", teacher_hint="Say {answer}", **settings)
    status = await ended(mesh, "student")
    assert (status["attempt"], status["result"]["fitness_metrics"]["teacher_score"]) == (2, 1.0)

    asked = [int(re.match(r"go (\d+)", request["messages"][-1]["content"])[1]) for request in large.requests]
    assert sorted(asked[:8]) == list(range(8)), "the test, only to be scored"
    assert min(asked[8:]) >= 8
    assert len(set(asked)) == len(asked) < 28, "once each, and no validation task"
    assert "Say" not in json.dumps(await exported(mesh, "student"))


async def test_a_run_is_a_teacher_to_imitate_and_to_distil(mesh):
    await mesh.train("expert", algorithm="sft", steps=12, batch_size=8)
    assert (await ended(mesh, "expert"))["score"] > 0.8
    await mesh.train("imitator", teacher="expert", algorithm="sft", steps=8)
    await mesh.train("distilled", teacher="expert", algorithm="distill", steps=6)
    for run_id in ("imitator", "distilled"):
        status = await ended(mesh, run_id)
        assert status["baseline_score"] < 0.2 < 0.8 < status["score"], status
        assert status["result"]["fitness_metrics"]["teacher_score"] > 0.8


async def test_a_teacher_runs_training_tasks_stay_out_of_the_students_test(mesh):
    for name, held_out in (("first", range(8)), ("second", range(4, 16))):
        rows = "".join(f"go {n},hall,{'test' if n in held_out else 'train'}\n" for n in range(30))
        marked = "prompt,answer,split\ngo 99,hall,validation\n" + rows
        (await mesh.coordinator.http.put(f"/agentgym/tasks/{name}", content=marked)).raise_for_status()
    await mesh.train("expert", environment="first", algorithm="sft", steps=1)
    await ended(mesh, "expert")
    await mesh.train("student", environment="second", teacher="expert", algorithm="distill", steps=1)
    await ended(mesh, "student")
    tested = {row["task"]["prompt"] for row in await exported(mesh, "student", split="test")}
    assert tested == {f"go {n}" for n in range(4, 8)}


async def test_the_model_itself_teaches_with_its_starting_weights(mesh):
    await mesh.train("own", teacher="self", teacher_hint="{thing}", algorithm="distill", steps=3, validate_every=0)
    status = await ended(mesh, "own")
    assert status["status"] == "completed", status["error_message"]
    assert status["metrics"]["teacher_kl"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": "broken"}, "The teacher solved none of 64 tasks"),
        ({"teacher": "guide", "algorithm": "distill"}, "needs the teacher's probabilities"),
        ({"teacher": "large", "teacher_hint": "{answer}"}, "has no field 'answer'. It has: "),
    ],
)
async def test_a_teacher_that_cannot_teach_ends_the_run_with_the_reason(mesh, settings, message):
    await mesh.train("student", eval_tasks=2, horizon=2, **settings)
    assert message in (await ended(mesh, "student"))["error_message"]


async def test_an_unknown_teacher_is_named_and_one_that_is_not_allowed_is_refused(mesh):
    await mesh.train("student", teacher="gide")

    async def reason():
        status = await mesh.status("student")
        return "no teacher named 'gide'" in f"{status['phase']} {status['error_message']}"

    await until(reason)
    await mesh.stop("coordinator")
    await mesh.start("coordinator", EVOMESH_ALLOWED_MODELS="tiny")
    for fields in ({"teacher": "large"}, {"judge": "large", "rubric": "Any."}):
        response = await mesh.coordinator.http.post("/agentgym/train/start", json={"environment": "fetch"} | fields)
        assert "EVOMESH_ALLOWED_MODELS" in response.text
