"""A user's tasks, plug-ins and servers in a real mesh, from the upload to the card."""

import gzip
import json
import re
from pathlib import Path

import pytest

from tests.support.broker import until
from tests.support.crafting import Crafting
from tests.support.episodes import folder
from tests.support.toys import piece_model
from tests.support.web import application

THINGS = "apple bag ball basket bell belt blanket book boot bottle bowl box broom brush".split()  # noqa: SIM905
# The tiny model never gives this answer by itself.
CSV_ROWS = [f"Bring the {first}, {second}.;go cave" for first in THINGS for second in THINGS]
CSV = "\n".join(["Question;Expected", *CSV_ROWS])


@pytest.fixture
async def mesh(mesh, novice, tmp_path):
    plugins = tmp_path / "plugins"
    plugins.mkdir()
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "EVOMESH_PLUGINS": plugins}
    await mesh.start("coordinator")
    return mesh


async def upload(mesh, name, text, **query):
    return await mesh.coordinator.http.put(f"/agentgym/tasks/{name}", content=text, params=query)


async def trajectories(mesh, run_id, **query):
    exported = await mesh.coordinator.http.get("/agentgym/trajectories/export", params={"run_id": run_id, **query})
    return [json.loads(line) for line in exported.text.splitlines()]


def model_card(published):
    return (folder(published["model_url"]) / "README.md").read_text()


async def test_a_file_is_learnt_after_a_warm_start_and_later_events_name_it(mesh, outsider):
    await mesh.start("worker", "publisher")
    Path("My errands (2).csv").write_bytes(CSV.encode("utf-16"))
    secret = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3h"
    flags = "--base-model tiny --warm-start 12 --steps 2 --learning-rate 0.01 --worked-examples 1 --run-id first --json"
    done = await mesh.command(
        "train", "--tasks", "My errands (2).csv", "--system-prompt", f"Reply {secret}", *flags.split()
    )
    status = json.loads(done.stdout)
    assert "stored as the environment My-errands-2." in done.stderr
    assert status["baseline_success_rate"] == 0
    assert status["task_success_rate"] == 1
    assert status["current_epoch"] == 14
    card = model_card(status["publication"]["event"])
    assert secret not in card
    assert "after a warm start on the tasks' solutions" in card
    progress = [event["payload"]["metrics"] for event in await outsider.stored("train.progress")]
    assert progress[0]["loss"] > 4 * progress[11]["loss"] > 0
    train_prompts = {row["task"]["prompt"] for row in await trajectories(mesh, "first", split="train")}
    test_prompts = {row["task"]["prompt"] for row in await trajectories(mesh, "first", split="test")}
    assert len(train_prompts) == 8
    assert len(test_prompts) > 20
    assert train_prompts.isdisjoint(test_prompts)

    request = {"environment": "My-errands-2", "training_run_id": "again", "algorithm": "baseline", "from_run": "first"}
    await outsider.client.publish("agentgym.train.requested.v1", json.dumps(request).encode())
    completed = await outsider.wait("train.completed", "again")
    assert completed["fitness_metrics"]["task_success_rate"] == 1
    rows = await trajectories(mesh, "again")
    assert rows[0]["prompt_length"] == 4  # its parent's system prompt and example

    listed = await mesh.command("envs")
    assert re.search("My-errands-2 +tasks +196 tasks, scored by exact", listed.stdout)
    assert "No worker" not in listed.stderr
    checked = await mesh.command("envs", "check", "My-errands-2")
    assert checked.returncode == 0


async def test_a_run_keeps_the_tasks_that_it_was_accepted_with(mesh, outsider):
    first = await upload(mesh, "mine", "q,a\nbell,key\nbook,key")
    assert first.json()["replaced"] is False
    await mesh.train("early", environment="mine", steps=1)
    second = await upload(mesh, "mine", "q,a\nbell,hat\nbook,hat")
    assert second.json()["replaced"] is True
    invalid = await upload(mesh, "mine", "q,a\nbell,")
    assert invalid.status_code == 422
    await mesh.train("late", environment="mine", steps=1)

    await mesh.start("worker")
    await outsider.wait("train.completed", "late")
    assert {row["task"]["answer"] for row in await trajectories(mesh, "early")} == {"key"}
    assert {row["task"]["answer"] for row in await trajectories(mesh, "late")} == {"hat"}
    status = await mesh.status("late")
    assert "Only 1 of the tasks are held out" in status["warnings"][0]


@pytest.mark.parametrize(
    ("name", "text", "query", "status", "complaint"),
    [
        ("fetch", CSV, {}, 409, "another name"),
        ("shout", CSV, {}, 409, "another name"),
        ("..a", CSV, {}, 422, "name: must be"),
        ("mine", CSV, {"scorer": "fuzzy"}, 422, "no scorer named 'fuzzy'. They have: exact, contains, number, regex"),
        ("mine", CSV, {"answer_colum": "a"}, 422, "the nearest known one is answer_column"),
        ("mine", CSV, {"corpus": "../../x"}, 422, "corpus: must be"),
        ("mine", "q,a\nx,y", {}, 422, "It takes two different tasks"),
        ("mine", None, {}, 413, "over the limit of 100 MB"),
    ],
    ids=range(8),
)
async def test_a_bad_upload_is_refused_and_stores_nothing(mesh, name, text, query, status, complaint):
    async def worker_answers():
        environments = await mesh.coordinator.http.get("/agentgym/environments")
        return environments.json()["worker_answered"]

    Path("plugins/shout.py").write_text("class Shout(Environment): pass")
    await mesh.start("worker")
    await until(worker_answers)
    content = text or gzip.compress(bytes(101 * 2**20), 1)
    response = await upload(mesh, name, content, **query)
    assert response.status_code == status
    assert complaint in response.json()["detail"]
    stored = await mesh.coordinator.http.get(f"/internal/tasks/{name}")
    assert stored.status_code == 404


async def test_a_mix_is_drawn_by_weight_and_reports_each(mesh, outsider):
    await mesh.start("worker", "publisher")
    await upload(mesh, "mine", CSV)
    geometry = {"task_success_weight": 0.5, "cgp_fitness_weight": 0.2, "namespace": "ours"}
    await mesh.train("mixed", mix={"mine": 1, "fetch": 3}, eval_tasks=20, steps=6, geometry_config=geometry)
    published = await outsider.wait("model.published")
    status = await mesh.status("mixed")

    scores = status["result"]["fitness_metrics"]
    assert scores["eval_tasks/fetch"] == 15
    assert scores["eval_tasks/mine"] == 5
    assert scores["baseline_success_rate/fetch"] < 0.2
    assert scores["task_success_rate/fetch"] > 0.8
    assert scores["task_success_rate/mine"] == 0
    assert scores["avg_reward"] == scores["task_success_rate"] / 2
    assert status["metrics"]["episodes/fetch"] == 24
    assert status["metrics"]["episodes/mine"] == 8
    assert {row["environment"] for row in await trajectories(mesh, "mixed")} == {"fetch", "mine"}
    [warning] = status["warnings"]
    assert warning.startswith("geometry_config: cgp_fitness_weight has no effect")
    assert "| Trained, on the 5 of `mine` | 0.0% |" in model_card(published)
    shown = await mesh.command("show", "mixed")
    assert re.search(r"in mine +0% before, 0% after, on 5", shown.stdout)


async def test_questions_over_a_users_corpus_are_played_with_tools(mesh, outsider):
    await mesh.start("worker", "publisher")
    Path("notes").mkdir()
    Path("notes/rope.txt").write_text("It is in the cave.")
    Path("asked.csv").write_text(CSV)
    flags = "--base-model tiny --algorithm sft --steps 1 --eval-tasks 5 --horizon 1 --run-id run --publish model"
    await mesh.command("train", "--tasks", "asked.csv", "--corpus", "notes", *flags.split())
    rows = await trajectories(mesh, "run")
    assert [tool["function"]["name"] for tool in rows[0]["tools"]] == ["search"]
    await mesh.command("publish", "run", "--override-gate")
    published = await outsider.wait("model.published")
    assert "search(query: string): Find documents" in model_card(published)


async def test_pmoves_environment_is_its_server_and_a_stopping_worker_closes_its_episodes(mesh, outsider, tmp_path):
    piece_model(tmp_path / "long")
    server = Crafting()
    with application(server.app) as url:
        env_servers = {"pmoves-hirag": {"tasks": [0, 9], "max_new_tokens": 2}}
        models = {"tiny": tmp_path / "long"}
        await mesh.start("worker", AGENTGYM_ENV_URL=url, EVOMESH_ENV_SERVERS=env_servers, EVOMESH_MODEL_ALIASES=models)
        await mesh.train("run", environment="pmoves-hirag", steps=1, horizon=1)
        await outsider.wait("train.completed")
        rows = await trajectories(mesh, "run")
        assert "Goal: craft" in rows[0]["messages"][1]["content"]

        await mesh.train("long", environment="pmoves-hirag", horizon=1000)
        await until(lambda: server.open)
        await mesh.stop("worker")
        assert server.open == {}
        assert server.closed == server.created


async def test_an_environment_that_always_fails_is_named_when_the_run_fails(mesh, outsider, monkeypatch):
    monkeypatch.setattr("rl_coordinator.scheduling.attempts.MAX_LOST_ATTEMPTS", 2)
    server = Crafting()
    server.trouble = lambda path, number: "500"
    with application(server.app) as url:
        await mesh.start("worker", EVOMESH_ENV_SERVERS={"textcraft": url})
        await mesh.train("run", mix={"textcraft": 1})
        failure = await outsider.wait("train.failed")
        assert "environment textcraft: /create gave HTTP 500" in failure["reason"]
