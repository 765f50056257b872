"""The endpoint, as the real OpenAI client meets it: with a model of ours, and in front of an outside server."""

import asyncio
import json
import re
import sys
import threading
from argparse import Namespace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from openai import AsyncOpenAI

from evomesh.cli.own_agent import OwnAgent
from tests.support import models
from tests.support.broker import ROOT, until
from tests.support.runners import NO_FLAGS, calls, ended, exported, model_server, start_run, whole_run

TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": {"properties": {"thing": {"type": "string"}}}}}
]
OPENING = models.solved(1)[0][:-6]


@pytest.fixture
async def base_client():
    async with AsyncOpenAI(api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
async def attempts(mesh, novice, runners, base_client):
    """`start` begins a run, and returns a client for each of its two attempts. They last until `finish`."""
    contexts = []
    finishing = threading.Event()

    async def idle_agent(task, context):
        contexts.append(context)
        await until(finishing.is_set)
        return 1

    async def start(settings=None, base_model="tiny"):
        await mesh.start("coordinator", "worker", EVOMESH_MODEL_ALIASES={"tiny": novice}, **settings or {})
        await runners.start(idle_agent, max_new_tokens=8)
        await start_run(mesh, "run", algorithm="baseline", base_model=base_model, eval_tasks=2, horizon=99)
        await until(lambda: len(contexts) == 2)
        return [base_client.with_options(base_url=context.base_url, api_key=context.api_key) for context in contexts]

    async def finish(count=2):
        """Returns the trajectories of the first `count` attempts."""
        finishing.set()
        assert (await ended(mesh, "run"))["status"] == "completed"
        rows = {row["metadata"]["rollout_id"]: row for row in await exported(mesh, "run")}
        return [rows[context.rollout_id] for context in contexts[:count]]

    return SimpleNamespace(start=start, finish=finish)


async def test_a_key_is_good_for_its_own_attempt_alone_and_while_it_lasts(attempts):
    first, second = await attempts.start()
    arguments = {"model": "gpt-4o", "messages": OPENING}
    later = str(first.base_url).replace("/attempts/1/", "/attempts/2/")
    for client in (
        second.with_options(api_key=first.api_key),
        first.with_options(base_url=later),
        first.with_options(api_key="none"),
    ):
        for request in (
            partial(client.chat.completions.create, **arguments),
            client.models.list,
            partial(client.post, "/spans", cast_to=object, body=[]),
        ):
            with pytest.raises(openai.AuthenticationError) as refused:
                await request()
            assert refused.value.code == "invalid_api_key"
    await first.chat.completions.create(**arguments)
    assert [len(row["sampled_ids"]) for row in await attempts.finish()] == [1, 0]
    with pytest.raises(openai.PermissionDeniedError, match="is over"):
        await first.chat.completions.create(**arguments)


async def test_parameters_streaming_usage_and_errors_are_openais(attempts):
    client, _ = await attempts.start()
    create = client.chat.completions.create
    arguments = {"model": "gpt-4o", "messages": OPENING, "temperature": 2, "top_p": 0.1}

    whole = await create(**arguments, extra_body={"anything": 1})
    text = whole.choices[0].message.content
    verb, thing = text.split()
    assert whole.model == "tiny"
    assert whole.choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens == 3
    three = await create(**arguments, n=3)
    assert [choice.message.content for choice in three.choices] == [text] * 3  # the run is greedy
    assert (await client.models.list()).data[0].id == "tiny"

    async with client.chat.completions.stream(**arguments, stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()
    assert streamed.choices[0].message.content == text
    assert streamed.usage == whole.usage

    stopped = await create(**arguments, stop=thing[1:])
    assert stopped.choices[0].message.content == f"{verb} {thing[0]}"
    assert stopped.choices[0].finish_reason == "stop"
    assert stopped.usage.completion_tokens == 2
    cut = await create(**arguments, max_tokens=1)
    assert cut.choices[0].message.content == verb
    assert cut.choices[0].finish_reason == "length"

    odd_schemas = [{"properties": {"x": True}, "required": None}, None]
    odd_tools = [{"type": "function", "function": {"name": "f", "parameters": schema}} for schema in odd_schemas]
    await create(**arguments, tools=odd_tools)
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in OPENING]
    in_parts[0]["role"] = "developer"
    assert (await create(model="x", messages=in_parts)).usage == whole.usage
    await create(**arguments, extra_headers={"x-stainless-retry-count": "1"})  # gets the earlier call's completion

    for wrong, words in (
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages.0.role"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.function: required"),
        ({"logprobs": True}, "`logprobs` is not supported"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": [{"role": "user", "content": "key " * 1100}]}, "maximum context length is 1024"),
        ({"messages": [{"role": "user", "content": "x" * 1_000_000}]}, "over the limit"),
    ):
        with pytest.raises(openai.BadRequestError, match=re.escape(words)) as refused:
            await create(**arguments | wrong)
        assert refused.value.type == "invalid_request_error"
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="This endpoint has POST /chat/completions"):
        await client.completions.create(model="gpt-4o", prompt="Hi")
    assert len((await attempts.finish())[0]["sampled_ids"]) == 9


async def test_an_outside_server_is_fronted_with_the_operators_key_model_and_parameters(mesh, attempts):
    given_up = threading.Event()
    failures = [(429, {"error": {"message": "slow down"}}), (503, {})]

    def script(body):
        match body["messages"][-1]["content"]:
            case "busy" if failures:
                return failures.pop()
            case "forbidden":
                return 401, {"error": {"message": "Wrong key: sk-operators-own"}}
            case "slow":
                given_up.wait(30)
            case "odd":
                return 200, {"choices": []}
        return {"content": "<think>Hm.</think>So.", "tool_calls": calls(("find", {"thing": 'a"b'}), ("find", {}))}

    with model_server(script) as server:
        config = {"url": server.url, "model": "big", "api_key": "sk-operators-own", "parameters": {"temperature": None}}
        good, bad = await attempts.start({"EVOMESH_MODEL_SERVERS": {"teacher": config}}, base_model="teacher")
        arguments = {"model": "gpt-4o", "temperature": 0.3, "tools": TOOLS, "tool_choice": "required"}
        with pytest.raises(openai.APITimeoutError):
            await good.chat.completions.create(messages=[{"role": "user", "content": "slow"}], timeout=0.3, **arguments)
        await until(lambda: server.requests)
        given_up.set()
        async with good.chat.completions.stream(messages=[{"role": "user", "content": "busy"}], **arguments) as stream:
            reply = (await stream.get_final_completion()).choices[0].message
        for content, kind in (("forbidden", openai.BadRequestError), ("odd", openai.InternalServerError)):
            with pytest.raises(kind, match="The model server teacher") as refused:
                await bad.chat.completions.create(messages=[{"role": "user", "content": content}], **arguments)
            assert "operators-own" not in str(refused.value)
        (recorded,) = await attempts.finish(count=1)

    assert reply.content == "So."
    assert reply.reasoning_content == "Hm."
    assert [json.loads(call.function.arguments) for call in reply.tool_calls] == [{"thing": 'a"b'}, {}]
    sent = server.requests[3]
    assert sent["headers"]["Authorization"] == "Bearer sk-operators-own"
    assert sent["model"] == "big"
    assert sent["tool_choice"] == "required"
    assert not sent.keys() & {"temperature", "stream", "max_completion_tokens"}
    assert recorded["tools"] == TOOLS
    assert recorded["messages"][0]["content"] == "busy"
    assert recorded["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"thing": 'a"b'}
    assert recorded["branches"] == []
    assert len(await exported(mesh, "run")) == 2, "the episode that met the server's outage was played again"


async def test_the_openai_agents_example_is_recorded_whole_and_teaches_a_model(mesh, novice, runners, monkeypatch):
    def teacher(body):
        count, item = re.search(r"do (\d+) of the item '(\w+)'", body["messages"][1]["content"]).groups()
        match [message["content"] for message in body["messages"] if message["role"] == "tool"]:
            case []:
                return {
                    "content": None,
                    "reasoning_content": "First the price.",
                    "tool_calls": calls(("price", {"item": item})),
                }
            case [price]:
                return {
                    "reasoning": "Then the product.",
                    "tool_calls": calls(("multiply", {"a": int(count), "b": int(price)})),
                }
            case [_, total]:
                return f"They cost {total} dollars."

    monkeypatch.setattr(sys, "path", list(sys.path))
    with model_server(teacher) as server:
        settings = {
            "EVOMESH_MODEL_SERVERS": {"teacher": {"url": server.url}},
            "EVOMESH_MODEL_ALIASES": {"tiny": novice},
        }
        await mesh.start("coordinator", "worker", **settings)
        example = [str(ROOT / "examples/shopkeeper.py")]
        await runners.serve(await asyncio.to_thread(OwnAgent, Namespace(**NO_FLAGS), example, None, is_command=False))
        shop = {"environment": "shopkeeper", "eval_tasks": 4}
        status = await whole_run(
            mesh, "lessons", base_model="teacher", algorithm="baseline", eval_split="train", **shop
        )
        assert "can't be trained" in (await whole_run(mesh, "no", base_model="teacher", **shop))["error_message"]
    assert status["task_success_rate"] == 1
    assert status["warnings"] == []

    assert (await mesh.command("export", "--run-id", "lessons", "-o", "rows.jsonl")).returncode == 0
    row = json.loads(Path("rows.jsonl").read_text().splitlines()[0])
    assert row["system_prompt"].startswith("Use the tools")
    assert row["split"] == "train"
    assert row["branches"] == []
    assert [tool["function"]["name"] for tool in row["tools"]] == ["price", "multiply"]
    thoughts = [message.get("reasoning_content") for message in row["messages"] if message["role"] == "assistant"]
    assert thoughts == ["First the price.", "Then the product.", None]
    student = await whole_run(
        mesh, "student", base_model="tiny", algorithm="sft", trajectories_from="lessons", steps=1, **shop
    )
    assert student["status"] == "completed", student["error_message"]
    assert student["metrics"]["trained_tokens"] > 0


async def test_the_endpoint_of_runs_follows_the_runs_thinking_and_its_room_for_a_reply(mesh, base_client, tmp_path):
    tokenizer = await asyncio.to_thread(models.word_tokenizer)
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template += "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
    models.random_model(tmp_path / "model", tokenizer=tokenizer)
    await mesh.start("coordinator", "worker", "inference", EVOMESH_MODEL_ALIASES={"tiny": str(tmp_path / "model")})
    settings = {"algorithm": "baseline", "eval_tasks": 1, "horizon": 1, "thinking": True, "max_new_tokens": 200}
    assert (await whole_run(mesh, "run", environment="fetch", base_model="tiny", **settings))["status"] == "completed"
    create = base_client.with_options(base_url=f"{mesh.coordinator.url}/v1").chat.completions.create

    as_trained = await create(model="run", messages=OPENING, max_tokens=2)
    without = await create(model="run", messages=OPENING, max_tokens=2, reasoning_effort="none")
    assert as_trained.usage.prompt_tokens == without.usage.prompt_tokens + 1
    assert as_trained.choices[0].message.content == ""
    with pytest.raises(openai.BadRequestError, match="the reply may take 200"):
        await create(model="run", messages=[{"role": "user", "content": "key " * 400}])


async def test_outside_servers_are_bounded_and_understood_in_their_own_dialects(attempts):
    broken = {"index": 0, "message": {"role": "assistant", "content": "Half"}, "finish_reason": "error"}
    failures = [(200, {"error": {"code": 502, "message": "Provider error"}}), (200, {"choices": [broken]})]

    def script(body):
        match body["messages"][-1]["content"]:
            case "OpenRouter" if failures:
                return failures.pop()
            case "OpenAI" if "max_tokens" in body:
                return 400, {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens'."}}
            case "llama.cpp":
                return 400, {"error": {"message": "the request exceeds the available context size"}}
        return "Whole"

    def ask(client, server):
        return client.chat.completions.create(model="any", messages=[{"role": "user", "content": server}], max_tokens=5)

    with model_server(script) as server:
        good, full = await attempts.start({"EVOMESH_MODEL_SERVERS": {"big": {"url": server.url}}}, base_model="big")
        replies = [(await ask(good, name)).choices[0].message.content for name in ("Ollama", "OpenRouter", "OpenAI")]
        with pytest.raises(openai.BadRequestError) as refused:
            await ask(full, "llama.cpp")
        errors = [row["error"] for row in await attempts.finish()]
    assert replies == ["Whole"] * 3
    assert refused.value.code == "context_length_exceeded"
    assert errors == [None, None]
    assert server.requests[0]["max_tokens"] == 5
    assert server.requests[-2]["max_completion_tokens"] == 5
