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
from evomesh.rollout.record import EpisodeRecord
from tests.support.agents import decided, listed, order, report
from tests.support.broker import until
from tests.support.episodes import folder
from tests.support.runners import exported, whole_run
from tests.support.toys import Scripted, WatchedTrainer, piece_model

THINGS = "apple bag ball basket bell belt blanket book boot bottle bowl box".split()  # noqa: SIM905
PAIRS = [(first, second) for first in THINGS for second in THINGS]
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
    model_folder = tmp_path_factory.mktemp("toy")
    piece_model(model_folder)
    return model_folder


async def train_and_publish(mesh, outsider, step):
    """Teach the model to say `cave`, and return the run's status and its publication. `step` ends `Rooms.step`."""
    Path("rooms.py").write_text(ROOMS + textwrap.indent(textwrap.dedent(step), " " * 8))
    await mesh.start("coordinator", "worker", "publisher")
    status = await whole_run(mesh, "run", environment="rooms", eval_tasks=64, **IMITATION)
    assert status["status"] == "completed", status["error_message"]
    return status, await outsider.wait("model.published")


def errands(answer="go cave", template="Bring the {}, {}.", split=None):
    rows = [{"prompt": template.format(*pair), "answer": answer} for pair in PAIRS]
    if split:
        rows = [row | {"split": split(number)} for number, row in enumerate(rows)]
    return "".join(json.dumps(row) + "\n" for row in rows)


async def upload(mesh, text):
    response = await mesh.coordinator.http.put("/agentgym/tasks/mine", content=text)
    return response.raise_for_status().json()


def raising(*errors):
    """A step that raises each of the errors in turn, and then succeeds."""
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
    status, published = await train_and_publish(mesh, outsider, step)
    gate = published["gate"]
    assert gate["baseline"] == 50 / 64
    assert gate["trained"] == 14 / 64
    assert gate["tasks"] == 64
    assert gate["passed"] is False
    assert "model_url" not in published
    assert status["score"] == 14 / 64
    assert status["result"]["fitness_metrics"]["eval_errors"] == 50
    assert "KeyError" in status["warnings"][-1]


@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "reinforce++", "ppo"])
@pytest.mark.parametrize("others", [[0], [-1, -1]], ids=["all have 0", "each turn costs"])
def test_training_pushes_away_from_the_reply_that_raises(toy, algorithm, others):
    environment = Scripted(others, [raising(KeyError())])
    trainer = WatchedTrainer(toy, environment, batch_size=1, group_size=2, algorithm=algorithm)
    finished, raised = trainer.credits(trainer.step(1)[0])
    assert raised[0] < min(0, finished[0])


def rewards_of_a_test(toy, *errors):
    """For a test of four tasks, of which the last raises each of the errors in turn."""
    scripts = [[1]] * 3 + [[raising(*errors)]] * 3
    episodes = WatchedTrainer(toy, Scripted(*scripts), eval_tasks=4).context.evaluate()
    return [episode.reward for episode in episodes]


@pytest.mark.slow
def test_an_outage_in_a_test_is_retried_and_then_fails_the_whole_test(toy):
    assert rewards_of_a_test(toy, ConnectionError(), ConnectionError()) == [1] * 4
    with pytest.raises(Unavailable, match="The test is not complete: 1 of 4"):
        rewards_of_a_test(toy, ConnectionError(), ConnectionError(), ConnectionError())


def test_a_transient_error_of_an_unknown_kind_lowers_no_score(toy):
    assert rewards_of_a_test(toy, RuntimeError("The judge is down.")) == [1] * 4


def error_named(class_name):
    error_class = type(class_name, (Exception,), {})
    return error_class()


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (KeyError("jump"), "reply"),
        (error_named("NetworkXException"), "reply"),
        (error_named("ConnectFourError"), "reply"),
        (error_named("APIConnectionError"), "unclear"),
        (TimeoutError(), "unclear"),
        (HTTPError("", 500, "", {}, None), "unclear"),
        (HTTPError("", 503, "", {}, None), "outage"),
        (ConnectionResetError(), "outage"),
    ],
)
def test_the_cause_of_an_error(error, cause):
    assert cause_of(error) == cause


def test_a_missing_answer_scores_no_better_than_a_penalised_wrong_answer():
    wrong = EpisodeRecord("any", None, turn_rewards=[-1])
    cut_off = EpisodeRecord("any", None, turn_rewards=[0], ending="unfinished")
    stalled = EpisodeRecord("any", None, turn_rewards=[0], metadata={"failed_at_limit": True})
    give_lowest_reward([wrong, cut_off, stalled], lowest=-1)
    assert [episode.reward for episode in (wrong, cut_off, stalled)] == [-1] * 3


async def test_a_run_keeps_the_mean_reward_when_its_first_success_comes_late(mesh, outsider):
    step = "return Feedback(reward=9, success=True) if has_learnt else Feedback(reward=3, done=True)"
    _, published = await train_and_publish(mesh, outsider, step)
    gate = published["gate"]
    assert gate["metric"] == "mean_reward"
    assert gate["baseline"] == 3
    assert gate["trained"] == 9
    assert gate["passed"] is True


async def test_graded_rewards_with_a_champion_a_target_and_an_export(mesh, outsider):
    await mesh.start("controller")
    await report(outsider, [3] * 5, environment="other")
    plateau = await decided(mesh, "fitness_plateau")
    assert "has no target" in plateau["explanation"]

    await report(outsider, [0], environment="rooms", base_model="tiny")
    await train_and_publish(
        mesh, outsider, "return Feedback(reward=9 if has_learnt else 2 * (self.task % 2), done=True)"
    )
    changed = await outsider.wait("champion.changed")
    assert changed["gate"]["metric"] == "mean_reward"
    assert len(await exported(mesh, "run", form="sft", split="test")) == 32 + 64

    other_weights = {"reward_weights": {"task_success": -1}, "steps": 1}
    await whole_run(mesh, "rival", environment="rooms", **IMITATION | other_weights)
    decision = await decided(mesh, "not_judged", "rival")
    assert "weighs the rewards otherwise" in decision["explanation"]


async def test_a_watched_file_of_free_text_is_retrained_by_imitation(mesh, outsider):
    await mesh.start("coordinator", "worker", "publisher", "controller", AGENTGYM_PLATEAU_WINDOW=2)
    await upload(mesh, FREE_TEXT)
    await order(mesh, "agents/watch", environment="mine", base_model="tiny", every=0.1)
    changed = await outsider.wait("champion.changed")
    assert changed["gate"]["metric"] == "loss"
    status = await mesh.status(changed["training_run_id"])
    assert status["config"]["algorithm"] == "sft"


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
    step = f"return Feedback(reward={high} if has_learnt else {low}, done=True)"
    status, published = await train_and_publish(mesh, outsider, step)
    gate = published["gate"]
    assert gate["metric"] == "mean_reward"
    assert gate["passed"] is True
    assert gate["baseline"] == pytest.approx(low)
    assert gate["trained"] == pytest.approx(high)
    assert gate["effect"] == pytest.approx(high - low)
    assert status["metric"] == "mean_reward"
    assert (status["task_success_rate"] is not None) == has_success_rate
    completed = await outsider.wait("train.completed")
    assert completed["metric"] == "mean_reward"

    (result,) = ModelCard.load(folder(published["model_url"]) / "README.md").data.eval_results
    assert result.metric_type == "mean_reward"
    assert result.metric_value == gate["trained"]
    shown = await mesh.command("show", "run")
    assert f"{low} before, {high} after" in shown.stdout
    assert "Success" not in shown.stdout


async def test_free_text_is_judged_by_its_held_out_loss(mesh, outsider):
    await mesh.start("coordinator", "worker", "publisher")
    await upload(mesh, FREE_TEXT)
    status = await whole_run(mesh, "run", environment="mine", base_model="tiny", learning_rate=0.01)
    published = await outsider.wait("model.published")
    gate = published["gate"]
    assert gate["metric"] == "loss"
    assert gate["passed"] is True
    assert gate["trained"] < 0.7 * gate["baseline"]
    assert status["score"] == pytest.approx(gate["trained"])
    assert status["task_success_rate"] is None
    assert "The held-out loss went from" in (folder(published["model_url"]) / "README.md").read_text()


async def test_the_champion_is_tested_on_the_challengers_version_of_a_file(mesh, outsider):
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
    assert lost["numbers"]["baseline"] == 1
    assert "the champion" in lost["explanation"]


def read_errands(**options):
    return read_tasks(errands(**options).encode(), TaskFileOptions()).task_set()[0]


def pairs_in(tasks, split):
    """The pairs of things that a split's prompts name, whatever their wording."""
    pairs = set()
    for number in tasks.splits().draw(split, 1000, Random(0)):
        words = re.findall(r"\w+", tasks.rows[number].messages[-1]["content"])
        pairs.add(tuple(word for word in words if word in THINGS))
    return pairs


@pytest.mark.parametrize(
    ("change", "is_reworded"),
    [
        ({"split": lambda number: "test" if number % 3 else "train"}, False),
        ({"template": "Fetch the {}, {}."}, True),
        ({"template": "Please: bring the {}, {}! Be brief."}, True),
    ],
    ids=["split", "one word", "more words"],
)
def test_what_an_ancestor_trained_on_is_left_out_of_the_test(change, is_reworded):
    parent = read_errands()
    child = read_errands(**change)
    leaked = pairs_in(child, "test") & pairs_in(parent, "train")
    assert len(leaked) > 10

    remaining, identical_count, reworded_count = without_trained(child, "test", [parent])
    assert pairs_in(remaining, "test") == pairs_in(child, "test") - leaked
    assert (reworded_count if is_reworded else identical_count) == len(leaked)


def test_a_test_that_an_ancestor_trained_on_whole_is_refused():
    def alternating(odd, even):
        def split_of(number):
            if number < 4:
                return "validation"
            return odd if number % 2 else even

        return read_errands(split=split_of)

    with pytest.raises(Invalid, match="trained on all 70 test tasks"):
        without_trained(alternating("train", "test"), "test", [alternating("test", "train")])


async def test_each_change_of_champion_has_its_event_and_no_descendant_of_a_rolled_back_one_competes(mesh, outsider):
    await mesh.start("coordinator", "worker", "controller")
    await report(outsider, [0.3], base_model="tiny")
    await mesh.train("first")
    await decided(mesh, "gate_passed", "first")
    agents = await listed(mesh, "agents")
    assert agents[0]["fitness"] is None, "the report was about the model before"
    await order(mesh, "champions/rollback", environment="fetch", base_model="tiny", to_base=True)
    await mesh.start("publisher")
    await outsider.wait("champion.changed", count=2)
    assert [event["reason"] for event in outsider.events("champion.changed")] == ["promoted", "rolled_back"]

    descendants = {
        "same": {"resume_run": "first", "steps": 0},
        "child": {"from_run": "first", "steps": 1},
        "grandchild": {"from_run": "child", "steps": 1},
    }
    for run_id, fields in descendants.items():
        await whole_run(mesh, run_id, environment="fetch", eval_tasks=16, **fields)
        decision = await decided(mesh, "not_judged", run_id)
        assert "first, which was rolled back" in decision["explanation"]


async def test_a_retraining_that_meets_a_full_queue_is_asked_for_again(mesh, outsider, monkeypatch):
    monkeypatch.setattr("evo_controller.run_tracker._RESEND_AFTER", timedelta())
    await mesh.start("coordinator", "controller", EVOMESH_MAX_QUEUE=1)
    await mesh.train("ahead")
    await report(outsider, [0.3] * 5, base_model="tiny")
    requested = await outsider.wait("train.requested")
    await outsider.wait("event.rejected")
    await asyncio.sleep(2.5)  # the controller asks directly too
    await mesh.coordinator.http.post("/agentgym/train/cancel/ahead")

    async def is_queued():
        return requested["training_run_id"] in [run["run_id"] for run in await mesh.jobs()]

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
    assert fitness["task_success_rate"] == 0
    assert fitness["eval_tasks"] == 6
    assert fitness["eval_errors"] == 4
    trajectories = await exported(mesh, "run")
    assert {trajectory["reward"] for trajectory in trajectories} == {0}
    assert {trajectory["success"] for trajectory in trajectories} == {False}
