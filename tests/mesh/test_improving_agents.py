"""The loop for champions that were not trained on a task file's answers: own agents, imports, and callers of tools."""

from itertools import product
from random import Random

import pytest
from openai import OpenAI
from transformers import AutoTokenizer

from evomesh.train.learner import Learner
from tests.support.bigram import ANSWER, bigram_model
from tests.support.episodes import chat, tool, upload
from tests.support.runners import ended
from tests.support.traffic import (
    PLACES,
    TAUGHT,
    TEACHING,
    Application,
    crown,
    question,
    start_mesh,
    until_canary,
)

pytestmark = pytest.mark.usefixtures("little_traffic")

WORDS = ("go", "find", "take", "the", "is", "in", "room", "see")
ASKED = [(f"{first} {second} {thing}", PLACES[thing]) for first, second, thing in product(WORDS, WORDS, TAUGHT)]
CHATS = [chat(*row) for row in ASKED]
PAIRS = [{"prompt": prompt, "chosen": place, "rejected": "find"} for prompt, place in ASKED]


@pytest.mark.parametrize(("rows", "algorithm"), [(CHATS, "sft"), (PAIRS, "dpo")], ids=["chats", "pairs"])
async def test_a_champion_from_an_import_learns_from_corrections(mesh, outsider, novice, rows, algorithm):
    await start_mesh(mesh, novice)
    await upload(mesh, rows, run_id="places")
    app = await crown(mesh, TEACHING | {"algorithm": algorithm, "eval_tasks": None, "max_new_tokens": 3})
    run_id = await until_canary(app, outsider)
    assert await app.accuracy(run_id) == 1
    assert (await mesh.status(run_id))["metric"] == "loss"

    await app.post("champions/withdraw", environment="places")
    by_hand = TEACHING | {"algorithm": "feedback", "from_run": "first", "eval_tasks": None, "epochs": 6}
    await mesh.train("by-hand", environment="places", max_new_tokens=3, **by_hand)
    step = await outsider.wait("challenger.changed", "by-hand")
    assert step["status"] == "canary", step["explanation"]


async def test_an_own_agent_plays_the_replay_and_the_fixed_test(mesh, outsider, novice, runners):
    shared = OpenAI(api_key="none", max_retries=0)

    def guide(task, context):
        client = shared.with_options(base_url=context.base_url, api_key=context.api_key)
        reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": task[0]}])
        return reply.choices[0].message.content.strip() == task[1]

    await start_mesh(mesh, novice)
    await upload(mesh, CHATS[:80], run_id="logs")
    await runners.start(guide, name="places", tasks={"train": ASKED[:80], "test": ASKED[80:]}, max_new_tokens=3)
    app = await crown(mesh, TEACHING | {"trajectories_from": "logs", "epochs": None, "steps": 40})
    run_id = await until_canary(app, outsider)
    assert await app.accuracy(run_id) == 1
    status = await mesh.status(run_id)
    assert (status["baseline_success_rate"], status["task_success_rate"], status["warnings"]) == (1, 1, [])


async def test_a_corrected_tool_call_and_a_rated_episode_are_trained_as_they_were_served(mesh, tmp_path, monkeypatch):
    trained = set()
    update = Learner.update

    def watch(learner, examples, *arguments):
        trained.update((decode(each.turn.context), decode(each.turn.sampled), each.weight > 0) for each in examples)
        return update(learner, examples, *arguments)

    model = bigram_model(tmp_path / "bigram")
    decode = AutoTokenizer.from_pretrained(model).decode
    await start_mesh(mesh, model)
    await upload(mesh, [chat(question("rope", Random(number)), "ok") for number in range(60)], run_id="places")
    await crown(mesh, TEACHING | {"epochs": 1, "learning_rate": 1e-4, "eval_tasks": None}, retrain=False)
    app = Application(mesh.coordinator.http)
    tools = {"tools": [tool("get_weather", city="string")], "max_tokens": 9}
    for number in range(30):
        wrong = await app.ask("Bergen?", **tools)
        await app.report(wrong["id"], correction={"name": "get_weather", "arguments": {"city": "Bergen"}})

        episode = {"X-Evomesh-Episode": str(number)}
        call = (await app.ask("Oslo?", episode, **tools))["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "sun"}
        await app.ask("", episode, messages=[{"role": "user", "content": "Oslo?"}, call, result], **tools)
        await app.report(episode_id=str(number), environment="places", thumb="up")

    monkeypatch.setattr(Learner, "update", watch)
    gently = {"steps": None, "epochs": 1, "learning_rate": 2e-5}  # the usual rate can wreck the bigram model's replies
    await mesh.train("next", environment="places", algorithm="feedback", from_run="first", **gently)
    status = await ended(mesh, "next")
    assert (status["error_message"], status["warnings"]) == (None, [])
    with_tools = {(context.rpartition("]<|start|>user\n")[2], *rest) for context, *rest in trained if context[0] == "["}
    calling = '<tool_call>{"name": "get_weather", "arguments": {"city": "%s"}}</tool_call><|end|>'
    after_result = f"Oslo?<|end|><|start|>assistant\n{calling % 'Oslo'}<|start|>tool\nsun<|end|><|start|>assistant\n"
    assert with_tools == {
        ("Bergen?<|end|><|start|>assistant\n<|use|>", calling % "Bergen", True),
        ("Oslo?<|end|><|start|>assistant\n<|use|>", calling % "Oslo", True),
        (f"{after_result}<|answer|>", f"{ANSWER}<|end|>", True),
    }
