"""The record of rollouts and its queue. The test plays the worker's part, and sometimes a runner's."""

import asyncio
import threading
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
from tests.support.runners import Employer, history, start_run


@pytest.fixture
async def employer(mesh, outsider):
    await mesh.start("coordinator", EVOMESH_LEASE_SECONDS=2)
    employer = await Employer(mesh, outsider).hire()
    yield employer
    employer.beating.cancel()


async def claim(outsider, rollout, key="key"):
    (number,) = await outsider.ask("claim_rollouts", {"runner": "r", "keys": [[rollout, digest(key)]]})
    return number


def finish(outsider, rollout, attempt, status="succeeded", **result):
    report = {"rollout": rollout, "attempt": attempt, "status": status, "result": result, "error": None, "spans": []}
    return outsider.ask("finish", report)


def test_final_states_lead_nowhere_and_every_state_can_be_reached():
    finals = {"rollout": {"succeeded", "failed", "cancelled"}, "attempt": set(get_args(AttemptState)[2:])}
    for kind, states in (("rollout", get_args(RolloutState)), ("attempt", get_args(AttemptState))):
        assert {state for state in states if (kind, state) not in STATE_TRANSITIONS} == finals[kind]
        assert set().union(*(after for (of, _), after in STATE_TRANSITIONS.items() if of == kind)) == set(states[1:])


async def test_l1_an_attempt_that_answers_after_its_timeout_does_not_count(employer, outsider):
    await employer.enqueue("r", timeout=0.2)
    assert await claim(outsider, "r") == 1
    assert history(await employer.wait("r", "requeuing")) == ["timeout"]
    assert await until(lambda: claim(outsider, "r", "another")) == 2
    assert (await finish(outsider, "r", 1, reward=0.1))["status"] == 409
    assert "detail" not in await finish(outsider, "r", 2, reward=0.2)
    for attempt in (1, 2):
        assert (await finish(outsider, "r", attempt, reward=0.3))["status"] == 409

    assert history(await employer.wait("r", "succeeded")) == ["timeout", "succeeded"]
    (outcome,) = await employer.collect()
    assert (outcome["attempt"], outcome["result"]["reward"]) == (2, 0.2)
    assert await employer.collect() == [outcome]  # until it is taken


async def test_asking_twice_is_harmless_and_a_rollout_goes_to_one_runner(employer, outsider):
    for _ in range(2):
        await employer.enqueue("r")
    assert [await claim(outsider, "r", key) for key in ("a", "a", "b")] == [1, 1, None]
    assert await claim(outsider, "unknown") is None
    await finish(outsider, "r", 1)
    assert await claim(outsider, "r", "a") is None
    assert history(await employer.rollout("r")) == ["succeeded"]


async def test_retries_back_off_and_keep_to_the_agents_policy(employer, runners):
    def broken(task, context):
        raise KeyError(task)

    await runners.start(broken)
    await employer.enqueue("thrice")
    await employer.enqueue("once", retry_on=["timeout"])
    attempts = (await employer.wait("thrice", "failed"))["attempts"]
    pauses = [
        datetime.fromisoformat(b["started_at"]) - datetime.fromisoformat(a["ended_at"]) for a, b in pairwise(attempts)
    ]
    assert [pause.total_seconds() >= least for pause, least in zip(pauses, (0.5, 1), strict=True)] == [True, True]
    assert attempts[-1]["error"].startswith("KeyError: 'thrice' (test_rollouts.py, line")
    assert history(await employer.wait("once", "failed")) == ["failed"]


async def test_a_slow_attempt_that_blocks_its_loop_lives_on_heartbeats_and_a_silent_one_does_not(
    employer, outsider, runners
):
    release = threading.Event()

    async def slow(task, context):
        context.emit("begun")
        release.wait(60)

    await runners.start(slow)
    await employer.enqueue("slow")
    await employer.wait("slow", "running")
    await employer.enqueue("silent", agent="other")
    await claim(outsider, "silent")
    assert history(await employer.wait("silent", "requeuing")) == ["unresponsive"]
    (attempt,) = (await employer.rollout("slow"))["attempts"]
    assert (attempt["status"], [span["name"] for span in attempt["spans"]]) == ("running", ["begun"])
    release.set()
    (attempt,) = (await employer.wait("slow", "succeeded"))["attempts"]
    assert len(attempt["spans"]) == 1


async def test_cancelling_a_rollout_or_its_run_stops_the_agent(mesh, employer, outsider, runners):
    stopped = []

    async def endless(task, context):
        try:
            await asyncio.sleep(600)
        finally:
            stopped.append(task)

    await runners.start(endless, concurrency=2)
    await employer.enqueue("a", "b", "c", "d", "e")
    await employer.wait("b", "running")
    for name in "cca":
        assert (await mesh.coordinator.http.post(f"/agentgym/rollouts/{name}/cancel")).status_code == 200
    await employer.wait("d", "running")
    assert {(one["id"], one["status"]) for one in await employer.collect()} == {("a", "cancelled"), ("c", "cancelled")}
    await outsider.ask("cancel", {"run_id": "run"})
    await until(lambda: sorted(stopped) == ["a", "b", "d"])
    assert [history(await employer.wait(name, "cancelled")) for name in "bce"] == [["cancelled"], [], []]


async def test_a_runner_that_stops_finishes_what_it_can_and_hands_back_the_rest(employer, runners):
    go_on = threading.Event()

    def first(task, context):
        go_on.wait(60) if task == "quick" else threading.Event().wait(5)

    leaving = await runners.start(first, concurrency=2, drain=1)
    await employer.enqueue("quick", "slow", "later", attempts=1)
    await employer.wait("slow", "running")
    leaving.stopping.set()
    await asyncio.sleep(0.05)
    go_on.set()
    await leaving.task
    assert [history(await employer.rollout(name)) for name in ("quick", "slow", "later")] == [
        ["succeeded"],
        ["cancelled"],
        [],
    ]
    await runners.start(lambda task, context: 1)
    assert history(await employer.wait("slow", "succeeded")) == ["cancelled", "succeeded"]


async def test_offers_that_the_broker_loses_are_made_again(employer, outsider, runners):
    go_on = threading.Event()
    await runners.start(lambda task, context: go_on.wait(60), concurrency=1)
    await employer.enqueue("a", "b", "c")
    await employer.wait("a", "running")
    info = await outsider.jetstream.stream_info(STREAM)
    assert (info.config.retention, info.state.messages) == ("workqueue", 2)
    await outsider.jetstream.delete_stream(STREAM)
    go_on.set()
    assert [history(await employer.wait(name, "succeeded")) for name in "abc"] == [["succeeded"]] * 3


async def test_span_batches_are_counted_and_unknown_fields_are_refused(mesh, employer, outsider):
    async def send(*spans):
        response = await mesh.coordinator.http.post(
            "/rollouts/r/attempts/1/v1/spans", json={"spans": spans}, headers={"Authorization": "Bearer key"}
        )
        return tuple(response.json().values()) if response.is_success else response.json()["error"]["message"]

    await employer.enqueue("r")
    await claim(outsider, "r")
    first, second = {"id": "1", "name": "first", "attributes": {"n": "\0"}}, {"id": "2", "name": "second"}
    assert await send(first, second, first | {"name": "copy"}) == (2, 1, 0)
    assert await send(second, {"name": "huge", "attributes": {"text": "x" * 70_000}}, {"name": "third"}) == (1, 1, 1)
    assert (await send({"name": "fourth"}, {"name": "mine", "rollout_id": "other"})).startswith(
        "spans.1.rollout_id: unknown"
    )
    assert await send(*[{"name": "many", "attributes": {"text": "x" * 1000}}] * MAX_SPANS) == (MAX_SPANS - 3, 0, 3)
    await finish(outsider, "r", 1)
    assert await send({"name": "late"}) == (0, 0, 1)

    spans = (await employer.rollout("r"))["attempts"][0]["spans"]
    assert [span["name"] for span in spans[:4]] == ["first", "second", "third", "many"]
    assert (len(spans), spans[0]["attributes"]) == (MAX_SPANS, {"n": "\0"})
    assert await mesh.coordinator.metric("evomesh_spans_total", outcome="failed") == 5


async def test_resources_are_immutable_versions_and_an_attempt_records_its_own(mesh, employer, runners):
    def meddling(task, context):
        context.resources["words"].append("more")
        return " ".join(context.resources["words"])

    await runners.start(meddling, concurrency=1)
    for name, word in (("a", "one"), ("b", "two"), ("c", "one")):
        await employer.enqueue(name, resources={"words": [word]})
    a, b, c = [(await employer.wait(name, "succeeded"))["attempts"][0] for name in "abc"]
    assert [one["result"]["answer"] for one in (a, b, c)] == ["one more", "two more", "one more"]
    assert a["resources"] == c["resources"] != b["resources"]
    assert (await mesh.coordinator.http.get(f"/agentgym/resources/{a['resources']}")).json() == {"words": ["one"]}


async def test_lists_are_paged_and_old_rollouts_go(mesh, employer, outsider):
    async def listed(**query):
        return (await mesh.coordinator.http.get("/agentgym/rollouts", params=query)).json()["rollouts"]

    await employer.enqueue("a", "b", "c")
    await claim(outsider, "a")
    await finish(outsider, "a", 1, reward=0.5)
    newest = await listed(limit=2, run_id="run")
    (oldest,) = await listed(before=newest[-1]["number"])
    assert ([one["id"] for one in newest], oldest["reward"], "key" in oldest) == (["c", "b"], 0.5, False)
    database = mesh.coordinator.process.database
    assert [
        await database.run(lambda sql, days=days: outcomes.prune(now() + timedelta(days), sql)) for days in (6, 8)
    ] == [0, 1]
    assert [one["id"] for one in await listed()] == ["c", "b"]


async def test_resources_go_with_their_last_rollout(mesh, employer, outsider):
    for name in "ab":
        await employer.enqueue(name, resources={"prompt": name})
    await claim(outsider, "a")
    await finish(outsider, "a", 1, reward=1)
    database = mesh.coordinator.process.database
    while await database.run(lambda sql: outcomes.prune(now() + timedelta(8), sql)):
        pass
    assert await database.run(lambda sql: sql.scalar(select(func.count()).select_from(resources))) == 1


async def test_a_run_without_a_runner_says_so_holds_up_no_other_and_gives_up(mesh, outsider, runners):
    async def claimed(name):
        grant = await outsider.ask("claim", {"id": name, "worker": name, "device": "cpu", "default_model": "m"})
        return grant and grant["run_id"]

    async def phase():
        return (found := (await mesh.status("patient"))["phase"]).startswith("waiting for a runner") and found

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
