"""Runs whose reward or gate is a judge's."""

import json
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx2
import pytest

from evomesh.envs.fetch import _THINGS
from tests.support.agents import decided, order
from tests.support.broker import until
from tests.support.browser import chromium, shows
from tests.support.judges import REFUSAL, TOKENS, episodes_shown, judging
from tests.support.runners import ended, exported, model_server

JUDGED = {"judge": "critic", "rubric": "It must first `find` the thing."}


@pytest.fixture
def judge():
    with model_server(judging(lambda replies: 9 if replies[0].startswith("find") else 2)) as model:
        yield model


@pytest.fixture
async def mesh(mesh, novice, judge):
    mesh.settings |= {
        "EVOMESH_MODEL_ALIASES": {"tiny": novice},
        "EVOMESH_MODEL_SERVERS": {"critic": {"url": judge.url}},
        "EVOMESH_PUBLISH_TO": "local",
    }
    await mesh.start("coordinator", "worker")
    return mesh


async def test_a_judge_alone_raises_the_true_score_and_a_killed_run_pays_for_nothing_twice(
    mesh, outsider, judge, monkeypatch
):
    send_report = type(mesh.worker.process)._send_report

    async def die_before_reporting(worker, lease, report):
        batch = getattr(report, "batch", None)
        if batch and (lease.attempt, batch.kind, batch.step) in ((1, "step", 2), (2, "final", 6)):
            raise RuntimeError("killed")
        await send_report(worker, lease, report)

    monkeypatch.setattr(type(mesh.worker.process), "_send_report", die_before_reporting)
    await mesh.start("publisher")
    await mesh.train("judged", steps=6, validate_every=3, **JUDGED)
    status = await ended(mesh, "judged")
    assert (status["status"], status["attempt"], status["metric"]) == ("completed", 3, "win_rate")
    fitness = status["result"]["fitness_metrics"]
    assert fitness["baseline_success_rate"] < 0.2 < 0.8 < fitness["task_success_rate"]
    assert status["baseline_score"] == 0.5 < 0.85 < status["score"]
    assert status["score_low"] < 0.85, "16 tasks can show no more, even if all are won"
    assert len({json.dumps(request["messages"]) for request in judge.requests}) == len(judge.requests)
    assert fitness["judge_tokens"] == TOKENS * len(judge.requests)
    assert await mesh.worker.metric("evomesh_tokens_total", kind="judge") > 0

    trained = await exported(mesh, "judged", split="train")
    assert all(row["reward"] == row["reward_parts"]["judge"] for row in trained)
    await outsider.wait("model.published", "judged")
    published = (await mesh.status("judged"))["publication"]["event"]
    assert (published["gate"]["passed"], published["gate"]["metric"]) == (True, "win_rate")
    card = (Path(url2pathname(urlsplit(published["model_url"]).path)) / "README.md").read_text()
    assert "**The score is model-judged, by `critic`.**" in card
    assert JUDGED["rubric"] in card

    compared = next(row for row in await exported(mesh, "judged", split="test") if "judge" in row["metadata"])
    shown = (await mesh.coordinator.http.get(f"/internal/dashboard/episodes/{compared['id']}")).json()["judgement"]
    assert [mark["score"] for mark in shown["marks"]] == [9, 2, 9, 2]

    async def cache_is_gone():
        return not list(mesh.home.glob("artifacts/runs/*/cache"))

    await until(cache_is_gone)


async def test_a_file_without_answers_needs_a_judge_and_just_works_with_one(mesh, judge):
    Path("asks.csv").write_text("question\n" + "".join(f"Fetch the key {number}.\n" for number in range(40)))
    flags = ["train", "--tasks", "asks.csv", "--base-model", "tiny", "--publish", "none", "--max-new-tokens", 4]
    assert "--judge" in (await mesh.command(*flags)).stderr

    done = await mesh.command(*flags, "--steps", 2, "--judge", "critic", "--rubric", "Any.")
    assert done.returncode == 0, done.stderr
    assert "Judged win rate" in done.stdout
    assert "Success rate" not in done.stdout

    await mesh.train("unjudged", environment="asks")
    assert "Give a judge and a rubric" in (await ended(mesh, "unjudged"))["error_message"]


async def test_as_one_part_it_leaves_the_gate_to_the_environment_and_in_an_evaluation_it_rates(mesh, judge):
    await mesh.train("part", steps=2, reward_weights={"judge": 0.5}, validate_every=0, metric="success_rate", **JUDGED)
    assert (await ended(mesh, "part"))["metric"] == "success_rate"
    for row in await exported(mesh, "part", split="train"):
        parts = row["reward_parts"]
        assert row["reward"] == pytest.approx(parts["task_success"] + 0.5 * parts["judge"])
    assert len(judge.requests) <= 8, "no test episode is judged"

    await mesh.train("open", steps=1, reward_weights={"judge": 0.5}, **JUDGED)
    assert (await ended(mesh, "open"))["metric"] == "success_rate"
    assert all("judge" in row["reward_parts"] for row in await exported(mesh, "open", split="test"))

    judge.requests.clear()
    await mesh.train("rated", algorithm="baseline", steps=None, **JUDGED)
    status = await ended(mesh, "rated")
    scores = [row["metadata"]["judge"]["score"] for row in await exported(mesh, "rated")]
    assert (status["metric"], status["score"]) == ("mean_reward", pytest.approx(sum(scores) / 160))
    assert {len(episodes_shown(request)) for request in judge.requests} == {1}


async def test_training_stops_while_the_budget_still_pays_for_the_test(mesh, judge):
    await mesh.train("thrifty", steps=50, validate_every=0, judge_budget=65 * TOKENS, **JUDGED)
    status = await ended(mesh, "thrifty")
    assert status["status"] == "completed"
    assert 1 < status["current_epoch"] < 10
    assert status["result"]["fitness_metrics"]["judge_tokens"] <= 65 * TOKENS
    assert any("judge_budget" in warning for warning in status["warnings"])


async def test_a_test_that_the_judge_fails_on_gives_no_score(mesh, judge):
    def is_tested(body):
        return any(f"Bring the {thing}." in body["messages"][-1]["content"] for thing in _THINGS["test"].split())

    working = judge.script
    judge.script = lambda body: REFUSAL if is_tested(body) else working(body)
    await mesh.train("unjudged", steps=6, validate_every=0, **JUDGED)

    async def is_retried():
        return (await mesh.status("unjudged"))["attempt"] > 1

    await until(is_retried, timeout=60)
    assert (await mesh.status("unjudged"))["score"] is None
    judge.script = working
    assert (await ended(mesh, "unjudged"))["status"] == "completed"


async def test_an_agent_without_rewards_imitates_a_teacher_and_is_then_judged(mesh, runners, judge, tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/guide.py").write_text("def teach(messages, task):\n    return 'find key'\n")
    await mesh.stop("worker")
    await mesh.start("worker", EVOMESH_PLUGINS=tmp_path / "plugins")

    def agent(task, context):
        body = {"model": "any", "messages": [{"role": "user", "content": f"Bring the key {task}."}]}
        headers = {"Authorization": f"Bearer {context.api_key}"}
        httpx2.post(f"{context.base_url}/chat/completions", json=body, headers=headers, trust_env=False)

    await runners.start(agent, tasks=range(40), max_new_tokens=3)
    settings = {"teacher": "guide", "warm_start": 2, "epochs": 1, "steps": 1, "batch_size": 2, "group_size": 2}
    await mesh.train("both", environment="mine", learning_rate=1e-2, **settings, **JUDGED)
    status = await ended(mesh, "both")
    assert (status["error_message"], status["metric"], status["task_success_rate"]) == (None, "win_rate", None)
    assert status["result"]["fitness_metrics"]["teacher_score"] > 0.8
    assert status["score"] > 0.8
    assert not any("no reward" in warning for warning in status["warnings"])


async def test_a_judged_agent_is_checked_challenged_and_evolved(mesh, outsider):
    await mesh.start("controller", "publisher")
    training = JUDGED | {"eval_tasks": 16, "learning_rate": 2e-3}
    await order(mesh, "agents/watch", environment="fetch", base_model="tiny", every=3600, training=training)
    await mesh.train("first", steps=6, **JUDGED)
    await decided(mesh, "gate_passed", "first")
    check = next(job for job in await mesh.jobs() if job["run_id"].startswith("check-"))
    check = await ended(mesh, check["run_id"])
    assert (check["status"], check["metric"]) == ("completed", "mean_reward")

    await mesh.train("stranger", steps=1, **JUDGED)
    assert "its own start" in (await decided(mesh, "not_judged", "stranger"))["explanation"]

    population = {"population_size": 2, "budget": 12_000, "validation_tasks": 4, "training": training}
    await outsider.send("evolution.requested", {"environment": "fetch", "base_model": "tiny"} | population)
    evolved = await outsider.wait("evolution.completed", timeout=120)
    assert (evolved["status"], evolved["metric"]) == ("completed", "mean_reward"), evolved
    assert evolved["best_fitness"] == pytest.approx(0.9)
    assert evolved["generations"] >= 3


async def test_the_dashboard_shows_the_win_rate_and_the_judges_reasons_as_text(mesh):
    await mesh.start("controller", "publisher")
    await mesh.train("judged", steps=3, eval_tasks=4, validate_every=2, **JUDGED)
    await ended(mesh, "judged")
    ranked = next(row for row in await exported(mesh, "judged", split="train") if "judge" in row["metadata"])
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/runs/judged")
        for words in ("Judged win rate", "Judged by critic", "Judge's score"):
            await shows(page.locator("main"), words)
        await page.goto(f"/#/episodes/{ranked['id']}")
        await shows(page.locator("main"), ranked["metadata"]["judge"]["reason"])
