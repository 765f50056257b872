"""Outside agents with a real worker: what is trained, what counts, and what survives a kill."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import pytest
from openai import BadRequestError, OpenAI
from transformers import AutoTokenizer

from evomesh.train.learner import Learner
from tests.support.broker import free_port, is_listening, until
from tests.support.commands import EVOMESH
from tests.support.mesh import Reachable
from tests.support.runners import FETCHER, ended, exported, history, own_agent, start_run, whole_run

TINY = {"base_model": "tiny", "eval_tasks": 4}
shared = OpenAI(api_key="none", max_retries=0)


@pytest.fixture
async def mesh(mesh, novice):
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "EVOMESH_LEASE_SECONDS": 3}
    return mesh


def ask(context, *texts, **options):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    client = shared.with_options(base_url=context.base_url, api_key=context.api_key)
    return client.chat.completions.create(model="gpt-4o", messages=messages, **options).choices[0].message.content


async def test_an_openai_agent_learns_and_its_model_is_published_and_served(mesh, outsider):
    await mesh.start("coordinator", "worker", "publisher", "inference")
    Path("mine.py").write_text("import evomesh" + FETCHER)
    flags = "--base-model tiny --steps 5 --learning-rate 2e-3 --eval-tasks 16 --run-id run --json".split()  # noqa: SIM905
    done = await mesh.command("train", "--agent", "mine.py:fetcher", *flags)
    status = json.loads(done.stdout)
    assert status["baseline_success_rate"] < 0.2 < 0.8 < status["task_success_rate"]
    assert status["metrics"]["sampler_gap"] < 1e-4
    assert status["publication"]["event"]["gate"]["passed"]
    row = (await exported(mesh, "run"))[-1]
    assert len(row["messages"]) - row["prompt_length"] == 5
    assert row["branches"] == []
    assert row["turn_rewards"] == [0, 0, 1]

    client = shared.with_options(base_url=f"{mesh.coordinator.url}/v1")
    prompt = {"model": "run", "messages": row["messages"][: row["prompt_length"]], "temperature": 0}
    served = await asyncio.to_thread(lambda: client.chat.completions.create(**prompt))
    assert served.choices[0].message.content == row["messages"][row["prompt_length"]]["content"]


async def test_a_history_that_is_rewritten_or_branched_trains_each_call_as_it_was_sampled(
    mesh, novice, runners, monkeypatch
):
    trained = []
    update = Learner.update

    def watch(learner, examples, *arguments):
        trained.extend(examples)
        return update(learner, examples, *arguments)

    monkeypatch.setattr(Learner, "update", watch)

    def restless(task, context):
        first = ask(context, "Bring the key.")
        context.reward(0.25)
        ask(context, "Bring the key.", first, "It is in the hall.")
        ask(context, "Bring the key.", "find cup", "It is in the shed.")  # it puts other words in the model's mouth
        ask(context, "Bring the key.", first, "You see: hat.")
        context.reward(0.5, turn=1)
        return {"reward": len(first) % 2, "spans": [{"name": "last", "attributes": {"first": first}}]}

    await mesh.start("coordinator", "worker")
    await runners.start(restless, max_new_tokens=3)
    status = await whole_run(
        mesh, "run", steps=1, batch_size=1, group_size=4, entropy_coef=0.01, system_prompt="Reply", **TINY
    )
    rows = [row for row in await exported(mesh, "run") if row["split"] == "train"]
    assert status["metrics"]["sampler_gap"] < 1e-4
    assert [example.turn.sampled for example in trained] == [ids for row in rows for ids in row["sampled_ids"]]

    decode = AutoTokenizer.from_pretrained(novice).decode
    assert "Reply <|end|> <|start|> user Bring the key . <|end|> <|start|> assistant find cup" in decode(
        trained[2].turn.context
    )
    for row in rows:
        assert row["turn_rewards"][:3] == [0.25, 0.5, 0]
        assert [(branch["turns"], branch["prompt_length"]) for branch in row["branches"]] == [([2], 4), ([3], 4)]
        assert len(row["messages"]) == 5
        assert row["system_prompt"] == "Reply"
        assert row["metadata"]["spans"][0]["name"] == "last"
    assert len(await exported(mesh, "run", form="sft", min_reward=0, split="test")) == 3 * 8


async def test_only_the_attempt_that_counts_is_recorded_and_only_the_models_failures_are_scored(mesh, runners):
    def varied(task, context):
        ask(context, f"Bring the {'cup' if context.attempt == 1 else 'key'}.")
        match task:
            case "flaky" if context.attempt == 1:
                raise ConnectionError
            case "late" if context.attempt == 1:
                asyncio.run(until(lambda: Path("second").exists()))
                return 0.125
            case "late":
                Path("second").touch()
            case "broken":
                raise ValueError("no luck")
            case "chatty":
                context.reward(0.5)
                while ask(context, "Bring the hat.") is not None:
                    pass
            case "wordy":
                ask(context, "key " * 1100)
            case "swallowing":
                with pytest.raises(BadRequestError):
                    ask(context, [{"type": "image_url", "image_url": {"url": "data:,"}}])
            case "greedy":
                ask(context, "Bring the hat.", n=3)
            case "huge":
                ask(context, "x" * 1_000_000)
            case "probing":
                with pytest.raises(BadRequestError):
                    ask(context, "Bring the hat.", logprobs=True)
            case "nan":
                return float("nan")
        return 1

    kinds = ["flaky", "late", "broken", "chatty", "wordy", "swallowing", "nan", "greedy", "huge", "probing"]
    await mesh.start("coordinator", "worker")
    await runners.start(varied, tasks={"train": ["a"], "test": kinds}, attempts=2, max_new_tokens=3)
    status = await whole_run(mesh, "run", algorithm="baseline", horizon=3, env_timeout=2, **TINY | {"eval_tasks": 10})
    rows = {row["task"]["task"]: row for row in await exported(mesh, "run")}
    assert {kind: (row["reward"], row["ending"], row["metadata"]["attempt"]) for kind, row in rows.items()} == {
        "flaky": (1, "done", 2),
        "late": (1, "done", 2),
        "broken": (0, "error", 2),
        "chatty": (0.5, "horizon", 1),
        "wordy": (0, "context_full", 1),
        "swallowing": (0, "error", 1),
        "nan": (0, "error", 2),
        "greedy": (0, "horizon", 1),
        "huge": (0, "context_full", 1),
        "probing": (0, "error", 1),
    }
    assert len(rows["greedy"]["sampled_ids"]) == 1
    assert status["warnings"][:-1] == []
    for kind in ("flaky", "late"):
        assert rows[kind]["messages"][0]["content"] == "Bring the key."
        assert len(rows[kind]["sampled_ids"]) == 1
    assert status["result"]["fitness_metrics"]["eval_errors"] == 4
    assert "count as failures" in status["warnings"][-1]


async def test_mistakes_in_an_agent_end_its_run_with_the_cause(mesh, runners):
    await mesh.start("coordinator", "worker")
    await runners.start(
        lambda task, context: context.resources["p"].format(), name="keyless", resources={"p": "{x}"}, attempts=1
    )
    await runners.start(lambda task, context: None, name="aloof")
    await runners.start(lambda task, context: 1, name="idle", tasks=None)
    for run, (name, fields, cause) in enumerate(
        [
            ("keyless", {"algorithm": "apo"}, "KeyError: 'x'"),
            ("keyless", {"resources": {"q": ""}}, "no resource 'q'. It has: p."),
            ("aloof", {}, "never called the run's model"),
            ("aloof", {"warm_start": 1}, "Imitate a stronger model with teacher"),
            ("idle", {}, "has no tasks"),
        ]
    ):
        status = await whole_run(mesh, f"run-{run}", environment=name, **TINY | fields)
        assert cause in status["error_message"], status["error_message"]
        assert status["attempt"] == 1, status["error_message"]
    status = await whole_run(mesh, "debug", environment="aloof", algorithm="baseline", **TINY)
    assert status["final_reward"] == 0
    assert len(status["warnings"]) == 2


async def test_a_killed_runner_and_a_killed_coordinator_cost_nothing(mesh, broker, outsider, runners):
    port = free_port()
    processes = []
    settings = {"NATS_URL": broker.url, "EVOMESH_HOME": str(mesh.home), "EVOMESH_URL": f"http://127.0.0.1:{port}"}

    def start(*words):
        processes.append(
            subprocess.Popen([*EVOMESH, *words], env=os.environ | settings | {"EVOMESH_LEASE_SECONDS": "3"})
        )
        return processes[-1]

    async def hold_and_kill(process, count):
        for stale in Path().glob("held-*"):
            stale.unlink()
        await until(lambda: len(list(Path().glob("held-*"))) == count)
        process.kill()
        process.wait()

    async def outcome(run):
        assert (await ended(mesh, run))["attempt"] == 1
        return [(row["task_id"], row["sampled_ids"], row["reward"]) for row in await exported(mesh, run)]

    Path("mine.py").write_text("import evomesh" + FETCHER)
    Path("hold").touch()
    serve = ("serve", "coordinator", "--port", str(port))
    run = {"environment": "fetcher", "steps": 2, "batch_size": 1} | TINY
    try:
        coordinator = start(*serve)
        runner = start("runner", "mine.py", "-n", "2")
        await mesh.start("worker")
        mesh.running["coordinator"] = Reachable(settings["EVOMESH_URL"])
        await until(lambda: is_listening(port))
        await until(lambda: mesh.coordinator.metric("evomesh_runners"))
        await start_run(mesh, "shaken", **run)
        await hold_and_kill(runner, 2)
        runner = start("runner", "mine.py")
        await hold_and_kill(coordinator, 4)
        Path("hold").unlink()  # the agents go on, and find nobody at the endpoint
        start(*serve)
        await until(lambda: is_listening(port))
        shaken = await outcome("shaken")
        await start_run(mesh, "calm", **run)
        assert shaken == await outcome("calm")
        assert None not in [reward for *_, reward in shaken]

        listed = (await mesh.coordinator.http.get("/agentgym/rollouts?run_id=shaken")).json()["rollouts"]
        details = [
            (await mesh.coordinator.http.get(f"/agentgym/rollouts/{rollout['id']}")).json() for rollout in listed
        ]
        assert [history(rollout).count("succeeded") for rollout in details] == [1] * (4 + 2 * 8 + 4)
        assert [history(rollout)[0] for rollout in details].count("unresponsive") == 2
        runner.terminate()
        assert await asyncio.to_thread(runner.wait) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()


async def test_a_run_that_loses_its_worker_or_its_broker_goes_on(mesh, broker, runners):
    async def held(count):
        await until(lambda: len(list(Path().glob("held-*"))) == count)

    await mesh.start("coordinator", "worker")
    await runners.serve(own_agent(FETCHER))
    Path("hold").touch()
    await start_run(mesh, "run", environment="fetcher", algorithm="baseline", **TINY)
    await held(4)
    await mesh.stop("worker")
    await mesh.start("worker")
    await held(8)
    broker.kill(lose_store=True)
    Path("hold").unlink()
    broker.start()
    status = await ended(mesh, "run")
    listed = (await mesh.coordinator.http.get("/agentgym/rollouts")).json()["rollouts"]
    assert status["attempt"] == 2
    assert status["result"]["fitness_metrics"]["eval_tasks"] == 4
    assert [(rollout["status"], rollout["attempt"]) for rollout in listed] == [("succeeded", 1)] * 4 + [
        ("cancelled", 1)
    ] * 4


async def test_an_agent_is_watched_promoted_and_talked_to_like_any_environment(mesh, outsider, runners):
    await mesh.start("coordinator", "worker", "controller", "publisher", "inference", AGENTGYM_BASE_MODEL="tiny")
    await runners.serve(own_agent(FETCHER))
    training = {"batch_size": 2, "learning_rate": 2e-3, "eval_tasks": 8}
    request = {
        "environment": "fetcher",
        "population_size": 2,
        "budget": 12_000,
        "validation_tasks": 8,
        "training": training,
    }
    response = await mesh.coordinator.http.post(
        "/agentgym/populations", json=request | {"genes": {"learning_rate": [2e-3, 3e-3]}}
    )
    assert response.is_success, response.text
    champion = (await outsider.wait("champion.changed", timeout=120))["training_run_id"]
    done = await mesh.command("chat", "fetcher", "Bring the key.", "--max-new-tokens", 2, "--json")
    assert json.loads(done.stdout)["model"] == champion
    assert (await mesh.coordinator.http.get("/v1/models")).json()["data"][0]["id"] == "fetcher"
