"""Prompt search, against a scripted server that plays both the model and the critic."""

import json
import re
from itertools import count
from pathlib import Path
from urllib.parse import unquote

import pytest
from openai import OpenAI

from evomesh.train.prompt_search.critic import rewrite_in
from evomesh.train.prompt_search.templates import flaw
from tests.support.runners import ended, exported, model_server, start_run, whole_run

SEED = "Double {number}."
REWRITES = [
    "Double it. SURE",  # the placeholder is lost
    "Double {number}. EVEN",
    "Double {number}. CRASH",  # it would be right wherever the agent gets through
    "Double {number}. SURE {",
    "Double {number}. SURE",
]
shared = OpenAI(api_key="none", max_retries=0)


def doubler(task, context):
    prompt = context.resources["prompt"].format(number=task["number"])
    if "CRASH" in prompt and task["number"] % 4:
        raise ValueError("a rewrite broke it")
    client = shared.with_options(base_url=context.base_url, api_key=context.api_key)
    client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])


@pytest.fixture
async def server(mesh, runners):
    rewrites = count()

    def script(body):
        text = "\n".join(message["content"] for message in body["messages"])
        if body["model"] == "critic" and "This is a critique" in text:
            return f"Certainly.\n<prompt>{server.rewrites[min(next(rewrites), len(server.rewrites) - 1)]}</prompt>"
        if body["model"] == "critic":
            return "Be sure."
        number = int(re.search(r"\d+", text)[0])
        return str(2 * number if re.search("SURE|CRASH", text) or ("EVEN" in text and number % 2 == 0) else -1)

    with model_server(script) as server:
        server.rewrites = REWRITES
        mesh.settings["EVOMESH_MODEL_SERVERS"] = {name: {"url": server.url} for name in ("player", "critic")}
        await mesh.start("coordinator", "worker", "publisher")
        tasks = [{"number": number, "answer": 2 * number} for number in range(200)]
        await runners.start(doubler, tasks=tasks, scorer="number", resources={"prompt": SEED}, attempts=1)
        yield server


SEARCH = {
    "algorithm": "apo",
    "base_model": "player",
    "critic_model": "critic",
    "eval_tasks": 8,
    "validation_batch": 8,
    "batch_size": 2,
}


async def test_the_best_prompt_is_found_across_workers_published_through_the_gate_and_inherited(mesh, outsider, server):
    await start_run(mesh, "run", steps=2, beam_width=2, **SEARCH)
    first = (await outsider.wait("train.progress"))["metrics"]
    await mesh.stop("worker")
    await mesh.start("worker")
    status = await ended(mesh, "run")
    published = await outsider.wait("model.published")
    assert first["rewrites"] == 4
    assert first["rewrites_refused"] == 2
    assert 0 < first["best_validation_reward"] < 1
    assert status["attempt"] == 2
    assert status["metrics"]["rewrites"] == 8
    assert status["best_prompt"] == {"resources": {"prompt": REWRITES[-1]}}
    assert any("ValueError: a rewrite broke it" in warning for warning in status["warnings"])
    assert any("rewrites were refused" in warning for warning in status["warnings"])

    assert [published["gate"][key] for key in ("passed", "baseline", "trained")] == [True, 0, 1]
    folder = Path(unquote(published["model_url"].removeprefix("file://")))
    assert json.loads((folder / "prompt.json").read_text())["resources"] == {"prompt": REWRITES[-1]}
    assert REWRITES[-1] in (folder / "README.md").read_text()
    assert list(folder.glob("*.safetensors")) == []

    # The critic reads traces and rewards, and only those of training tasks.
    asked = [request["messages"][0]["content"] for request in server.requests]
    critiques = [text for text in asked if "Here is how it did" in text]
    seen = {int(number) for text in critiques for number in re.findall(r'"number": (\d+)', text)}
    rows = await exported(mesh, "run")
    assert seen >= {row["task"]["task"]["number"] for row in rows if row["split"] == "train"}
    assert not seen & {row["task"]["task"]["number"] for row in rows if row["split"] == "test"}
    assert "assistant: -1\nReward: 0" in critiques[0]
    child = await whole_run(mesh, "child", algorithm="baseline", from_run="run", eval_tasks=8)
    assert child["task_success_rate"] == 1


async def test_a_prompt_that_is_no_better_stays_behind_the_gate(mesh, outsider, server):
    server.rewrites = ["Please double {number}."]
    status = await whole_run(mesh, "run", branches=1, **SEARCH)
    assert status["current_epoch"] == 3
    assert status["best_prompt"]["resources"]["prompt"] == SEED
    assert "No rewrite did better" in status["warnings"][0]
    assert "model_url" not in await outsider.wait("model.published")


async def test_any_environments_system_prompt_can_be_searched_and_become_its_champion(mesh, outsider, server):
    server.rewrites = ["Be SURE, {always}."]
    await mesh.start("controller")
    await outsider.send("fitness.reported", {"environment": "sums", "base_model": "player", "fitness": 0})
    await outsider.drained("evo-controller", "fitness.reported")
    file = "question,answer\n" + "".join(f"Double {number}.,{2 * number}\n" for number in range(200))
    (await mesh.coordinator.http.put("/agentgym/tasks/sums", content=file)).raise_for_status()
    status = await whole_run(mesh, "run", environment="sums", steps=1, branches=1, **SEARCH)
    assert status["best_prompt"] == {"system_prompt": server.rewrites[0]}
    assert status["task_success_rate"] == 1
    assert (await outsider.wait("champion.changed"))["training_run_id"] == "run"


async def test_a_model_of_ours_can_be_the_critic_and_its_weights_stay_as_they_are(mesh, novice):
    await mesh.start("coordinator", "worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    await mesh.train("trained", steps=1, eval_tasks=2)
    await ended(mesh, "trained")
    small = {"eval_tasks": 2, "validation_batch": 2, "batch_size": 1, "branches": 2, "steps": 1}
    status = await whole_run(mesh, "run", environment="fetch", algorithm="apo", from_run="trained", **small)
    assert status["status"] == "completed", status["error_message"]
    assert status["metrics"]["rewrites"] == 2, status["error_message"]
    keys = [run["result"]["model_key"] for run in (status, await mesh.status("trained"))]
    assert len({(mesh.home / "artifacts" / key / "adapter_model.safetensors").read_bytes() for key in keys}) == 1


@pytest.mark.parametrize(
    ("original", "rewrite", "why"),
    [
        ("Say {a} to {b.name}.", "{b.name}: {a}, {a}!", None),
        ("Say {a}.", "Say {A}.", "lost the placeholder {a}"),
        ("Say {a}.", "Say {a} {b}.", "unknown placeholder {b}"),
        ("Say {a}.", 'Say {a} as {"k": 1}.', "not doubled"),
        ("Say {a}.", 'Say {a} as {{"k": 1}}.', None),
        ("Say {a}.", "Say {{a}}.", "lost the placeholder {a}"),
        ("Say {a:.2f}.", "Say {a}.", "lost the placeholder {a:.2f}"),
        ("Say {{ a }}.", 'Say {{a}} as {"k": 1}.', None),
        ("{% if a %}x{% endif %}", "{% if a %}y", "lost the placeholder {% endif %}"),
        ("Pay $5 to $name.", "Pay $6 to ${other}.", "lost the placeholder $name"),
        ("Say %(a)s.", "Say it.", "lost the placeholder %(a)s"),
        ("Be brief.", 'Answer as {"k": 1}.', None),
        ("Be brief.", " \n", "empty"),
    ],
)
def test_a_rewrite_keeps_its_placeholders(original, rewrite, why):
    found = flaw(rewrite, original, is_template=True)
    if why:
        assert why in found
    else:
        assert found is None


@pytest.mark.parametrize(
    "reply",
    [
        "New",
        "Old: <prompt>a</prompt> Now: <prompt>\nNew\n</prompt> Bye",
        "```text\nNew\n```",
        "<prompt>New",
        "New</prompt>",
    ],
)
def test_the_rewrite_is_found_in_the_critics_reply(reply):
    assert rewrite_in(reply) == "New"
