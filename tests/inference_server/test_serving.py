"""The inference server behind the coordinator: batching, adapters, champions, limits and failures."""

import asyncio
import subprocess
import sys
import weakref
from itertools import groupby

import openai
import pytest
from openai import AsyncOpenAI

from evomesh.core.completions import ChatRequest, SamplingOptions
from evomesh.model.checks import ModelTooLarge
from evomesh.model.engines import tree
from evomesh.model.serving import scheduler
from evomesh.model.serving.models import LoadedModel
from rl_coordinator import model_calls
from tests.support import models
from tests.support.agents import decided, order, report, teach
from tests.support.bigram import ANSWER, bigram_model
from tests.support.broker import until
from tests.support.mesh import Running
from tests.support.runners import ended, exported, whole_run

OPENING = models.solved(1)[0][:-6]
ENDLESS = {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": 90_000}
SHORT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
async def mesh(mesh, novice, tmp_path):
    mesh.settings["EVOMESH_MODEL_ALIASES"] = {"tiny": novice, "bigram": bigram_model(tmp_path / "bigram")}
    await mesh.start("coordinator", "worker", "inference")
    return mesh


@pytest.fixture
async def create(mesh):
    async with AsyncOpenAI(base_url=f"{mesh.coordinator.url}/v1", api_key="none", max_retries=0) as client:
        yield client.chat.completions.create


async def untrained(mesh, run_id="run", base_model="bigram", **settings):
    settings = {"algorithm": "baseline", "eval_tasks": 1, "horizon": 1} | settings
    status = await whole_run(mesh, run_id, environment="fetch", base_model=base_model, **settings)
    assert status["status"] == "completed", status["error_message"]


def metric_is(mesh, value, name, **labels):
    async def reached():
        return await mesh.inference.metric(f"evomesh_serving_{name}", **labels) == value

    return until(reached)


def text(completion):
    return completion.choices[0].message.content


@pytest.mark.slow
def test_it_costs_no_torch_until_the_first_call():
    code = "import sys, inference_server.service; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_it_serves_side_by_side_while_a_run_trains_and_that_run_too(mesh, outsider, create):
    await mesh.train("run", steps=1, eval_tasks=1)
    await ended(mesh, "run")
    await mesh.train("long", steps=100_000, patience=100_000, early_stopping=0)
    await outsider.wait("train.progress", "long")

    asked = [create(model="run", messages=OPENING, seed=seed % 6, temperature=2) for seed in range(12)]
    together = [text(reply) for reply in await asyncio.gather(*asked)]
    assert together[:6] == together[6:], "the same seed gives the same reply"
    assert len(set(together)) > 1, "other seeds give other replies"
    steps = await mesh.worker.metric("evomesh_step_duration_seconds_count")
    while await mesh.worker.metric("evomesh_step_duration_seconds_count") < steps + 3:  # each replaces the checkpoint
        assert text(await create(model="long", messages=OPENING))
    assert await mesh.inference.metric("evomesh_serving_bases") == 1
    with pytest.raises(openai.NotFoundError, match="There is no run 'gpt 4o'") as refused:
        await create(model="gpt 4o", messages=OPENING)
    assert refused.value.code == "model_not_found"


@pytest.mark.parametrize("kind", ["llama", "diffllama"])
async def test_adapters_of_any_rank_share_a_base_and_each_answers_as_in_its_test(mesh, create, tmp_path, kind):
    await asyncio.to_thread(models.random_model, tmp_path / "random", kind)
    await mesh.stop("worker", "inference")
    await mesh.start("worker", "inference", EVOMESH_MODEL_ALIASES={"tiny": tmp_path / "random"})
    imitation = {"algorithm": "sft", "steps": 4, "learning_rate": 0.02, "eval_tasks": 1, "horizon": 1}
    runs = {"small": {"lora_rank": 2}, "large": {"lora_rank": 8}, "whole": {"tune": "all"}}
    for run_id, settings in runs.items():
        await mesh.train(run_id, max_new_tokens=6, **imitation, **settings)
    await untrained(mesh, "base", "tiny", max_new_tokens=6)

    expected = {}
    for run_id in ["base", *runs]:
        episode = (await exported(mesh, run_id, split="test"))[-1]
        *prompt, reply = episode["messages"][: episode["prompt_length"] + 1]
        expected[run_id] = reply["content"]
    assert len(set(expected.values())) == 4
    order = list(expected) * 3
    replies = await asyncio.gather(*(create(model=run, messages=prompt, temperature=0, max_tokens=6) for run in order))
    assert [text(reply) for reply in replies] == [expected[run_id] for run_id in order]
    assert await mesh.inference.metric("evomesh_serving_models") == 4
    assert await mesh.inference.metric("evomesh_serving_bases") == 2

    assert mesh.inference.process._runtime.unload_idle(for_seconds=0)
    assert await mesh.inference.metric("evomesh_serving_models") == 0
    assert text(await create(model="large", messages=prompt, temperature=0, max_tokens=6)) == expected["large"]


async def test_requests_join_a_running_batch_share_prefixes_and_stop_when_their_client_hangs_up(
    mesh, create, monkeypatch
):
    await untrained(mesh)
    await untrained(mesh, "other", thinking=True)
    passes = []  # the tokens of each
    compute = tree.tree_states

    def watch(model, prefixes, wanted, activations, cache=None, states=None):
        passes.append(len(prefixes) - cache.nodes if cache else 0)
        return compute(model, prefixes, wanted, activations, cache, states)

    monkeypatch.setattr(tree, "tree_states", watch)
    endless = await create(model="run", stream=True, **ENDLESS)
    assert [(await anext(endless)).choices[0].delta.content for _ in range(3)] == [None, " on", " and"]

    passes.clear()
    long_prompt = [{"role": "system", "content": "x" * 1000}, {"role": "user", "content": "Hi"}]
    assert text(await create(model="run", messages=long_prompt)) == ANSWER
    assert max(passes) == scheduler._PREFILL_TOKENS + 1, "a piece of the prompt, beside the endless reply's token"
    passes.clear()
    assert text(await create(model="run", messages=[long_prompt[0], {"role": "user", "content": "Ho"}])) == ANSWER
    assert max(passes) < 20
    assert text(await create(model="other", **SHORT)) == ANSWER, "another model gets its turn"

    await endless.close()
    await metric_is(mesh, 1, "requests_total", outcome="cancelled")
    with pytest.raises(openai.APITimeoutError):
        await create(model="run", timeout=0.3, **ENDLESS)
    await metric_is(mesh, 2, "requests_total", outcome="cancelled")
    assert text(await create(model="run", **SHORT)) == ANSWER
    before = await mesh.inference.metric("evomesh_serving_tokens_total", kind="sampled")
    assert text(await create(model="run", **SHORT)) == ANSWER
    assert await mesh.inference.metric("evomesh_serving_tokens_total", kind="sampled") == before + 6
    assert await mesh.inference.metric("evomesh_serving_first_token_seconds_count") == 7
    assert await mesh.inference.metric("evomesh_serving_tokens_per_second_count") == 5


async def test_a_reply_that_met_its_stop_string_is_not_sampled_further_beside_another(mesh, create):
    await untrained(mesh)
    assert text(await create(model="run", **SHORT)) == ANSWER
    (model,) = mesh.inference.process._runtime.models
    request = ChatRequest(**SHORT, stop=["sunny"])
    turn = model.encode(request, SamplingOptions(), "seed")
    sampling = model.sampling(100)
    model.engine.fork().sample([turn], sampling, lambda: None)
    assert model.decode(request, turn).message["content"] == "It is "
    assert sampling.finished(turn)


async def test_an_idle_model_is_freed_for_one_that_does_not_fit_beside_it(mesh, create, monkeypatch):
    await untrained(mesh)
    await untrained(mesh, "other", "tiny")
    assert text(await create(model="run", **SHORT)) == ANSWER
    base = weakref.ref(mesh.inference.process._runtime.models[0].base)
    load = LoadedModel.load

    def load_if_there_is_room(*arguments):
        if base():
            raise ModelTooLarge("Too large.")
        return load(*arguments)

    monkeypatch.setattr(LoadedModel, "load", load_if_there_is_room)
    assert (await create(model="other", messages=OPENING)).model == "other"


async def test_the_queue_is_bounded_and_what_cannot_be_honoured_is_refused(mesh, create, monkeypatch):
    await mesh.stop("inference")
    await mesh.start("inference", EVOMESH_SERVING_QUEUE=2)
    monkeypatch.setattr(scheduler, "_MAX_BATCH", 1)
    await untrained(mesh)
    endless = await create(model="run", stream=True, **ENDLESS)
    waiting = asyncio.create_task(create(model="run", **SHORT))
    await metric_is(mesh, 1, "queue_depth")
    with pytest.raises(openai.RateLimitError, match="EVOMESH_SERVING_QUEUE"):
        await create(model="run", stream=True, **SHORT)
    await endless.close()
    assert text(await waiting) == ANSWER
    await metric_is(mesh, 0, "open_requests")
    with pytest.raises(openai.RateLimitError):
        await create(model="run", n=3, timeout=20, **ENDLESS)
    await metric_is(mesh, 0, "open_requests")

    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "logprobs": False, "top_p": 0.9}
    assert text(await create(model="run", **SHORT, **harmless)) == ANSWER
    for wrong, words in (
        ({"extra_body": {"mirostat": 1, "best_of": 2}}, "leave them out: best_of, mirostat"),
        ({"extra_body": {"chat_template_kwargs": {"today": 1}}}, "chat_template_kwargs.today"),
        ({"top_p": 2}, "top_p"),
        ({"logit_bias": {"9999": 1}}, "token ids are below"),
        ({"tool_choice": "required"}, "not in `tools`"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "can't be enforced"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            await create(model="run", stream=True, **SHORT, **wrong)


async def test_a_promotion_a_rollback_and_a_lost_controller_fail_no_request(mesh, outsider, create):
    await mesh.stop("worker")
    await mesh.start("controller", "worker", EVOMESH_PLUGINS=".")
    await report(outsider, [0.3], environment="school", base_model="tiny")
    await teach(mesh, outsider, "fair", "rope")
    await decided(mesh, "gate_passed", "fair")
    answers = []

    async def keep_asking():
        while True:
            reply = await create(model="school", messages=[{"role": "user", "content": "map"}], temperature=0)
            answers.append((reply.model, text(reply) == "hut"))
            await asyncio.sleep(0.02)

    async def served_by(run_id):
        count = len(answers) + 2
        await until(lambda: asking.done() or (len(answers) > count and answers[-1][0] == run_id))
        assert not asking.done(), asking.exception()

    asking = asyncio.create_task(keep_asking())
    await teach(mesh, outsider, "good", "rope map")
    await served_by("good")
    await order(mesh, "champions/rollback", environment="school")
    await served_by("fair")
    await mesh.stop("controller")
    await served_by("fair")
    asking.cancel()
    assert [answer for answer, _ in groupby(answers)] == [("fair", False), ("good", True), ("fair", False)]


async def test_a_stream_outlives_its_server_and_without_any_the_error_says_what_to_start(mesh, create, monkeypatch):
    await untrained(mesh)
    stream = await create(model="run", stream=True, **ENDLESS | {"max_tokens": 600})
    pieces = [(await anext(stream)).choices[0].delta.content for _ in range(3)]
    first = mesh.running.pop("inference")
    mesh.running["inference"] = Running(type(first.process)(first.process.settings))
    await first.stop()
    pieces += [chunk.choices[0].delta.content async for chunk in stream]
    assert "".join(filter(None, pieces)) == " on and" * 300
    assert await mesh.inference.metric("evomesh_serving_requests_total", outcome="completed") == 1

    monkeypatch.setattr(model_calls, "_WAIT_FOR_SERVER_SECONDS", 0.3)
    stream = await create(model="run", stream=True, **ENDLESS)
    await mesh.stop("inference")
    with pytest.raises(openai.APIError, match="evomesh serve inference"):
        await asyncio.gather(*[asyncio.sleep(0) async for _ in stream])
    with pytest.raises(openai.InternalServerError, match="evomesh serve inference"):
        await create(model="run", **SHORT)


async def test_in_a_run_text_is_streamed_through_the_runners_proxy_and_a_stream_left_early_is_a_turn(
    mesh, runners, monkeypatch
):
    monkeypatch.setenv("SOME_API_KEY", "a-secret-that-starts-the-proxy")
    seen = []

    async def impatient(task, context):
        assert not context.base_url.startswith(mesh.coordinator.url)
        async with AsyncOpenAI(base_url=context.base_url, api_key=context.api_key) as client:
            stream = await client.chat.completions.create(model="any", stream=True, **ENDLESS)
            await anext(stream)
            seen.append((await anext(stream)).choices[0].delta.content)
            await stream.close()
        return 1

    await runners.start(impatient, max_new_tokens=300)
    status = await whole_run(mesh, "run", base_model="bigram", algorithm="baseline", eval_tasks=1)
    assert status["task_success_rate"] == 1
    assert seen == [" on"]
    assert [len(ids) for ids in (await exported(mesh, "run"))[0]["sampled_ids"]] == [300]
