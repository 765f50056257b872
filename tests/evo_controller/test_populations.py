"""Population-based training in a real mesh, with a tiny model."""

import json
from pathlib import Path

import pytest

from evomesh.infra.storage.artifacts import Artifacts
from tests.support.agents import decided, listed, order, report
from tests.support.broker import until
from tests.support.episodes import folder

SMALL = {"environment": "fetch", "base_model": "tiny", "population_id": "pop", "population_size": 3, "interval": 2}
SMALL |= {"generations": 2, "validation_tasks": 16, "target": 2, "seed": 0, "training": {"eval_tasks": 32}}
WEIGHTS = "adapter_model.safetensors"
# A game of chance, which no training changes: each model is right on half of the tasks, and on which is luck.
COIN = """
import hashlib
from evomesh import Environment, Feedback

class Coin(Environment):
    max_new_tokens = 4

    def tasks(self):
        return range(3000)

    def reset(self, task):
        self.luck = f"{task}/{Coin.loaded}"
        return "Bring the key."

    def step(self, reply):
        return Feedback(reward=hashlib.sha256(self.luck.encode()).digest()[0] % 2, done=True)

Coin.loaded = len(open("loads", "r").read())
open("loads", "a").write(".")
"""


@pytest.fixture
async def mesh(mesh, novice, tmp_path):
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "EVOMESH_PLUGINS": tmp_path}
    await mesh.start("controller", "coordinator", "publisher")
    return mesh


async def lineage(mesh, name="pop"):
    return (await mesh.coordinator.http.get(f"/agentgym/populations/{name}/lineage")).json()["members"]


async def tasks_of(mesh, run_id, split):
    rows = await mesh.coordinator.http.get("/agentgym/trajectories/export", params={"run_id": run_id, "split": split})
    return {json.loads(row)["task_id"] for row in rows.text.splitlines()}


def checkpoints(mesh):
    return list(mesh.home.glob("artifacts/runs/*/*/checkpoint-*"))


async def test_weak_members_continue_from_strong_ones_and_the_winner_alone_is_published(mesh, outsider):
    await mesh.start("worker")
    await outsider.send("evolution.requested", SMALL | {"genes": {"learning_rate": [4e-6, 4e-3]}, "generations": 3})
    ended = await outsider.wait("evolution.completed")
    members = await lineage(mesh)
    by_id = {member["run_id"]: member for member in members}
    assert ended["status"] == "completed"
    assert ended["generations"] == 3
    assert ended["promoted"] is True
    assert len(members) == 9
    strongest = max(members[:3], key=lambda member: member["genes"]["learning_rate"])
    children = [member for member in members[3:6] if member["parent"] == strongest["run_id"]]
    assert sorted(member["genes"] == strongest["genes"] for member in children) == [False, True]
    assert all(by_id[member["parent"]]["generation"] == member["generation"] - 1 for member in members[3:])
    assert [event["generation"] for event in outsider.events("evolution.generation")] == [1, 2, 3]

    validation = [await tasks_of(mesh, member["run_id"], "validation") for member in (members[0], members[-1])]
    assert validation[0] == validation[1]
    assert not validation[0] & await tasks_of(mesh, "pop-winner", "test")
    published = await outsider.wait("model.published")
    assert [event["training_run_id"] for event in outsider.events("model.published")] == ["pop-winner"]
    assert published["gate"]["tasks"] == 32
    assert published["gate"]["baseline"] < 0.2
    assert published["gate"]["trained"] > 0.8
    assert published["gate"]["trained"] == ended["task_success_rate"]

    best = (await listed(mesh, "populations"))[0]["best_run"]
    card = (folder(published["model_url"]) / "README.md").read_text()
    ancestor = by_id[best]
    while ancestor:
        assert f"| `{ancestor['run_id']}` |" in card
        assert f"{ancestor['genes']['learning_rate']:.3g}" in card
        ancestor = by_id[ancestor["parent"]] if ancestor["parent"] else None
    await until(lambda: len(checkpoints(mesh)) == 1)
    champion = folder((await outsider.wait("champion.changed"))["model_url"])
    assert (checkpoints(mesh)[0] / WEIGHTS).read_bytes() == (champion / WEIGHTS).read_bytes()

    # The next population starts from that champion, which stays its baseline and its KL reference.
    flags = "--base-model tiny --population-size 1 --interval 1 --generations 2 --target 2 --kl-coef 0.1 --json"
    done = await mesh.command("evolve", "fetch", "--eval-tasks", "32", *flags.split())
    second = json.loads(done.stdout)
    assert second["from_run"] == "pop-winner"
    assert second["result"]["promoted"] is False
    assert done.returncode == 0
    assert second["result"]["baseline_success_rate"] == ended["task_success_rate"]
    kl = [
        (await mesh.status(member["run_id"]))["metrics"]["kl"]
        for member in await lineage(mesh, second["population_id"])
    ]
    assert kl[0] == 0
    assert kl[1] > 1e-9


async def test_intervals_without_a_mutation_equal_one_unbroken_run(mesh, outsider):
    await mesh.start("worker")
    await mesh.train("whole", steps=4, kl_coef=0.1)
    await mesh.train("half", steps=2, kl_coef=0.1)
    await outsider.wait("train.completed", "half")
    await mesh.train("rest", steps=2, kl_coef=0.1, resume_run="half")
    ends = [await outsider.wait("train.completed", name) for name in ("whole", "rest")]
    assert len({Artifacts(mesh.home).read(f"{end['model_key']}/{WEIGHTS}") for end in ends}) == 1
    whole, rest = (end["fitness_metrics"] for end in ends)
    half = (await mesh.status("half"))["result"]["fitness_metrics"]
    assert whole == rest | {name: half[name] + rest[name] for name in ("computed_tokens", "training_tokens")}


async def test_of_eight_equal_members_the_published_score_comes_from_fresh_tasks(mesh, outsider):
    Path("coin.py").write_text(COIN)
    Path("loads").touch()
    await mesh.start("worker")
    sizes = {"population_size": 8, "interval": 1, "generations": 1, "training": {"eval_tasks": 400, "batch_size": 1}}
    await order(mesh, "populations", **SMALL | sizes | {"environment": "coin"})
    ended = await outsider.wait("evolution.completed")
    published = await outsider.wait("model.published")
    assert ended["best_fitness"] > 0.6
    assert published["gate"]["trained"] == ended["task_success_rate"] == pytest.approx(0.5, abs=0.06)
    assert ended["promoted"] is False
    assert "model_url" not in published
    assert await listed(mesh, "champions") == []


async def test_a_member_without_a_finished_checkpoint_is_no_parent_and_stalls_nobody(mesh, outsider):
    await order(mesh, "populations", **SMALL | {"genes": {"learning_rate": [4e-6, 4e-3]}})
    await outsider.wait("train.requested", count=3)
    await until(lambda: has_runs(mesh, 3))
    best = max(await lineage(mesh), key=lambda member: member["genes"]["learning_rate"])
    await mesh.coordinator.http.post(f"/agentgym/train/cancel/{best['run_id']}")
    await mesh.start("worker")
    await outsider.wait("evolution.generation")
    await mesh.stop("worker")

    # The clean-up runs while the children wait, and must spare what they need.
    children = (await lineage(mesh))[3:]
    assert len(children) == 3
    assert best["run_id"] not in {member["parent"] for member in children}
    await until(lambda: has_runs(mesh, 6))
    parents = sorted({member["parent"] for member in children})
    await outsider.client.request("evomesh.rpc.coordinator.release", json.dumps({"run_ids": parents}).encode())
    await mesh.start("worker")
    second = await outsider.wait("evolution.generation", count=2)
    assert [member["status"] for member in second["members"]] == ["completed"] * 3


async def has_runs(mesh, count):
    return len(await mesh.jobs()) == count


async def test_a_controller_that_is_stopped_in_a_generation_goes_on_and_ignores_a_stale_result(mesh, outsider):
    await mesh.start("worker")
    await order(mesh, "populations", **SMALL | {"population_id": "calm", "environment": "fetch", "base_model": "tiny"})
    await outsider.wait("evolution.completed")
    if await listed(mesh, "champions"):
        await order(mesh, "champions/rollback", environment="fetch", to_base=True)

    await order(mesh, "populations", **SMALL)
    await outsider.wait("train.completed", "pop-g1-m1")
    await mesh.stop("controller")
    await outsider.wait("train.completed", "pop-g1-m3")
    await mesh.start("controller")
    await outsider.wait("train.started", "pop-g2-m1")
    await mesh.stop("controller")
    for stale in ("pop-g1-m2", "pop-g2-m3"):
        await outsider.send("train.completed", {"training_run_id": stale, "fitness_metrics": {"task_success_rate": 9}})
    await outsider.send("evolution.requested", SMALL)
    await mesh.start("controller")
    await outsider.wait("evolution.completed", count=2)
    assert json.dumps(await lineage(mesh)).replace("pop-", "calm-") == json.dumps(await lineage(mesh, "calm"))
    assert len(await listed(mesh, "populations")) == 2
    assert len(await mesh.jobs()) == 2 * 7


async def test_cancelling_stops_every_member_and_a_population_is_the_agents_run_in_flight(mesh, outsider):
    await mesh.start("worker")
    await order(mesh, "populations", **SMALL | {"interval": 5000})
    waiting = await order(mesh, "populations", **SMALL | {"population_id": "next", "population_size": 1, "target": 0})
    await outsider.wait("train.progress")
    await report(outsider, [0.5] * 5, base_model="tiny")
    assert (await decided(mesh, "in_flight"))["explanation"].endswith("pop is in flight.")
    assert waiting["status"] == "pending"
    assert len(await mesh.jobs()) == 3

    done = await mesh.command("cancel", "pop")
    assert done.stdout == "Population pop is cancelled.\n", done.stderr
    await outsider.wait("evolution.completed", count=2)
    ended = outsider.events("evolution.completed")
    assert [(event["population_id"], event["status"], event["generations"]) for event in ended] == [
        ("pop", "cancelled", 1),
        ("next", "completed", 1),
    ]
    assert [member["status"] for member in await lineage(mesh)] == ["cancelled"] * 3
    await until(lambda: len(checkpoints(mesh)) == 1)


async def test_a_cancelled_population_keeps_its_best_and_the_next_has_other_genes(mesh, outsider):
    unseeded = {key: value for key, value in SMALL.items() if key != "seed"} | {"interval": 20}
    await mesh.start("worker")
    await order(mesh, "populations", **unseeded)
    await outsider.wait("train.started", "pop-g1-m2")
    await mesh.stop("worker")
    await until(lambda: first_member_has_fitness(mesh))
    assert (await order(mesh, "populations/pop/cancel"))["best_run"] == "pop-g1-m1"
    await until(lambda: len(checkpoints(mesh)) == 1)
    await mesh.train("saved", resume_run="pop-g1-m1", steps=0)
    await order(mesh, "populations", **unseeded | {"population_id": "next"})
    await mesh.start("worker")
    assert (await outsider.wait("model.published", "saved"))["gate"]["passed"]
    assert (await until(lambda: lineage(mesh, "next")))[0]["genes"] != (await lineage(mesh))[0]["genes"]


async def first_member_has_fitness(mesh):
    return (await lineage(mesh))[0]["fitness"] is not None


async def test_faults_inflate_no_fitness(mesh, outsider):
    wins_or_crashes = "assert int(self.luck.split('/')[0]) % 4 == 0\n        return Feedback(reward=1 or "
    Path("coin.py").write_text(COIN.replace("return Feedback(reward=", wins_or_crashes))
    Path("loads").touch()
    await mesh.start("worker")
    await order(mesh, "agents/watch", environment="coin", base_model="tiny")
    assert 0 < (await until(lambda: listed(mesh, "fitness")))[0]["fitness"] < 0.6
    fields = {"environment": "coin", "population_size": 1, "interval": 1, "training": {"batch_size": 32}}
    await order(mesh, "populations", **SMALL | fields)
    assert 0 < (await outsider.wait("evolution.generation"))["best_fitness"] < 0.6


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ({"environment": "chess"}, "failed", "Every member failed. There is no environment named 'chess'"),
        ({"budget_steps": 5, "generations": 9}, "completed", "Its budget of steps is spent."),
        ({"patience": 1, "generations": 9, "genes": {"learning_rate": [1e-9, 1e-9]}}, "completed", "had no new best"),
    ],
    ids=range(3),
)
async def test_a_population_stops_early(mesh, outsider, fields, status, reason):
    await mesh.start("worker")
    await order(mesh, "populations", **SMALL | {"population_size": 2, "interval": 1} | fields)
    ended = await outsider.wait("evolution.completed")
    assert ended["status"] == status
    assert reason in ended["reason"]
    assert ended["generations"] == (2 if status == "completed" else 1)


async def test_bad_requests_are_refused(mesh):
    async def answer(method, path, **body):
        response = await mesh.coordinator.http.request(method, f"/agentgym/{path}", json=body or None)
        return response.status_code, response.json().get("detail")

    assert await answer("POST", "populations", **SMALL | {"budget_steps": 5}) == (
        422,
        "budget_steps: one generation alone takes 6 steps",
    )
    assert await listed(mesh, "agents") == []
    assert await answer("POST", "populations", **SMALL) == await answer("POST", "populations", **SMALL) == (200, None)
    assert await answer("POST", "populations", **SMALL | {"seed": 1}) == (
        409,
        "population_id: pop exists with other settings (seed)",
    )
    assert (await answer("GET", "populations/no such"))[0] == (await answer("GET", "populations/no/lineage"))[0] == 404
    assert await answer("POST", "champions/rollback", environment="fetch") == (409, "fetch has no champion.")
    assert (await answer("POST", "agents/unwatch", environment="chess"))[0] == 404
    assert (await answer("GET", "decisions?limit=0"))[0] == 422
