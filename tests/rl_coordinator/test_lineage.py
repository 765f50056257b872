"""Runs that build on other runs, and runs that only test, through the mesh."""

import asyncio
import itertools
import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard
from transformers import AutoConfig, AutoModelForCausalLM

from evomesh.core.statistics import wilson
from evomesh.model import adapters, hardware
from evomesh.model.policy import Policy
from evomesh.model.quantization import loading_options
from evomesh.train import demonstrations
from evomesh.train.imitation import turns_to_imitate
from evomesh.train.learner import Learner
from tests.support.commands import evomesh
from tests.support.episodes import chat, upload
from tests.support.runners import exported


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings["EVOMESH_MODEL_ALIASES"] = {"tiny": novice}
    await mesh.start("coordinator", "worker", "publisher")
    return mesh


async def scores(outsider, run_id):
    """The success rates before and after training."""
    fitness = (await outsider.wait("train.completed", run_id))["fitness_metrics"]
    return fitness.get("baseline_success_rate"), fitness["task_success_rate"]


@pytest.mark.parametrize(
    ("rate", "tasks", "expected"), [(0.5, 100, (0.4038, 0.5962)), (0, 10, (0, 0.2775)), (1, 64, (0.9434, 1))]
)
def test_the_interval_is_wilsons(rate, tasks, expected):
    assert wilson(rate, tasks) == pytest.approx(expected, abs=1e-4)


async def test_eval_scores_a_base_model_or_a_checkpoint_and_publishes_nothing(mesh, outsider):
    await mesh.train("run")
    before, after = await scores(outsider, "run")
    for run_id, flag, name, rate in (("a", "--base-model", "tiny", before), ("b", "--from-run", "run", after)):
        arguments = "eval", "fetch", flag, name, "--eval-tasks", 16, "--run-id", run_id
        done = await asyncio.to_thread(evomesh, *arguments, EVOMESH_URL=mesh.coordinator.url)
        low, high = wilson(rate, 16)
        assert f"{rate:.0%} (95% interval {low:.0%} to {high:.0%}), on 16 held-out tasks" in done.stdout, done.stderr
        assert done.returncode == 0
        assert await scores(outsider, run_id) == (None, rate)
        assert (await mesh.status(run_id))["publication"] is None
    assert len(outsider.events("model.published")) == 1


async def test_a_child_starts_where_its_parent_ended_and_all_weights_publish_as_a_whole_model(mesh, outsider):
    await mesh.train("parent", tune="all", learning_rate=5e-4)
    _, parent_end = await scores(outsider, "parent")
    request = {"environment": "fetch", "training_run_id": "child", "from_run": "parent", "steps": 1, "eval_tasks": 16}
    config = (await outsider.ask("start", request))["config"]
    assert config["base_model"] == "tiny"
    assert config["tune"] == "all"
    assert config["learning_rate"] == 1e-5
    child_start, _ = await scores(outsider, "child")
    assert child_start == parent_end
    assert parent_end > 0.8

    await outsider.wait("model.published", "parent")
    folder = mesh.home / "published/models/local/agentgym-parent"
    assert ModelCard.load(folder / "README.md").data.library_name == "transformers"
    assert AutoModelForCausalLM.from_pretrained(folder).config.model_type == "gpt2"


async def test_a_model_that_trained_in_4_bits_is_tested_served_and_published_in_4_bits(
    mesh, outsider, novice, monkeypatch
):
    loaded = []
    load = Policy.__init__

    def watch(policy, *arguments, **options):
        load(policy, *arguments, **options)
        loaded.append(policy.model.is_loaded_in_4bit)

    monkeypatch.setattr(Policy, "__init__", watch)
    await mesh.train("run", load_in_4bit=True)
    before, after = await scores(outsider, "run")
    assert before < 0.3 < 0.8 < after
    status = json.loads((await mesh.command("show", "run", "--json")).stdout)
    assert status["engine"] == "tree"
    assert f"torch.{status['precision']}" == str(hardware.precision())

    test = {"environment": "fetch", "algorithm": "baseline", "from_run": "run", "eval_tasks": 16}
    await outsider.ask("start", test | {"training_run_id": "test"})
    assert await scores(outsider, "test") == (None, after)
    refused = await mesh.coordinator.http.post("/agentgym/train/start", json=test | {"load_in_4bit": False})
    assert "load_in_4bit: run has True" in refused.text
    await mesh.start("inference")
    chat = {"model": "run", "messages": [{"role": "user", "content": "find"}]}
    (await mesh.coordinator.http.post("/v1/chat/completions", json=chat)).raise_for_status()
    assert loaded == [True, True, True]

    await outsider.wait("model.published", "run")
    folder = mesh.home / "published/models/local/agentgym-run"
    shutil.copytree(novice, folder / "tiny")
    monkeypatch.chdir(folder)
    # bitsandbytes' kernel for such CPUs needs layers that are 64 wide.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    snippet = {}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], snippet)
    quantization = snippet["model"].config.quantization_config
    expected = loading_options(AutoConfig.from_pretrained(novice), load_in_4bit=True)["quantization_config"]
    assert quantization.to_dict() == expected.to_dict()
    assert snippet["tokenizer"].decode(snippet["output"][0, snippet["inputs"]["input_ids"].shape[1]]) == "find"


async def test_a_resumed_run_keeps_the_layers_of_its_stored_adapter(mesh, outsider, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "adapted_layers", lambda *_: ["c_attn"])
        await mesh.train("parent", steps=1)
        await outsider.wait("train.completed", "parent")
    await mesh.train("child", resume_run="parent", steps=1)
    await outsider.wait("train.completed", "child")
    checkpoint = mesh.home / "artifacts" / (await mesh.status("child"))["checkpoint_path"]
    assert json.loads((checkpoint / "adapter_config.json").read_text())["target_modules"] == ["c_attn"]


async def test_sft_on_an_import_takes_its_good_episodes_as_they_were_and_no_held_out_task(mesh, outsider, monkeypatch):
    def spy(policy, episode):
        imitated.add(json.dumps([message["content"] for message in episode.messages]))
        return turns_to_imitate(policy, episode)

    imitated = set()
    monkeypatch.setattr(demonstrations, "turns_to_imitate", spy)
    tasks = "prompt,answer,split\n" + "".join(f"go {n},hall,{'test' if n < 8 else 'train'}\n" for n in range(20))
    (await mesh.coordinator.http.put("/agentgym/tasks/ways", content=tasks)).raise_for_status()
    picture = [{"type": "image_url", "image_url": {"url": "x"}}]
    rows = [
        chat("go 20", "hall"),
        chat("go 21", "hall", label=True),
        chat("go 22", "hf_" + "a1B2" * 9),
        chat("go 23", "shed", label=False),
        chat("go 24", "shed", reward=0),
        chat("go 25", "shed", split="test"),
        chat("go 26", "shed", run_id="another"),
        chat("Go 3!", "hall"),
        chat(picture, "hall"),
    ]
    counts = await upload(mesh, rows, run_id="prod")
    assert (counts["good"], counts["bad"]) == (1, 2)
    await mesh.stop("worker")
    await mesh.train("student", environment="ways", algorithm="sft", trajectories_from="prod", steps=2)
    await upload(mesh, [chat("go 27", "later")], run_id="prod")
    await mesh.start("worker")
    await outsider.wait("train.completed", "student")
    assert sorted(map(json.loads, imitated)) == [["go 20", "hall"], ["go 21", "hall"], ["go 22", "[REDACTED]"]]
    warnings = " ".join((await mesh.status("student"))["warnings"])
    assert "ask a held-out task are not imitated: 1." in warnings
    assert "images, files or custom tools are not imitated: 1." in warnings
    assert len(await exported(mesh, "prod", form="sft")) == 6, "without the bad ones and the one that is held out"

    tasks = "prompt,answer,split\n" + "".join(
        f"go {n},hall,{'test' if 20 <= n < 30 else 'train'}\n" for n in range(9, 40)
    )
    (await mesh.coordinator.http.put("/agentgym/tasks/more", content=tasks)).raise_for_status()
    await mesh.train("child", environment="more", from_run="student", steps=1)
    await outsider.wait("train.completed", "child")
    tested = {row["task"]["prompt"] for row in await exported(mesh, "child", split="test")}
    assert tested == {f"go {n}" for n in range(23, 30)}, "without those that its parent imitated"

    await mesh.train("rated", environment="ways", algorithm="kto", trajectories_from="prod", steps=1)
    await outsider.wait("train.completed", "rated")
    await mesh.train("rated-child", environment="more", from_run="rated", steps=1)
    await outsider.wait("train.completed", "rated-child")
    tested = {row["task"]["prompt"] for row in await exported(mesh, "rated-child", split="test")}
    assert not tested & {"go 21", "go 23", "go 24"}, "KTO learns from the bad episodes too"


async def test_sft_on_another_runs_successes_is_a_warm_start(mesh, outsider):
    await mesh.train("teacher", steps=2)
    await outsider.wait("train.completed", "teacher")
    await mesh.train("student", algorithm="sft", trajectories_from="teacher", steps=6)
    before, after = await scores(outsider, "student")
    assert before < 0.2
    assert after > 0.8
    assert "model_url" in await outsider.wait("model.published", "student")
    data = mesh.home / "published/datasets/local/agentgym-student/data"
    assert [file.name for file in data.iterdir()] == ["test-00000.parquet"]


async def test_a_request_that_names_an_unusable_run_is_refused_when_it_arrives(mesh, outsider):
    await mesh.train("done", steps=1)
    await outsider.wait("train.completed")
    await mesh.stop("worker")
    await mesh.train("waiting")
    for fields, reason in (
        ({"from_run": "nobody"}, "from_run: there is no run 'nobody'"),
        ({"from_run": "waiting"}, "waiting is pending, and has no checkpoint"),
        ({"from_run": "done", "lora_rank": 4}, "lora_rank: done has 8"),
        ({"from_run": "done", "base_model": "org/other"}, "base_model: done has tiny"),
        ({"algorithm": "sft", "trajectories_from": "waiting"}, "waiting is pending, not completed"),
    ):
        assert reason in (await outsider.ask("start", {"environment": "fetch"} | fields))["detail"]


async def test_a_run_that_diverges_fails_and_its_last_checkpoint_can_be_used(mesh, outsider, monkeypatch):
    update = Learner.update
    calls = itertools.count(1)

    def diverge_in_the_third(learner, examples, tokens, rate):
        return update(learner, examples, tokens, 1e30 if next(calls) == 3 else rate)

    monkeypatch.setattr(Learner, "update", diverge_in_the_third)
    await mesh.train("run")
    assert "not finite" in (await outsider.wait("train.failed"))["reason"]
    assert (await mesh.status("run"))["checkpoint_path"].endswith("checkpoint-2")
    await mesh.train("again", from_run="run")
    _, after = await scores(outsider, "again")
    assert after > 0.8


async def test_a_run_that_has_nothing_more_to_learn_ends_early_and_says_so(mesh, outsider):
    await mesh.train("run", steps=500, patience=2, batch_size=2)
    assert (await outsider.wait("train.completed"))["epoch"] < 500
    assert "too easy" in (await mesh.status("run"))["warnings"][0]
