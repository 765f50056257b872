"""`evolve` within a budget, in a real mesh, with a tiny model."""

import json
from itertools import product
from pathlib import Path

import pytest

from evomesh.infra.storage.artifacts import Artifacts
from tests.evo_controller.test_populations import WEIGHTS, lineage
from tests.support.agents import listed, order
from tests.support.browser import chromium, fits_a_phone, region, shows

FETCH = {"environment": "fetch", "base_model": "tiny", "budget": 20_000, "validation_tasks": 8, "target": 2, "seed": 0}
FETCH |= {"training": {"eval_tasks": 8}}
# Each run lists the tasks once, which tells the members apart.
MARKS = """
from pathlib import Path
from evomesh import Environment, Feedback

class Marks(Environment):
    max_new_tokens = 2

    def tasks(self):
        with Path("runs").open("a") as file:
            file.write("x")
        return list(range(20))

    def reset(self, task):
        return "go"

    def step(self, reply):
        return Feedback(reward=0.5 * (GRADED), done=True)
"""


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}}
    await mesh.start("controller", "coordinator", "publisher", "worker")
    return mesh


async def evolve(mesh, *flags):
    fixed = "--base-model tiny --population-id pop --eval-tasks 8 --save-schedule schedule.yaml --json"
    done = await mesh.command("evolve", *flags, *fixed.split())
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


async def check_schedule_trains_the_winner(mesh):
    done = await mesh.command("train", "--config", "schedule.yaml", "--json")
    assert done.returncode == 0, done.stderr
    results = [json.loads(done.stdout)["result"], (await mesh.status("pop-winner"))["result"]]
    assert len({Artifacts(mesh.home).read(f"{result['model_key']}/{WEIGHTS}") for result in results}) == 1


def write_tasks():
    things = ["apple", "bag", "ball", "basket", "bell", "belt"]
    rows = "".join(f"{' '.join(words)},take {words[0]}\n" for words in product(things, repeat=3))
    Path("tasks.csv").write_text("question,answer\n" + rows)


async def test_a_task_file_is_imitated_within_the_budget_and_its_schedule_trains_the_same_weights(mesh):
    write_tasks()
    population = await evolve(mesh, "--tasks", "tasks.csv", "--budget", 12_000, "--validation-tasks", 8)
    members = await lineage(mesh)
    assert population["config"]["training"]["algorithm"] == "sft"
    assert population["config"]["genes"] == {"learning_rate": [2.5e-4, 4e-3], "batch_size": [2, 32]}
    assert members[0]["genes"] == members[1]["genes"] == {"learning_rate": 1e-3, "batch_size": 8}
    assert members[-1]["solution_loss"] < members[0]["solution_loss"]
    assert population["tokens"] == population["result"]["tokens"] == sum(member["tokens"] for member in members)
    assert population["tokens"] == pytest.approx(12_000, rel=0.05)
    assert (await mesh.command("show", "pop", "--schedule")).stdout == Path("schedule.yaml").read_text()
    await check_schedule_trains_the_winner(mesh)

    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/populations/pop")
        await shows(page.locator("main"), f"{population['tokens']:,}", "of 12,000", "evomesh show pop --schedule")
        await shows(region(page, "Loss against compute"), "best so far")
        await shows(region(page, "Which settings mattered"), "learning rate", "batch size")
        assert await fits_a_phone(page)


async def test_a_warm_start_is_paid_for_once_before_rl_evolves(mesh):
    write_tasks()
    flags = "--tasks tasks.csv --budget 12000 --validation-tasks 4 --temperature 1.1 --max-new-tokens 4 --target 2"
    population = await evolve(mesh, *flags.split(), "--method", "random_search", "--population-size", 2)
    probe, warm, *others = await lineage(mesh)
    assert [member["parent"] for member in (probe, warm, *others)] == [None, None, warm["run_id"], warm["run_id"]]
    assert warm["tokens"] > 3000
    assert "temperature" not in warm["genes"]
    assert population["schedule"]["warm_start"] > 0
    await check_schedule_trains_the_winner(mesh)


async def test_the_member_that_only_shows_the_plan_is_never_the_winner(mesh):
    """Nothing is learnt at this rate, so no later member is fitter than the first."""
    write_tasks()
    flags = "--tasks tasks.csv --budget 6000 --validation-tasks 4 --temperature 1.1 --max-new-tokens 4 --target 0"
    population = await evolve(mesh, *flags.split(), "--learning-rate", 1e-9)
    assert population["best_run"] == "pop-g2-m1"
    await check_schedule_trains_the_winner(mesh)


async def test_rl_evolves_the_same_with_two_workers_and_a_controller_that_is_stopped(mesh, outsider):
    flags = "fetch --budget 20000 --validation-tasks 8 --target 2 --seed 0"
    population = await evolve(mesh, *flags.split())
    assert population["result"]["score"] > population["result"]["baseline_score"]
    await check_schedule_trains_the_winner(mesh)
    if await listed(mesh, "champions"):
        await order(mesh, "champions/rollback", environment="fetch", to_base=True)

    mesh.running["first worker"] = mesh.running.pop("worker")
    await mesh.start("worker")
    await order(mesh, "populations", **FETCH, population_id="again")
    for run_id in ("again-g1-m1", "again-g2-m2", "again-g3-m1"):
        await outsider.wait("train.started", run_id)
        await mesh.stop("controller")
        await outsider.wait("train.completed", run_id)
        await mesh.start("controller")
    await outsider.wait("evolution.completed", count=2)
    assert json.dumps(await lineage(mesh, "again")).replace("again-", "pop-") == json.dumps(await lineage(mesh))
    assert [event["population_id"] for event in outsider.events("evolution.completed")] == ["pop", "again"]


async def test_preferences_evolve_and_a_budget_for_one_update_ends_with_the_first_member(mesh, outsider):
    pairs = [{"prompt": f"go {number}", "chosen": "find", "rejected": "seek"} for number in range(60)]
    await mesh.coordinator.http.post("/agentgym/trajectories/import?run_id=pairs", json=pairs)
    request = FETCH | {"environment": "pairs", "training": {"max_new_tokens": 2}}
    await order(mesh, "populations", **request | {"budget": 6000, "population_id": "pop"})
    ended = await outsider.wait("evolution.completed")
    assert (ended["status"], ended["metric"]) == ("completed", "preference_accuracy")
    assert ended["generations"] >= 3

    await order(mesh, "populations", **FETCH | {"budget": 1})
    ended = await outsider.wait("evolution.completed", count=2)
    assert (ended["status"], ended["reason"], ended["generations"]) == ("completed", "Its budget is spent.", 1)


@pytest.mark.parametrize("algorithm", ["sft", "distill"])
async def test_a_population_learns_from_a_teacher(mesh, outsider, algorithm):
    await mesh.train("teacher", publish="none")
    await outsider.wait("train.completed", "teacher")
    training = {"algorithm": algorithm, "teacher": "teacher", "eval_tasks": 16, "learning_rate": 3e-3}
    await order(mesh, "populations", **FETCH | {"budget": 12_000, "population_id": "pop", "training": training})
    ended = await outsider.wait("evolution.completed")
    assert ended["status"] == "completed"
    assert 0.7 * 12_000 < ended["tokens"] < 1.1 * 12_000
    assert ended["task_success_rate"] > ended["baseline_success_rate"]


@pytest.mark.parametrize("first_is_graded", [True, False])
async def test_a_graded_reward_decides_the_metric_whichever_member_ends_first(mesh, outsider, first_is_graded):
    Path("plugins").mkdir()
    Path("plugins/marks.py").write_text(
        MARKS.replace("GRADED", f"(Path('runs').read_text() == 'x') == {first_is_graded}")
    )
    await mesh.stop("worker")
    await mesh.start("worker", EVOMESH_PLUGINS=Path("plugins"))
    request = {
        "environment": "marks",
        "base_model": "tiny",
        "population_id": "pop",
        "population_size": 2,
        "interval": 1,
    }
    await order(mesh, "populations", **request, generations=1, validation_tasks=2, training={"eval_tasks": 2})
    generation = await outsider.wait("evolution.generation")
    assert [member["fitness"] for member in generation["members"]] == ([0.5, 0] if first_is_graded else [0, 0.5])
    assert (await outsider.wait("evolution.completed"))["metric"] == "mean_reward"
