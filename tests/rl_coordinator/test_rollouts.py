"""Rollouts in the database and in the queue. The test plays the worker's part, and sometimes a runner's."""

import asyncio
import threading
import time
from datetime import datetime, timedelta
from itertools import pairwise
from typing import get_args

import pytest
from sqlalchemy import func, select

from evomesh.contracts.rollouts import MAX_SPANS, STATE_TRANSITIONS, STREAM, AttemptState, RolloutState
from evomesh.core.clock import now
from evomesh.core.hashing import digest
from rl_coordinator.rollouts import outcomes
from rl_coordinator.tables import resources
from tests.support.broker import until
from tests.support.runners import FakeWorker, history, start_run


@pytest.fixture
async def worker(mesh, outsider):
    await mesh.start("coordinator", EVOMESH_LEASE_SECONDS=2)
    worker = await FakeWorker(mesh, outsider).claim_run()
    yield worker
    worker.beating.cancel()


async def claim(outsider, rollout, key="key"):
    (number,) = await outsider.ask("claim_rollouts", {"runner": "r", "keys": [[rollout, digest(key)]]})
    return number


def finish(outsider, rollout, attempt, status="succeeded", **result):
    report = {"rollout": rollout, "attempt": attempt, "status": status, "result": result, "error": None, "spans": []}
    return outsider.ask("finish", report)


def prune(mesh, days_later):
    return mesh.coordinator.process.database.run(lambda sql: outcomes.prune(sql, now() + timedelta(days_later)))


def test_final_states_lead_nowhere_and_every_state_can_be_reached():
    finals = {"rollout": {"succeeded", "failed", "cancelled"}, "attempt": set(get_args(AttemptState)[2:])}
    for kind, states in (("rollout", get_args(RolloutState)), ("attempt", get_args(AttemptState))):
        assert {state for state in states if (kind, state) not in STATE_TRANSITIONS} == finals[kind]
        reachable = {target for state in states for target in STATE_TRANSITIONS.get((kind, state), ())}
        assert reachable == set(states[1:])


async def test_an_attempt_that_answers_after_its_timeout_does_not_count(worker, outsider):
    await worker.enqueue("r", timeout=0.2)
    assert await claim(outsider, "r") == 1
    assert history(await worker.wait("r", "requeuing")) == ["timeout"]
    assert await until(lambda: claim(outsider, "r", "another")) == 2
    assert (await finish(outsider, "r", 1, reward=0.1))["status"] == 409
    assert "detail" not in await finish(outsider, "r", 2, reward=0.2)
    for attempt in (1, 2):
        assert (await finish(outsider, "r", attempt, reward=0.3))["status"] == 409

    assert history(await worker.wait("r", "succeeded")) == ["timeout", "succeeded"]
    (outcome,) = await worker.collect()
    assert outcome["attempt"] == 2
    assert outcome["result"]["reward"] == 0.2
    assert await worker.collect() == [outcome]  # until it is acknowledged


async def test_requests_are_idempotent_and_a_rollout_goes_to_one_runner(worker, outsider):
    for _ in range(2):
        await worker.enqueue("r")
    assert [await claim(outsider, "r", key) for key in ("a", "a", "b")] == [1, 1, None]
    assert await claim(outsider, "unknown") is None
    await finish(outsider, "r", 1)
    assert await claim(outsider, "r", "a") is None
    assert history(await worker.rollout("r")) == ["succeeded"]


async def test_retries_back_off_and_keep_to_the_agents_policy(worker, runners):
    def broken(task, context):
        raise KeyError(task)

    await runners.start(broken)
    await worker.enqueue("thrice")
    await worker.enqueue("once", retry_on=["timeout"])
    attempts = (await worker.wait("thrice", "failed"))["attempts"]
    first_pause, second_pause = (
        datetime.fromisoformat(later["started_at"]) - datetime.fromisoformat(earlier["ended_at"])
        for earlier, later in pairwise(attempts)
    )
    assert first_pause.total_seconds() >= 0.5
    assert second_pause.total_seconds() >= 1
    assert attempts[-1]["error"].startswith("KeyError: 'thrice' (test_rollouts.py, line")
    assert history(await worker.wait("once", "failed")) == ["failed"]


async def test_a_slow_attempt_that_blocks_its_loop_lives_on_heartbeats_and_a_silent_one_does_not(
    worker, outsider, runners
):
    release = threading.Event()

    async def slow(task, context):
        context.emit("begun")
        release.wait(60)

    await runners.start(slow)
    await worker.enqueue("slow")
    await worker.wait("slow", "running")
    await worker.enqueue("silent", agent="other")
    await claim(outsider, "silent")
    assert history(await worker.wait("silent", "requeuing")) == ["unresponsive"]
    (attempt,) = (await worker.rollout("slow"))["attempts"]
    assert attempt["status"] == "running"
    assert [span["name"] for span in attempt["spans"]] == ["begun"]
    release.set()
    (attempt,) = (await worker.wait("slow", "succeeded"))["attempts"]
    assert len(attempt["spans"]) == 1


async def test_cancelling_a_rollout_or_its_run_stops_the_agent(mesh, worker, outsider, runners):
    stopped = []

    async def endless(task, context):
        try:
            await asyncio.sleep(600)
        finally:
            stopped.append(task)

    await runners.start(endless, concurrency=2)
    await worker.enqueue("a", "b", "c", "d", "e")
    await worker.wait("b", "running")
    for name in "cca":
        assert (await mesh.coordinator.http.post(f"/agentgym/rollouts/{name}/cancel")).status_code == 200
    await worker.wait("d", "running")
    collected = {(outcome["id"], outcome["status"]) for outcome in await worker.collect()}
    assert collected == {("a", "cancelled"), ("c", "cancelled")}
    await outsider.ask("cancel", {"run_id": "run"})
    await until(lambda: sorted(stopped) == ["a", "b", "d"])
    assert [history(await worker.wait(name, "cancelled")) for name in "bce"] == [["cancelled"], [], []]


async def test_a_runner_that_stops_finishes_what_it_can_and_hands_back_the_rest(worker, runners):
    go_on = threading.Event()

    def first(task, context):
        if task == "quick":
            go_on.wait(60)
        else:
            time.sleep(5)

    leaving = await runners.start(first, concurrency=2, drain=1)
    await worker.enqueue("quick", "slow", "later", attempts=1)
    await worker.wait("slow", "running")
    leaving.stopping.set()
    await asyncio.sleep(0.05)
    go_on.set()
    await leaving.task
    assert history(await worker.rollout("quick")) == ["succeeded"]
    assert history(await worker.rollout("slow")) == ["cancelled"]
    assert history(await worker.rollout("later")) == []
    await runners.start(lambda task, context: 1)
    assert history(await worker.wait("slow", "succeeded")) == ["cancelled", "succeeded"]


async def test_messages_that_the_broker_loses_are_sent_again(worker, outsider, runners):
    go_on = threading.Event()
    await runners.start(lambda task, context: go_on.wait(60), concurrency=1)
    await worker.enqueue("a", "b", "c")
    await worker.wait("a", "running")
    info = await outsider.jetstream.stream_info(STREAM)
    assert info.config.retention == "workqueue"
    assert info.state.messages == 2
    await outsider.jetstream.delete_stream(STREAM)
    go_on.set()
    assert [history(await worker.wait(name, "succeeded")) for name in "abc"] == [["succeeded"]] * 3


async def test_span_batches_are_counted_and_unknown_fields_are_refused(mesh, worker, outsider):
    async def send(*spans):
        """Returns the counts of inserted, duplicate and failed spans, or else the error."""
        response = await mesh.coordinator.http.post(
            "/rollouts/r/attempts/1/v1/spans", json={"spans": spans}, headers={"Authorization": "Bearer key"}
        )
        return tuple(response.json().values()) if response.is_success else response.json()["error"]["message"]

    await worker.enqueue("r")
    await claim(outsider, "r")
    first = {"id": "1", "name": "first", "attributes": {"n": "\0"}}
    second = {"id": "2", "name": "second"}
    assert await send(first, second, first | {"name": "copy"}) == (2, 1, 0)
    assert await send(second, {"name": "huge", "attributes": {"text": "x" * 70_000}}, {"name": "third"}) == (1, 1, 1)
    error = await send({"name": "fourth"}, {"name": "mine", "rollout_id": "other"})
    assert error.startswith("spans.1.rollout_id: unknown")
    assert await send(*[{"name": "many", "attributes": {"text": "x" * 1000}}] * MAX_SPANS) == (MAX_SPANS - 3, 0, 3)
    await finish(outsider, "r", 1)
    assert await send({"name": "late"}) == (0, 0, 1)

    spans = (await worker.rollout("r"))["attempts"][0]["spans"]
    assert [span["name"] for span in spans[:4]] == ["first", "second", "third", "many"]
    assert len(spans) == MAX_SPANS
    assert spans[0]["attributes"] == {"n": "\0"}
    assert await mesh.coordinator.metric("evomesh_spans_total", outcome="failed") == 5


async def test_resources_are_immutable_versions_and_an_attempt_records_its_own(mesh, worker, runners):
    def meddling(task, context):
        context.resources["words"].append("more")
        return " ".join(context.resources["words"])

    await runners.start(meddling, concurrency=1)
    for name, word in (("a", "one"), ("b", "two"), ("c", "one")):
        await worker.enqueue(name, resources={"words": [word]})
    a, b, c = [(await worker.wait(name, "succeeded"))["attempts"][0] for name in "abc"]
    assert [attempt["result"]["answer"] for attempt in (a, b, c)] == ["one more", "two more", "one more"]
    assert a["resources"] == c["resources"] != b["resources"]
    assert (await mesh.coordinator.http.get(f"/agentgym/resources/{a['resources']}")).json() == {"words": ["one"]}


async def test_lists_are_paged_and_old_rollouts_go(mesh, worker, outsider):
    async def listed(**query):
        return (await mesh.coordinator.http.get("/agentgym/rollouts", params=query)).json()["rollouts"]

    await worker.enqueue("a", "b", "c")
    await claim(outsider, "a")
    await finish(outsider, "a", 1, reward=0.5)
    newest = await listed(limit=2, run_id="run")
    (oldest,) = await listed(before=newest[-1]["number"])
    assert [rollout["id"] for rollout in newest] == ["c", "b"]
    assert oldest["reward"] == 0.5
    assert "key" not in oldest

    assert await prune(mesh, days_later=6) == 0
    assert await prune(mesh, days_later=8) == 1
    assert [rollout["id"] for rollout in await listed()] == ["c", "b"]


async def test_resources_go_with_their_last_rollout(mesh, worker, outsider):
    for name in "ab":
        await worker.enqueue(name, resources={"prompt": name})
    await claim(outsider, "a")
    await finish(outsider, "a", 1, reward=1)
    while await prune(mesh, days_later=8):
        pass
    database = mesh.coordinator.process.database
    assert await database.run(lambda sql: sql.scalar(select(func.count()).select_from(resources))) == 1


async def test_a_run_without_a_runner_says_so_holds_up_no_other_and_gives_up(mesh, outsider, runners):
    async def claimed(name):
        lease = await outsider.ask("claim", {"id": name, "worker": name, "device": "cpu", "default_model": "m"})
        return lease and lease["run_id"]

    async def phase():
        status = await mesh.status("patient")
        return status["phase"] if status["phase"].startswith("waiting for a runner") else None

    await mesh.start("coordinator", EVOMESH_LEASE_SECONDS=1)
    await runners.start(lambda task, context: 1)
    await runners.stop()
    await start_run(mesh, "patient")
    await start_run(mesh, "hasty", runner_wait=0.5)
    await mesh.train("other")
    assert (await until(phase)).startswith("waiting for a runner of mine, until 20")
    assert await claimed("a") == "other"
    assert "No runner of mine was there for 0.5 s" in (await outsider.wait("train.failed", "hasty"))["reason"]
    await outsider.ask("cancel", {"run_id": "other"})
    assert await claimed("b") is None
    await runners.start(lambda task, context: 1)
    assert await until(lambda: claimed("b")) == "patient"
