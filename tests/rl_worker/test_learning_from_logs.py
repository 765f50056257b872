"""Runs whose environment is an import: imitation, DPO and KTO, each with its own gate."""

import shutil
from itertools import product

import pytest

from evomesh.envs.fetch import _ROOMS, _THINGS
from evomesh.train import demonstrations
from tests.support.episodes import chat, upload
from tests.support.judges import judging
from tests.support.runners import ended, exported, model_server

THINGS = _THINGS["train"].split()
ROOMS = _ROOMS["train"].split()
ASKS = [(f"{thing} {room}", thing) for thing, room in product(THINGS[:10], ROOMS[:8])]
DERIVED = {"environment": "prod", "steps": None, "learning_rate": None, "eval_tasks": None, "epochs": 2}
DERIVED |= {"max_new_tokens": 4}
PAIRS = [{"prompt": ask, "chosen": f"find {thing}", "rejected": f"seek {thing}"} for ask, thing in ASKS]
RATINGS = [
    chat(ask, f"{'find' if number % 3 else 'seek'} {thing}", label=bool(number % 3))
    for number, (ask, thing) in enumerate(ASKS)
]
CHATS = [chat(ask, f"find {thing}") for ask, thing in ASKS]


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "EVOMESH_PUBLISH_TO": "local"}
    await mesh.start("coordinator", "worker")
    return mesh


@pytest.mark.parametrize(
    ("rows", "algorithm", "metric"),
    [(PAIRS, "dpo", "preference_accuracy"), (RATINGS, "kto", "preference_accuracy"), (CHATS, "sft", "loss")],
    ids=["pairs", "ratings", "chats"],
)
async def test_an_import_gets_the_algorithm_that_suits_it_and_passes_its_gate(mesh, outsider, rows, algorithm, metric):
    await mesh.start("publisher")
    await upload(mesh, rows, run_id="prod")
    listed = (await mesh.coordinator.http.get("/agentgym/environments")).json()["environments"]
    assert listed[-1]["name"] == "prod"
    plan = await mesh.coordinator.http.post("/agentgym/train/plan", json={"environment": "prod", "base_model": "tiny"})
    assert plan.json()["settings"]["algorithm"] == algorithm

    await mesh.train("student", **DERIVED)
    status = await ended(mesh, "student")
    assert (status["error_message"], status["config"]["algorithm"], status["metric"]) == (None, algorithm, metric)
    assert status["task_success_rate"] is None
    await outsider.wait("model.published", "student")
    gate = (await mesh.status("student"))["publication"]["event"]["gate"]
    assert gate["passed"], gate["reason"]
    assert (gate["baseline"], gate["trained"]) == pytest.approx((status["baseline_score"], status["score"]))
    (card,) = mesh.home.glob("**/models/**/README.md")
    assert "the episodes of `prod`" in card.read_text()


async def test_a_judge_gates_imitation_of_an_import(mesh):
    with model_server(judging(lambda replies: 9 * replies[0].startswith("find"))) as judge:
        await mesh.stop("worker")
        await mesh.start("worker", EVOMESH_MODEL_SERVERS={"critic": {"url": judge.url}})
        await upload(mesh, CHATS, run_id="prod")
        await mesh.train("student", judge="critic", rubric="Any.", **DERIVED | {"learning_rate": 1e-2})
        status = await ended(mesh, "student")
    assert (status["config"]["algorithm"], status["metric"]) == ("sft", "win_rate")
    assert status["score"] > 0.8


async def test_a_warm_start_on_an_import_imitates_no_bad_reply(mesh, monkeypatch):
    imitated = set()
    turns_to_imitate = demonstrations.turns_to_imitate

    def spy(policy, episode):
        imitated.add(episode.final_output.split()[0])
        return turns_to_imitate(policy, episode)

    monkeypatch.setattr(demonstrations, "turns_to_imitate", spy)
    with model_server(judging(lambda replies: 5)) as judge:
        await mesh.stop("worker")
        await mesh.start("worker", EVOMESH_MODEL_SERVERS={"critic": {"url": judge.url}})
        await upload(mesh, PAIRS[:40] + RATINGS[40:], run_id="prod")
        await mesh.train(
            "student", judge="critic", rubric="Any.", **DERIVED | {"warm_start": 2, "steps": 1, "epochs": 1}
        )
        assert (await ended(mesh, "student"))["status"] == "completed"
    assert imitated == {"find"}


async def test_rows_that_the_model_cannot_read_are_left_out_of_the_test(mesh, novice, tmp_path):
    strict = shutil.copytree(novice, tmp_path / "strict")
    template = strict / "chat_template.jinja"
    refusal = "{% if messages[1:] and messages[1].role == 'user' %}{{ raise_exception('Alternate.') }}{% endif %}"
    template.write_text(refusal + template.read_text())
    await mesh.stop("worker")
    await mesh.start("worker", EVOMESH_MODEL_ALIASES={"tiny": strict})
    twice = chat("go", "find", split="test")
    twice["messages"].insert(0, {"role": "user", "content": "take"})
    tested = [row | {"split": "test"} for row in CHATS[:8]]
    await upload(mesh, [*CHATS[8:], *tested, twice, chat("", "find", split="test")], run_id="prod")
    await mesh.train("student", **DERIVED)
    status = await ended(mesh, "student")
    assert status["score"] < status["baseline_score"]
    assert any("refuses some held-out episodes" in warning for warning in status["warnings"])


async def test_dpo_on_another_runs_episodes_raises_the_success_rate(mesh):
    await mesh.train("explorer", steps=2, learning_rate=1e-9, batch_size=16)
    await ended(mesh, "explorer")
    await mesh.train("student", algorithm="dpo", trajectories_from="explorer", steps=8)
    status = await ended(mesh, "student")
    assert status["baseline_score"] < 0.2 < 0.8 < status["score"]


async def test_what_an_ancestor_trained_on_stays_out_of_the_test_of_an_import(mesh):
    await upload(mesh, CHATS, run_id="prod")
    await mesh.train("parent", **DERIVED | {"epochs": 0.2})
    await ended(mesh, "parent")
    held_out_before = {row["task"]["prompt"][-1]["content"] for row in await exported(mesh, "parent", split="test")}

    again = [chat(ask.upper(), "go", split="test") for ask, _ in ASKS] + [chat(f"go {room}", "go") for room in ROOMS]
    await upload(mesh, again, run_id="later")
    await mesh.train("child", from_run="parent", **DERIVED | {"environment": "later"})
    status = await ended(mesh, "child")
    tested = {row["task"]["prompt"][-1]["content"].lower() for row in await exported(mesh, "child", split="test")}
    assert held_out_before <= tested
    assert len(tested) < len(ASKS) / 2
    assert any("an ancestor of this run trained on" in warning for warning in status["warnings"])


async def test_an_import_that_lacks_what_the_algorithm_needs_says_so_and_never_hides_an_environment(mesh):
    await upload(mesh, CHATS, run_id="prod")
    await upload(mesh, PAIRS, run_id="fetch")
    requests = {
        "the import has no pair of a better and a worse reply": {"algorithm": "dpo", "metric": "loss"},
        "grpo needs rewards": {"algorithm": "grpo"},
        "Name an import as the environment": {"algorithm": "kto", "environment": "fetch", "epochs": None},
    }
    for number, (message, fields) in enumerate(requests.items()):
        await mesh.train(f"run-{number}", **DERIVED | fields)
        assert message in (await ended(mesh, f"run-{number}"))["error_message"]
