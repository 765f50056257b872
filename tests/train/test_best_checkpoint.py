"""Imitation in epochs, and the checkpoint that validation chooses."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from evomesh.envs.fetch import Fetch
from evomesh.train.selection import Selection, Validation
from tests.support.agents import decided, report
from tests.support.environments import uploaded
from tests.support.episodes import folder
from tests.support.runners import ended, exported, whole_run
from tests.support.toys import WatchedTrainer

THINGS = "apple bag ball basket bell belt blanket book boot bottle bowl box".split()  # noqa: SIM905
CSV = "\n".join(["prompt;answer", *(f"Bring the {first}, {second}.;go cave" for first in THINGS for second in THINGS)])
FETCH = {"environment": "fetch", "base_model": "tiny", "eval_tasks": 16}


@pytest.fixture
async def mesh(mesh, novice, tmp_path):
    plugins = tmp_path / "plugins"
    plugins.mkdir()
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "EVOMESH_PLUGINS": plugins}
    await mesh.start("coordinator")
    return mesh


def test_each_epoch_takes_every_training_task_once_in_a_new_order(novice):
    source = uploaded(CSV)
    seen = []
    trainer = WatchedTrainer(novice, source, algorithm="sft", epochs=2, steps=3, batch_size=8, lr_schedule="linear")
    update = trainer.learner.update
    rates = []

    def watch(examples, tokens, rate):
        seen.extend(tuple(example.turn.context) for example in examples)
        rates.append(rate)
        assert 6 <= len(examples) <= 8
        return update(examples, tokens, rate)

    trainer.learner.update = watch
    steps = [trainer.step(number)[1] for number in (1, 2, 3)]
    size = source.sizes()["train"]
    assert Counter(seen[:size]) == Counter(seen[size:]) == Counter(set(seen))
    assert seen[:size] != seen[size:]
    assert steps[-1]["epoch"] == 2
    assert sum(step["updates"] for step in steps) == len(rates)
    peak = rates.index(max(rates))
    assert rates[0] < max(rates) / 2
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert 0 < rates[-1] < max(rates) / 10


def test_rl_in_epochs_plays_every_training_task(novice):
    source = uploaded(CSV)
    trainer = WatchedTrainer(novice, source, epochs=1, steps=3, batch_size=50, group_size=2, max_new_tokens=2)
    played = Counter(episode.task.id for number in (1, 2, 3) for episode in trainer.step(number)[0])
    assert list(played.values()) == [2] * source.sizes()["train"]


def test_a_restart_in_the_middle_of_an_epoch_changes_nothing(novice, tmp_path):
    def run(trainer, numbers):
        return [trainer.step(n)[1]["loss"] + trainer.validate(n)["validation_loss"] for n in numbers]

    settings = {"algorithm": "sft", "epochs": 1, "steps": 4, "batch_size": 8, "lr_schedule": "linear"}
    unbroken, first, second = (WatchedTrainer(novice, uploaded(CSV), **settings) for _ in range(3))
    expected = run(unbroken, (1, 2, 3, 4))
    before = run(first, (1, 2))
    first.save(tmp_path)
    second.restore(tmp_path)
    assert before + run(second, (3, 4)) == expected
    torch.testing.assert_close(second.weights(), unbroken.weights(), atol=0, rtol=0)


def wreck(trainer):
    trainer.policy.set_weights({name: torch.randn_like(weight) for name, weight in trainer.weights().items()})


@pytest.mark.parametrize("settings", [{"learning_rate": 5e-3}, {"tune": "all", "learning_rate": 1e-3}], ids=str)
def test_the_best_weights_outlive_a_collapse_and_a_restart(novice, tmp_path, settings):
    checkpoint = tmp_path / "checkpoint"
    checkpoint.mkdir()
    settings |= {"eval_tasks": 16, "early_stopping": 2}
    trainer = WatchedTrainer(novice, Fetch(), **settings)
    for number in range(1, 7):
        trainer.step(number)
    assert trainer.validate(6)["validation_success_rate"] > 0.8
    best = trainer.weights()
    for number, stops in ((7, False), (8, True)):
        trainer.step(number)
        wreck(trainer)
        trainer.validate(number)
        assert trainer.should_stop == stops
    assert [warning.startswith("The model collapsed") for warning in trainer.context.mixture.warnings] == [True]
    last = trainer.weights()
    trainer.save(checkpoint)

    restarted = WatchedTrainer(novice, Fetch(), **settings)
    child = WatchedTrainer(novice, Fetch(), checkpoint, **settings)
    restarted.restore(checkpoint)
    torch.testing.assert_close(restarted.weights(), last, atol=0, rtol=0)
    assert restarted.should_stop
    assert restarted.best_step == 6
    restarted.finish(8)
    for successor in (restarted, child):
        torch.testing.assert_close(successor.weights(), best, atol=0, rtol=0)

    # A run that goes on keeps its parent's best only where the scores can be compared.
    for change, kept in (({}, True), ({"eval_tasks": 8}, False), ({"validate_every": 0}, False)):
        resumed = WatchedTrainer(novice, Fetch(), **settings | change)
        resumed.restore(checkpoint, inherited=True)
        torch.testing.assert_close(resumed.weights(), last, atol=0, rtol=0)
        assert not resumed.should_stop
        assert (resumed.best_step is not None) == kept


@pytest.mark.parametrize(
    ("results", "best", "without_gain"),
    [
        ([(0.5, None), (0.9, None), (0.7, None)], 2, 1),
        ([(1, None), (1, None), (1, None)], 3, 2),
        ([(0, None), (0, None), (0, None)], 3, 0),
        ([(1, 0.5), (1, 0.2), (1, 0.3)], 2, 1),
        ([(1, 0.5), (0.75, 0.3), (0.75, 0.2)], 1, 0),
    ],
    ids=["a fall", "equals", "no success yet", "the loss breaks a tie", "a falling loss is a gain"],
)
def test_which_validation_is_best(results, best, without_gain):
    selection = Selection()
    for step, (rate, loss) in enumerate(results, 1):
        selection.add(Validation(step=step, tasks=32, success_rate=rate, mean_reward=rate - 0.1, loss=loss))
    assert selection.best.step == best
    assert selection.without_gain == without_gain


def test_on_few_tasks_the_loss_chooses():
    selection = Selection()
    for step, rate, loss in ((1, 2 / 3, 0.9), (2, 1 / 3, 0.4)):
        selection.add(Validation(step=step, tasks=3, success_rate=rate, mean_reward=rate, loss=loss))
    assert selection.best.step == 2


def test_a_collapse_before_the_first_validation_gets_its_warning(novice):
    trainer = WatchedTrainer(novice, Fetch(), learning_rate=5e-3)
    assert max(trainer.step(number)[1]["success_rate"] for number in range(1, 6)) > 0.5
    wreck(trainer)
    for number in range(6, 11):
        assert trainer.context.mixture.warnings == []
        trainer.step(number)
    assert "The model collapsed" in trainer.context.mixture.warnings[0]


def test_a_fall_on_few_tasks_is_no_collapse():
    def collapses(tasks):
        selection = Selection(best=Validation(step=1, tasks=tasks, success_rate=0.75, mean_reward=0.75))
        return selection.has_collapsed(Validation(step=2, tasks=tasks, success_rate=0.25, mean_reward=0.25))

    assert not collapses(4)
    assert collapses(32)


@pytest.mark.parametrize(
    ("metric", "best", "new", "collapses"),
    [
        ("loss", {"loss": 1.0}, {"loss": 2.5}, True),
        ("loss", {"loss": 1.0}, {"loss": 1.5}, False),
        ("mean_reward", {"mean_reward": 0.8}, {"mean_reward": -0.5, "reward_error": 0.1}, True),
        ("mean_reward", {"mean_reward": 0.8}, {"mean_reward": 0.1, "reward_error": 0.1}, False),
        ("mean_reward", {"mean_reward": -0.8}, {"mean_reward": -0.95, "reward_error": 0.1}, False),
    ],
)
def test_a_collapse_is_seen_in_every_metric(metric, best, new, collapses):
    selection = Selection(best=Validation(step=1, tasks=32, **best))
    assert selection.has_collapsed(Validation(step=2, tasks=32, **new), metric, lowest_reward=-1) == collapses


def test_a_run_that_is_judged_by_its_mean_reward_is_warned_of_a_collapse(novice):
    trainer = WatchedTrainer(novice, Fetch(), learning_rate=5e-3, eval_tasks=16, metric="mean_reward")
    for number in range(1, 7):
        trainer.step(number)
    trainer.validate(6)
    wreck(trainer)
    trainer.validate(7)
    (warning,) = trainer.context.mixture.warnings
    assert "Its mean reward in validation went from" in warning


async def test_a_file_with_no_settings_is_planned_trained_and_published(mesh, outsider):
    await mesh.coordinator.http.put("/agentgym/tasks/mine", content=CSV)
    request = {"environment": "mine", "base_model": "tiny", "learning_rate": 0.01}
    assert (await mesh.coordinator.http.post("/agentgym/train/plan", json=request)).status_code == 503
    accepted = (await mesh.coordinator.http.post("/agentgym/train/start?run_id=run", json=request)).json()
    assert [accepted["config"][name] for name in ("algorithm", "steps", "learning_rate")] == [None, None, 0.01]
    assert (await mesh.status("run"))["total_epochs"] is None

    await mesh.start("worker", "publisher")
    assert "model_url" in await outsider.wait("model.published")
    status = await mesh.status("run")
    config = status["config"]
    scores = status["result"]["fitness_metrics"]
    assert config["algorithm"] == "sft"
    assert config["epochs"] == 5
    assert config["learning_rate"] == 0.01
    assert scores["baseline_success_rate"] == 0
    assert scores["task_success_rate"] == 1
    assert scores["trivial_success_rate"] == 1
    assert scores["eval_tasks"] == uploaded(CSV).sizes()["test"]
    assert (await mesh.coordinator.http.post("/agentgym/train/plan", json=request)).json() == status["plan"]
    (started,) = [event["payload"] for event in await outsider.stored("train.started")]
    assert started["algorithm"] == "sft"
    assert started["num_epochs"] == status["total_epochs"]
    progress = [event["payload"] for event in await outsider.stored("train.progress")]
    assert [(event["step"], event["total_steps"]) for event in progress] == [(step, 5) for step in range(1, 6)]
    assert all(event["metrics"]["updates"] > 10 for event in progress)


async def test_a_later_attempt_follows_the_first_ones_plan_and_starts_no_second_time(mesh, outsider):
    await mesh.coordinator.http.put("/agentgym/tasks/mine", content=CSV)
    request = {"environment": "mine", "base_model": "tiny", "learning_rate": 0.01, "early_stopping": 0}
    await mesh.coordinator.http.post("/agentgym/train/start?run_id=run", json=request)
    await mesh.start("worker")
    started = await outsider.wait("train.started")
    await mesh.stop("worker")
    first = await mesh.status("run")
    assert first["current_epoch"] < started["num_epochs"]

    await mesh.start("worker")
    last = await ended(mesh, "run")
    assert last["status"] == "completed"
    assert last["attempt"] == 2
    assert last["current_epoch"] == started["num_epochs"]
    assert last["plan"] == first["plan"]
    assert last["config"] == first["config"]
    assert len(await outsider.stored("train.started")) == 1


async def test_after_a_collapse_the_best_checkpoint_is_published_and_used(mesh, outsider):
    await mesh.start("worker", "publisher")
    status = await whole_run(mesh, "run", **FETCH, learning_rate=0.05, steps=40, validate_every=2, early_stopping=4)
    curve = {
        event["payload"]["step"]: event["payload"]["metrics"].get("validation_success_rate")
        for event in await outsider.stored("train.progress")
    }
    assert curve[status["best_step"]] > 0.9 > 0.3 > curve[status["current_epoch"]], curve
    assert status["task_success_rate"] > 0.9
    assert status["current_epoch"] < 40
    assert any("collapsed" in warning for warning in status["warnings"])

    published = load_file(folder((await outsider.wait("model.published"))["model_url"]) / "adapter_model.safetensors")
    best = load_file(mesh.home / "artifacts" / status["checkpoint_path"] / "best.safetensors")
    assert sorted(weight.sum() for weight in published.values()) == sorted(weight.sum() for weight in best.values())
    again = await whole_run(mesh, "again", **FETCH, algorithm="baseline", from_run="run")
    assert again["task_success_rate"] == status["task_success_rate"]
    final = (await exported(mesh, "again"))[0]
    await mesh.start("inference")
    asked = {"model": "run", "messages": final["messages"][: final["prompt_length"]], "temperature": 0}
    reply = (await mesh.coordinator.http.post("/v1/chat/completions", json=asked)).json()["choices"][0]["message"]
    assert reply["content"] == f"find {final['task']['thing']}"
    resumed = await whole_run(mesh, "resumed", **FETCH, resume_run="run", steps=1, learning_rate=1e-9, validate_every=0)
    assert resumed["task_success_rate"] < 0.3


async def test_a_champion_is_served_and_retrained_from_its_best_checkpoint(mesh, outsider):
    await mesh.start("worker", "controller", "inference", AGENTGYM_DEFAULT_EPOCHS=1, EVOMESH_COOLDOWN_SECONDS=0)
    await report(outsider, [0.3], base_model="tiny")
    status = await whole_run(mesh, "run", **FETCH, learning_rate=0.05, steps=40, validate_every=2, early_stopping=4)
    last_step = (await outsider.stored("train.progress"))[-1]["payload"]
    assert status["task_success_rate"] > 0.9 > 0.3 > last_step["metrics"]["validation_success_rate"]
    await decided(mesh, "gate_passed", "run")

    episode = (await exported(mesh, "run"))[0]
    asked = {"model": "fetch", "messages": episode["messages"][: episode["prompt_length"]], "temperature": 0}
    reply = (await mesh.coordinator.http.post("/v1/chat/completions", json=asked)).json()["choices"][0]["message"]
    assert reply["content"] == f"find {episode['task']['thing']}"

    await report(outsider, [0.3] * 5, base_model="tiny")
    retraining = await ended(mesh, (await decided(mesh, "fitness_plateau"))["run_id"])
    assert retraining["config"]["from_run"] == "run"
    assert retraining["baseline_success_rate"] > 0.9


async def test_what_a_parent_trained_on_is_not_tested_after_a_new_split(mesh):
    await mesh.start("worker")
    header, *rows = CSV.splitlines()

    async def upload(training, test=()):
        files = {"tasks": "\n".join([header, *training])} | ({"test_file": "\n".join([header, *test])} if test else {})
        parts = {name: (f"{name}.csv", text) for name, text in files.items()}
        (await mesh.coordinator.http.put("/agentgym/tasks/mine", files=parts)).raise_for_status()

    await upload(rows[:100], rows[100:])
    await whole_run(mesh, "parent", base_model="tiny", algorithm="rloo", steps=1)
    tested = await whole_run(mesh, "tested", resume_run="parent", steps=0)
    assert tested["config"]["algorithm"] == "rloo"
    assert tested["result"]["fitness_metrics"]["eval_tasks"] == 44

    await upload(rows)
    child = await whole_run(mesh, "child", algorithm="baseline", from_run="parent")
    prompts = {f"{row['task']['prompt']};go cave" for row in await exported(mesh, "child")}
    assert prompts
    assert prompts <= set(rows[100:])
    assert "an ancestor of this run trained on" in child["warnings"][0]
    await upload(rows[:100])
    refused = await whole_run(mesh, "refused", algorithm="baseline", from_run="parent")
    assert "trained on all" in refused["error_message"]


async def test_a_warm_start_that_solves_everything_is_a_success(mesh, outsider):
    await mesh.start("worker", "publisher")
    await mesh.coordinator.http.put("/agentgym/tasks/mine", content=CSV)
    settings = {"warm_start": 14, "steps": 6, "learning_rate": 0.02, "temperature": 0.01}
    status = await whole_run(mesh, "run", base_model="tiny", **settings)
    assert status["status"] == "completed"
    assert status["task_success_rate"] == 1
    assert not any("variance" in warning for warning in status["warnings"])
    assert "model_url" in await outsider.wait("model.published")


async def test_a_python_environment_trains_in_a_mix(mesh):
    Path("plugins/echo.py").write_text(
        "from evomesh import Environment, Feedback\n"
        "class Echo(Environment):\n"
        "    max_new_tokens = 2\n"
        "    def tasks(self): return [('key', n) for n in range(30)]\n"
        "    def reset(self, task): return f'Bring the {task[0]}.'\n"
        "    def step(self, reply): return Feedback(reward=reply == 'key', done=True)\n"
        "    def solution(self, task): return [task[0]]\n"
    )
    await mesh.start("worker")
    await mesh.train("run", environment="echo", mix={"fetch": 1}, warm_start=1, steps=1, eval_tasks=8)
    status = await ended(mesh, "run")
    assert status["status"] == "completed"
    assert status["result"]["fitness_metrics"]["eval_errors"] == 0
    assert status["metrics"]["episodes/echo"] == 16
    assert status["metrics"]["episode_errors"] == 0


async def test_a_refusal_names_its_cause_at_the_first_attempt(mesh):
    await mesh.start("worker")
    await mesh.coordinator.http.put("/agentgym/tasks/mine", content="q,a\nbell,key\nbook,key")
    few = await whole_run(mesh, "few", base_model="tiny", eval_split="validation")
    assert few["attempt"] == 1
    assert "too few tasks to hold any out for validation" in few["error_message"]
    long = await whole_run(mesh, "long", **FETCH, worked_examples=64, max_new_tokens=1)
    assert "worked_examples (64)" in long["error_message"]
    assert "max_new_tokens" not in long["error_message"]
