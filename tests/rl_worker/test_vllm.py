"""Runs that sample on a vLLM server, and champions that are pushed to one."""

import asyncio
import json
import shutil
from contextlib import closing
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
import torch

from evomesh.core.completions import ChatRequest
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.model_servers import VllmServer
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.model.sampler import decode_completion, encode_request
from evomesh.model.sampling import SamplingParams, Turn
from evomesh.model.vllm import adapter
from evomesh.model.vllm.sampler import VllmSampler
from evomesh.train import learner
from rl_coordinator import champion_push
from tests.support.agents import decided, order, report, teach
from tests.support.bigram import bigram_model
from tests.support.broker import until
from tests.support.models import load_policy, random_model
from tests.support.runners import ended
from tests.support.vllm import vllm

ADAPTERS = Path("adapters")


@pytest.fixture
def server(novice):
    with vllm(novice) as server:
        yield server


@pytest.fixture
def mesh(mesh, novice, server):
    servers = {"tiny": {"url": server.url, "folder": ADAPTERS, "champions": True}}
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice, "other": novice}, "EVOMESH_VLLM_SERVERS": servers}
    return mesh


def sampler_for(server, policy):
    return closing(VllmSampler(VllmServer(url=server.url, folder=ADAPTERS), policy, "run", lambda: None))


def take_step(policy, sampler, version, size=0.05):
    for parameter in policy.parameters.values():
        parameter.data += size * torch.randn_like(parameter)
    sampler.load_weights(version)
    sampler.unpin(sampler.pin())


def step_metrics(outsider, run_id, name):
    steps = [event for event in outsider.events("train.progress") if event["training_run_id"] == run_id]
    return [event["metrics"].get(name) for event in steps]


async def test_a_run_learns_on_the_server_through_a_restart_and_leaves_nothing_there(mesh, outsider, server):
    def restart_once(body):
        if "-2-" in body["model"] and body["temperature"] == 1:
            server.before_sampling = lambda _: None
            server.restart()

    server.before_sampling = restart_once
    await mesh.start("coordinator", "worker")
    await mesh.train("run")
    status = await ended(mesh, "run")
    assert status["baseline_success_rate"] < 0.3 < 0.8 < status["task_success_rate"]
    assert (status["sampler"], status["attempt"]) == ("vllm", 1)
    assert max(filter(None, step_metrics(outsider, "run", "sampler_gap"))) < 1e-3
    assert len(server.loads) == len(set(server.loads)) + 1, "each version has its own name, and one came twice"
    assert server.most_adapters == 1
    await until(lambda: not server.adapters and not list(ADAPTERS.iterdir()))

    await mesh.train("whole", tune="all", steps=1, eval_tasks=1, learning_rate=1e-5)
    status = await ended(mesh, "whole")
    assert status["sampler"] == "local"
    assert any("takes only adapters" in warning for warning in status["warnings"])


async def test_sampling_ahead_is_corrected_for_and_a_killed_run_resumes_at_the_same_lag(
    mesh, outsider, server, monkeypatch
):
    weights = []
    importance_weights = learner._importance_weights
    monkeypatch.setattr(
        learner,
        "_importance_weights",
        lambda *given, **more: weights.append(importance_weights(*given, **more)) or weights[-1],
    )
    settings = {"sampling_lag": 2, "steps": 5, "batch_size": 2, "eval_tasks": 2, "validate_every": 0}
    await mesh.start("coordinator", "worker")
    await mesh.train("calm", **settings)
    calm = await ended(mesh, "calm")
    assert any((each < 0.9).any() and (each > 1.1).any() for each in weights)
    assert max(each.max() for each in weights) <= 2

    record = type(mesh.worker.process)._send_report

    async def stop_after_two_steps(worker, lease, sent):
        await record(worker, lease, sent)
        if lease.attempt == 1 and getattr(sent, "batch", None) and sent.batch.step == 2:
            raise RuntimeError("killed")

    monkeypatch.setattr(type(mesh.worker.process), "_send_report", stop_after_two_steps)
    await mesh.train("killed", **settings)
    killed = await ended(mesh, "killed")
    assert (calm["attempt"], killed["attempt"]) == (1, 2)
    await outsider.wait("train.completed", "killed")
    for run_id in ("calm", "killed"):
        assert step_metrics(outsider, run_id, "sampling_lag") == [0, 1, 2, 2, 2]
    first, second = (
        Artifacts(mesh.home).read(f"{status['result']['model_key']}/adapter_model.safetensors")
        for status in (calm, killed)
    )
    assert first == second

    await mesh.train("elsewhere", base_model="other", **settings)
    assert "EVOMESH_VLLM_SERVERS" in (await ended(mesh, "elsewhere"))["error_message"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"ignores_adapters": True}, "stale adapter or prefix cache, or ignores"),
        ({"keeps_first_adapter": True}, "stale adapter or prefix cache, or ignores"),
        ({"cache_key": lambda name, path: "one for all"}, "stale adapter or prefix cache"),
        ({"processes_logprobs": False}, "--logprobs-mode processed_logprobs"),
        ({"max_rank": 4}, "greater than max_lora_rank"),
    ],
)
def test_a_server_that_would_train_the_run_wrongly_fails_it(server, novice, fault, words):
    vars(server).update(fault)
    policy = load_policy(novice)

    def take_two_steps():
        with sampler_for(server, policy) as sampler:
            for version in (1, 2):
                take_step(policy, sampler, version)

    with pytest.raises(Invalid, match=words):
        take_two_steps()
    assert not server.adapters


def test_an_ignored_adapter_shows_even_where_rounding_is_larger_than_its_effect(server, novice):
    for parameter in server.base.parameters():  # as if it computed with fewer bits
        parameter.data += 1e-3 * torch.randn_like(parameter)
    policy = load_policy(novice)
    with sampler_for(server, policy) as sampler:
        take_step(policy, sampler, 1, size=0.003)
        assert policy.context_limit == 500
    server.ignores_adapters = True
    with sampler_for(server, policy) as sampler, pytest.raises(Invalid, match="change nothing"):
        take_step(policy, sampler, 2, size=0.003)


def test_a_crashed_engine_is_waited_for_though_its_server_still_answers(server, novice):
    policy = load_policy(novice)
    with sampler_for(server, policy) as sampler:
        server.crashed_for = 4
        take_step(policy, sampler, 1)
        assert len(server.adapters) == 1


def test_a_server_that_comes_back_different_fails_the_run(server, novice):
    policy = load_policy(novice)
    with sampler_for(server, policy) as sampler:
        take_step(policy, sampler, 1)
        server.restart()
        server.ignores_adapters = True
        with pytest.raises(Invalid, match="samples differently"):
            sampler.sample([Turn([3, 4], Random(0))], SamplingParams(1, 4, policy.chat.stop_ids), lambda: None)


def test_an_attempt_that_ends_late_leaves_its_successors_adapter(server, novice):
    policy = load_policy(novice)
    with sampler_for(server, policy) as first:
        first.pin()
        with sampler_for(server, policy) as second:
            name = second.pin().name
            first.close()
            assert list(server.adapters) == [folder.name for folder in ADAPTERS.iterdir()] == [name]


async def test_retries_count_from_the_first_failure_since_the_last_progress(monkeypatch):
    failures = [(1000, 0), (1500, 0), (2000, 1), (2500, 1), (2700, 1), (9000, 2)]  # the time and the progress

    async def fail():
        state.now, state.progress = failures.pop(0)
        raise Unavailable("Down.")

    state = SimpleNamespace(now=0, progress=0, monotonic=lambda: state.now)
    monkeypatch.setattr(adapter, "time", state)
    with pytest.raises(Unavailable):
        await adapter.with_retries(fail, lambda: state.progress)
    assert state.now == 2700


def test_a_server_with_another_model_is_refused(server, tmp_path):
    random_model(tmp_path / "other")
    with pytest.raises(Invalid, match=r"is not .*, or another revision"):
        sampler_for(server, load_policy(tmp_path / "other"))


def test_schemas_stop_strings_and_streams_work_on_the_server(tmp_path):
    policy = load_policy(bigram_model(tmp_path / "bigram"))
    sampling = SamplingParams(0.7, 30, policy.chat.stop_ids)
    deltas = []
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], [2], {"a": 3}]}}}
    messages = [{"role": "user", "content": "Hi"}]
    requests = [
        ChatRequest(messages=messages, parameters={"response_format": schema}),
        ChatRequest(messages=messages, stop=["sunny"], on_delta=deltas.append),
    ]
    turns = [encode_request(policy, request, "", sampling) for request in requests]
    with vllm(tmp_path / "bigram") as server, sampler_for(server, policy) as sampler:
        sampler.sample(turns, sampling, lambda: None)
    as_json, stopped = (decode_completion(policy, *pair, sampling) for pair in zip(requests, turns, strict=True))
    assert json.loads(as_json.message["content"]) in ([1], [2], {"a": 3})
    assert (stopped.message["content"], stopped.completion_tokens) == ("It is ", 3)
    assert [delta.text for delta in deltas] == ["It", " i", "s"], "an s might have begun the stop string"
    scored = policy.engine.score(turns, 0.7).logprobs_T.tolist()
    assert scored == pytest.approx([logprob for turn in turns for logprob in turn.logprobs], abs=1e-4)


async def test_the_champion_follows_promotions_rollbacks_and_restarts(mesh, outsider, server, monkeypatch):
    def has(status):
        return until(lambda: server.adapters.get("school", [""])[0].endswith(status["id"]))

    async def run(run_id):
        return await outsider.ask("record", {"run_id": run_id})

    monkeypatch.setattr(champion_push, "_EVERY_SECONDS", 0.1)
    await mesh.start("coordinator", "controller")
    await mesh.start("worker", EVOMESH_PLUGINS=".", EVOMESH_VLLM_SERVERS={})
    await report(outsider, [0.3], environment="school", base_model="tiny")
    await teach(mesh, outsider, "fair", "rope")
    await decided(mesh, "gate_passed", "fair")
    await has(await run("fair"))
    await teach(mesh, outsider, "good", "rope map")
    await has(await run("good"))
    server.restart()
    await has(await run("good"))
    await until(lambda: len(list(ADAPTERS.iterdir())) == 1)
    (folder,) = ADAPTERS.iterdir()
    await asyncio.sleep(0.3)  # for the push to end
    shutil.rmtree(folder)
    await until((folder / "adapter_model.safetensors").exists)

    server.ignores_adapters = True
    await order(mesh, "champions/rollback", environment="school")

    async def is_degraded():
        return "ignores it" in (await mesh.coordinator.health())[1].get("reason", "")

    await until(is_degraded)
    server.ignores_adapters = False
    await asyncio.sleep(0.3)
    await has(await run("fair"))
    await order(mesh, "champions/rollback", environment="school", to_base=True)
    await until(lambda: not server.adapters)
