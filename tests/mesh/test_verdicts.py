"""Scores and verdicts through a real mesh: errors, each metric, and what a comparison must hold equal."""

import asyncio
import json
import re
import textwrap
from datetime import timedelta
from pathlib import Path
from random import Random
from urllib.error import HTTPError

import pytest
from huggingface_hub import ModelCard
from openai import OpenAI

from evomesh.core.errors import Invalid, Unavailable
from evomesh.data.task_files.ancestors import without_trained
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.envs.causes import cause_of
from evomesh.rollout.failures import give_lowest_reward
from evomesh.rollout.transcript import Transcript
from tests.support.agents import decided, listed, order, report
from tests.support.broker import until
from tests.support.episodes import folder
from tests.support.runners import exported, whole_run
from tests.support.toys import Scripted, Watched, piece_model

THINGS = "apple bag ball basket bell belt blanket book boot bottle bowl box".split()  # noqa: SIM905
PAIRS = [(one, other) for one in THINGS for other in THINGS]
FREE_TEXT = "prompt,answer\n" + "".join(
    f"Bring the {a} {b},go cave take the {b} go hut take the {a}\n" for a, b in PAIRS
)
IMITATION = {"base_model": "tiny", "algorithm": "sft", "steps": 30, "batch_size": 8, "learning_rate": 0.01}
ROOMS = """
from pathlib import Path
from evomesh import Environment, Feedback

class Rooms(Environment):
    max_new_tokens = 3

    def tasks(self):
        return {"train": list(range(64, 164)), "test": list(range(64))}

    def reset(self, task):
        self.task = task
        return "rope"

    def solution(self, task):
        return ["cave"]

    def step(self, reply):
        has_learnt = reply.strip() == "cave"
"""


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "EVOMESH_PLUGINS": "."}
    return mesh


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    piece_model(made := tmp_path_factory.mktemp("toy"))
    return made


async def taught(mesh, outsider, step):
    """Publishes a run after which the model says `cave`. `step` is the rest of the environment's method."""
    Path("rooms.py").write_text(ROOMS + textwrap.indent(textwrap.dedent(step), " " * 8))
    await mesh.start("coordinator", "worker", "publisher")
    status = await whole_run(mesh, "run", environment="rooms", eval_tasks=64, **IMITATION)
    assert status["status"] == "completed", status["error_message"]
    return status, await outsider.wait("model.published")


def errands(answer="go cave", template="Bring the {}, {}.", split=None):
    rows = [{"prompt": template.format(*pair), "answer": answer} for pair in PAIRS]
    rows = [row | {"split": split(number)} for number, row in enumerate(rows)] if split else rows
    return "".join(json.dumps(row) + "\n" for row in rows)


async def upload(mesh, text):
    return (await mesh.coordinator.http.put("/agentgym/tasks/mine", content=text)).raise_for_status().json()


def raising(*errors):
    """A step that raises each of them in turn, and then succeeds."""
    left = list(errors)

    async def step():
        if left:
            raise left.pop(0)
        return 1

    return step


async def test_a_model_whose_replies_raise_on_most_tasks_has_failed_them(mesh, outsider):
    step = """
        if has_learnt and self.task < 50:
            raise KeyError(reply)
        return Feedback(reward=has_learnt or self.task < 50, done=True)
    """
    status, published = await taught(mesh, outsider, step)
    gate = published["gate"]
    assert (gate["baseline"], gate["trained"], gate["tasks"], gate["passed"]) == (50 / 64, 14 / 64, 64, False)
    assert (status["score"], status["result"]["fitness_metrics"]["eval_errors"]) == (14 / 64, 50)
    assert ("model_url" in published, "KeyError" in status["warnings"][-1]) == (False, True)


@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "reinforce++", "ppo"])
@pytest.mark.parametrize("others", [[0], [-1, -1]], ids=["all have 0", "each turn costs"])
def test_training_pushes_away_from_the_reply_that_raises(toy, algorithm, others):
    trainer = Watched(toy, Scripted(others, [raising(KeyError())]), batch_size=1, group_size=2, algorithm=algorithm)
    finished, raised = trainer.credits(trainer.step(1)[0])
    assert raised[0] < min(0, finished[0])


def test_an_outage_in_a_test_is_retried_and_then_fails_the_whole_test(toy):
    def tested(*errors):
        scripts = [[1]] * 3 + [[raising(*errors)]] * 3
        return Watched(toy, Scripted(*scripts), eval_tasks=4).context.evaluate()

    assert [rollout.reward for rollout in tested(ConnectionError(), ConnectionError())] == [1] * 4
    with pytest.raises(Unavailable, match="The test is not complete: 1 of 4"):
        tested(*[ConnectionError()] * 3)


def test_an_error_of_an_unknown_kind_that_passes_lowers_no_score(toy):
    scripts = [[1]] * 3 + [[raising(RuntimeError("The judge is down."))]] * 3
    assert [rollout.reward for rollout in Watched(toy, Scripted(*scripts), eval_tasks=4).context.evaluate()] == [1] * 4


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (KeyError("jump"), "reply"),
        (type("NetworkXException", (Exception,), {})(), "reply"),
        (type("ConnectFourError", (Exception,), {})(), "reply"),
        (type("APIConnectionError", (Exception,), {})(), "unclear"),
        (TimeoutError(), "unclear"),
        (HTTPError("", 500, "", {}, None), "unclear"),
        (HTTPError("", 503, "", {}, None), "outage"),
        (ConnectionResetError(), "outage"),
    ],
)
def test_the_cause_of_an_error(error, cause):
    assert cause_of(error) == cause


def test_no_answer_is_no_better_than_a_wrong_one_where_that_costs():
    wrong = Transcript("any", None, turn_rewards=[-1])
    cut_off = Transcript("any", None, turn_rewards=[0], ending="unfinished")
    stalled = Transcript("any", None, turn_rewards=[0], metadata={"failed_at_limit": True})
    give_lowest_reward([wrong, cut_off, stalled], lowest=-1)
    assert [episode.reward for episode in (wrong, cut_off, stalled)] == [-1] * 3


async def test_a_run_keeps_the_mean_reward_when_its_first_success_comes_late(mesh, outsider):
    step = "return Feedback(reward=9, success=True) if has_learnt else Feedback(reward=3, done=True)"
    gate = (await taught(mesh, outsider, step))[1]["gate"]
    assert (gate["metric"], gate["baseline"], gate["trained"], gate["passed"]) == ("mean_reward", 3, 9, True)


async def test_graded_rewards_with_a_champion_a_target_and_an_export(mesh, outsider):
    await mesh.start("controller")
    await report(outsider, [3] * 5, environment="other")
    assert "has no target" in (await decided(mesh, "fitness_plateau"))["explanation"]
    await report(outsider, [0], environment="rooms", base_model="tiny")
    await taught(mesh, outsider, "return Feedback(reward=9 if has_learnt else 2 * (self.task % 2), done=True)")
    assert (await outsider.wait("champion.changed"))["gate"]["metric"] == "mean_reward"
    assert len(await exported(mesh, "run", form="sft", split="test")) == 32 + 64
    own_reward = {"reward_weights": {"task_success": -1}, "steps": 1}
    await whole_run(mesh, "rival", environment="rooms", **IMITATION | own_reward)
    assert "weighs the rewards otherwise" in (await decided(mesh, "not_judged", "rival"))["explanation"]


async def test_a_watched_file_of_free_text_is_retrained_by_imitation(mesh, outsider):
    await mesh.start("coordinator", "worker", "publisher", "controller", AGENTGYM_PLATEAU_WINDOW=2)
    await upload(mesh, FREE_TEXT)
    await order(mesh, "agents/watch", environment="mine", base_model="tiny", every=0.1)
    changed = await outsider.wait("champion.changed")
    config = (await mesh.status(changed["training_run_id"]))["config"]
    assert (changed["gate"]["metric"], config["algorithm"]) == ("loss", "sft")


async def test_free_text_cannot_evolve(mesh, outsider):
    await mesh.start("coordinator", "worker", "controller")
    await upload(mesh, FREE_TEXT)
    small = {"population_size": 1, "interval": 1, "generations": 1, "validation_tasks": 4}
    await outsider.send("evolution.requested", {"environment": "mine", "base_model": "tiny"} | small)
    ended = await outsider.wait("evolution.completed")
    assert ended["status"] == "failed"
    assert "no reward" in ended["reason"]


@pytest.mark.parametrize(("low", "high", "has_success_rate"), [(0.3, 0.9, True), (3, 9, False)])
async def test_graded_rewards_are_judged_by_their_mean(mesh, outsider, low, high, has_success_rate):
    status, published = await taught(
        mesh, outsider, f"return Feedback(reward={high} if has_learnt else {low}, done=True)"
    )
    gate = published["gate"]
    assert (gate["metric"], gate["passed"], status["metric"]) == ("mean_reward", True, "mean_reward")
    assert (gate["baseline"], gate["trained"], gate["effect"]) == pytest.approx((low, high, high - low))
    assert (status["task_success_rate"] is not None) == has_success_rate
    assert (await outsider.wait("train.completed"))["metric"] == "mean_reward"
    (result,) = ModelCard.load(folder(published["model_url"]) / "README.md").data.eval_results
    assert (result.metric_type, result.metric_value) == ("mean_reward", gate["trained"])
    shown = (await mesh.command("show", "run")).stdout
    assert (f"{low} before, {high} after" in shown, "Success" in shown) == (True, False)


async def test_free_text_is_judged_by_its_held_out_loss(mesh, outsider):
    await mesh.start("coordinator", "worker", "publisher")
    await upload(mesh, FREE_TEXT)
    status = await whole_run(mesh, "run", environment="mine", base_model="tiny", learning_rate=0.01)
    published = await outsider.wait("model.published")
    gate = published["gate"]
    assert (gate["metric"], gate["passed"], gate["trained"] < 0.7 * gate["baseline"]) == ("loss", True, True)
    assert (status["score"], status["task_success_rate"]) == (pytest.approx(gate["trained"]), None)
    assert "The held-out loss went from" in (folder(published["model_url"]) / "README.md").read_text()


async def test_the_champion_meets_the_challengers_version_of_a_file(mesh, outsider):
    await mesh.start("coordinator", "worker", "publisher", "controller")
    await report(outsider, [0.3], environment="mine", base_model="tiny")
    await upload(mesh, errands())
    await whole_run(mesh, "champion", environment="mine", **IMITATION)
    await outsider.wait("champion.changed")
    await mesh.stop("worker")
    await mesh.train("challenger", environment="mine", **IMITATION)
    await upload(mesh, errands(answer="go hut"))
    await mesh.start("worker")
    lost = await decided(mesh, "gate_failed", "challenger")
    assert (lost["numbers"]["baseline"], "the champion" in lost["explanation"]) == (1, True)


@pytest.mark.parametrize(
    ("change", "counted_as"),
    [
        ({"split": lambda number: "test" if number % 3 else "train"}, 1),
        ({"template": "Fetch the {}, {}."}, 2),
        ({"template": "Please: bring the {}, {}! Be brief."}, 2),
    ],
    ids=["split", "one word", "more words"],
)
def test_what_an_ancestor_trained_on_is_left_out_of_the_test(change, counted_as):
    def read(**options):
        return read_tasks(errands(**options).encode(), TaskFileOptions()).task_set()[0]

    def pairs(tasks, split):
        rows = [tasks.rows[number] for number in tasks.pool().draw(split, 1000, Random(0))]
        return {
            tuple(word for word in re.findall(r"\w+", row.messages[-1]["content"]) if word in THINGS) for row in rows
        }

    parent = read()
    child = read(**change)
    leaked = pairs(child, "test") & pairs(parent, "train")
    found = without_trained(child, "test", [parent])
    assert (found[counted_as], pairs(found[0], "test")) == (len(leaked), pairs(child, "test") - leaked)
    assert len(leaked) > 10


def test_a_test_that_an_ancestor_trained_on_whole_is_refused():
    def read(first, second):
        text = errands(split=lambda number: "validation" if number < 4 else first if number % 2 else second)
        return read_tasks(text.encode(), TaskFileOptions()).task_set()[0]

    with pytest.raises(Invalid, match="trained on all 70 test tasks"):
        without_trained(read("train", "test"), "test", [read("test", "train")])


async def test_each_change_of_champion_has_its_event_and_no_descendant_of_a_rolled_back_one_competes(mesh, outsider):
    await mesh.start("coordinator", "worker", "controller")
    await report(outsider, [0.3], base_model="tiny")
    await mesh.train("first")
    await decided(mesh, "gate_passed", "first")
    assert (await listed(mesh, "agents"))[0]["fitness"] is None, "the report was about the model before"
    await order(mesh, "champions/rollback", environment="fetch", base_model="tiny", to_base=True)
    await mesh.start("publisher")
    await outsider.wait("champion.changed", count=2)
    assert [event["reason"] for event in outsider.events("champion.changed")] == ["promoted", "rolled_back"]

    for run_id, fields in {
        "same": {"resume_run": "first", "steps": 0},
        "child": {"from_run": "first", "steps": 1},
        "grandchild": {"from_run": "child", "steps": 1},
    }.items():
        await whole_run(mesh, run_id, environment="fetch", eval_tasks=16, **fields)
        assert "first, which was rolled back" in (await decided(mesh, "not_judged", run_id))["explanation"]


async def test_a_retraining_that_meets_a_full_queue_is_asked_for_again(mesh, outsider, monkeypatch):
    monkeypatch.setattr("evo_controller.run_tracker._ASK_DIRECTLY_AFTER", timedelta())
    await mesh.start("coordinator", "controller", EVOMESH_MAX_QUEUE=1)
    await mesh.train("ahead")
    await report(outsider, [0.3] * 5, base_model="tiny")
    run_id = (await outsider.wait("train.requested"))["training_run_id"]
    await outsider.wait("event.rejected")
    await asyncio.sleep(2.5)  # the controller asks directly too
    await mesh.coordinator.http.post("/agentgym/train/cancel/ahead")

    async def is_queued():
        return run_id in [job["run_id"] for job in await mesh.jobs()]

    await until(is_queued)


async def test_an_agent_that_raises_on_a_reply_has_failed_that_task(mesh, runners):
    def parsing(task, context):
        with OpenAI(base_url=context.base_url, api_key=context.api_key) as client:
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": "rope"}])
        if task % 3:
            raise ValueError("The reply does not parse.")
        return 0

    await mesh.start("coordinator", "worker")
    await runners.start(parsing, tasks={"train": [9], "test": list(range(6))}, max_new_tokens=2)
    status = await whole_run(mesh, "run", base_model="tiny", algorithm="baseline", eval_tasks=6)
    fitness = status["result"]["fitness_metrics"]
    assert (fitness["task_success_rate"], fitness["eval_tasks"], fitness["eval_errors"]) == (0, 6, 4)
    assert {(row["reward"], row["success"]) for row in await exported(mesh, "run")} == {(0, False)}
