"""Recording calls and taking their feedback, with real clients. The loop is in tests/mesh/test_improving.py."""

import asyncio
import json
import math
from datetime import timedelta

import pytest
from openai import AsyncOpenAI
from playwright.async_api import expect

import evomesh
from evomesh.core.clock import now
from evomesh.core.errors import Invalid, Unavailable
from evomesh.sdk import feedback as sdk
from rl_coordinator.traffic import judge, manager, recorder
from tests.support.broker import envelope, until
from tests.support.browser import chromium, fits_a_phone, region, shows
from tests.support.judges import REFUSAL, TOKENS, judging
from tests.support.runners import ended, model_server
from tests.support.traffic import first_champion

SECRET = "hf_" + "a1B2" * 9
HOSTILE = "<img src=x onerror=alert(1)> " + "long" * 40
UNKNOWN = "chatcmpl-" + "0" * 32
ASKED = [{"role": "user", "content": "go the rope"}]


@pytest.fixture(autouse=True)
def always_current(monkeypatch):
    monkeypatch.setattr(manager, "_REST_FACTOR", 0)
    monkeypatch.setattr(manager, "_EXPIRY_SECONDS", 0.5)
    monkeypatch.setattr(manager, "_JUDGE_SECONDS", 0.2)
    monkeypatch.setattr(judge, "_REST_AFTER_OUTAGE_SECONDS", 2)


async def live_score(app):
    rating = (await app.traffic())["versions"][0]["rating"]
    return rating["episodes"], rating["score"]


async def given(app, call_id):
    (call,) = (call for call in await app.calls() if call["id"] == call_id)
    return [(each["source"], each["value"]) for each in call["feedback"]]


async def test_what_is_recorded(mesh, novice, monkeypatch):
    app = await first_champion(mesh, novice, retrain=False)
    publishable = (await app.get("trajectories/stats"))["total_trajectories"]
    assert "episode_id" not in await app.ask("rope", model="first")
    async with AsyncOpenAI(base_url=f"{mesh.coordinator.url}/v1", api_key="any") as client:
        options = {"model": "places", "temperature": 0}
        whole = await client.chat.completions.create(messages=ASKED, metadata={"episode_id": "7"}, **options)
        header = {"X-Evomesh-Episode": whole.episode_id}
        stream = await client.chat.completions.create(messages=ASKED, stream=True, extra_headers=header, **options)
        chunks = [chunk async for chunk in stream]
        response = await client.responses.create(input="go the rope", metadata={"episode_id": "7"}, **options)
        several = await client.chat.completions.create(messages=ASKED, n=2, **options)
    secret = await app.ask(f"{SECRET} rope", user="ann@example.org")

    calls = (await app.calls())[::-1]
    assert [call["id"] for call in calls] == [whole.id, chunks[0].id, response.id, several.id, secret["id"]]
    assert [call["episode_id"] for call in calls[:3]] == [whole.episode_id] * 3
    assert chunks[0].episode_id == response.episode_id == whole.episode_id != several.episode_id
    first = calls[0]["trajectory"]
    assert (first["run_id"], [message["content"].strip() for message in first["messages"]]) == (
        "first",
        ["go the rope", "cave"],
    )
    assert len(first["logprobs"][0]) == len(first["sampled_ids"][0]) == whole.usage.completion_tokens
    assert math.exp(sum(first["logprobs"][0])) == pytest.approx(1, abs=0.01)
    assert calls[3]["trajectory"] is None
    assert calls[4]["trajectory"]["messages"][0]["content"] == "[REDACTED] rope"
    assert "ann@" not in json.dumps(calls)
    assert (await app.get("trajectories/stats"))["total_trajectories"] == publishable

    # The probabilities are those that the reply was sampled with.
    await app.ask("rope", temperature=2, logit_bias=dict.fromkeys(first["sampled_ids"][0], -100))
    assert (await app.calls())[0]["trajectory"]["logprobs"][0][0] < -0.01

    # A store that fails costs no reply, and an outage no record.
    insert = recorder._insert

    def away(*_):
        raise Unavailable("It is away.")

    monkeypatch.setattr(recorder, "_insert", away)
    waiting = await app.ask("rope")
    monkeypatch.setattr(recorder, "_MAX_QUEUED_TOKENS", 0)
    await app.ask("rope")
    monkeypatch.setattr(recorder, "_insert", insert)
    monkeypatch.setattr(recorder, "_MAX_QUEUED_TOKENS", 10**6)
    assert (await app.calls())[0]["id"] == waiting["id"]
    assert await mesh.coordinator.metric("evomesh_recorded_calls_total", outcome="dropped") == 1

    await app.improve(record_share=0.5)
    for number in range(40):
        await app.ask("rope", {"X-Evomesh-Episode": f"sampled {number // 2}"})
    kept = [call["trajectory"] is not None for call in (await app.calls())[:40]]
    assert kept[::2] == kept[1::2]
    assert 8 < sum(kept) < 32

    await app.report(whole.id, thumb="up")
    await app.improve(keep_days=1e-9)

    async def is_empty():
        return not (await app.calls() or (await app.traffic())["feedback"])

    await until(is_empty)


async def test_feedback_that_is_late_early_repeated_or_replaced(mesh, outsider, novice, database_url, monkeypatch):
    if database_url:
        mesh.settings["DATABASE_URL"] = database_url
    app = await first_champion(mesh, novice, retrain=False)

    # Before its call.
    early = await app.report(episode_id="order 1", environment="places", score=0.25)
    assert early == {"outcome": "stored", "is_matched": False}
    call = (await app.ask("rope", metadata={"episode_id": "order 1"}, user="ann"))["id"]
    assert await given(app, call) == [("", 0.25)]
    assert await live_score(app) == (1, 0.25)
    assert (await app.post("traffic/forget", episode_id="order 1", environment="places"))["feedback"] == 1

    # Twice, and out of order.
    call = (await app.ask("rope", user="ann"))["id"]
    earlier, later = ((now() - timedelta(minutes=minutes)).isoformat() for minutes in (2, 1))
    newer = envelope("feedback.reported", {"call_id": call, "thumb": "up", "source": "bob", "timestamp": later})
    for event in (newer, newer, newer["payload"], newer["payload"] | {"thumb": "down", "timestamp": earlier}):
        await outsider.send("feedback.reported", event)
    await outsider.drained("rl-coordinator", "feedback.reported")
    assert await given(app, call) == [("bob", 1)]
    # The source's clock is a day ahead of the coordinator's.
    for minutes, outcome in ((2, "stored"), (1, "outdated"), (3, "stored")):
        timestamp = (now() + timedelta(days=1, minutes=minutes)).isoformat()
        assert (await app.report(call, score=minutes / 10, source="bob", timestamp=timestamp))["outcome"] == outcome
    await app.report(call, thumb="up", source="bob", comment="a\0b", timestamp="2999-01-01T00:00:00Z")
    assert await given(app, call) == [("bob", 1)]
    sdk._api.cache_clear()
    monkeypatch.setenv("EVOMESH_URL", mesh.coordinator.url)
    await asyncio.to_thread(evomesh.report_feedback, call, thumb="down", source="bob", comment=SECRET)
    await asyncio.to_thread(evomesh.report_feedback, call, correction=" cave ")
    assert await given(app, call) == [("bob", 0), ("", None)]
    assert await live_score(app) == (1, 0.5), "a correction that repeats the reply is a good rating"
    assert SECRET not in json.dumps(await app.calls())
    await app.report(call, thumb="down", source="ann")
    assert await live_score(app) == (1, 0), "the call's user is the same source"
    await app.report(call, thumb="up", source="ann")
    with pytest.raises(Invalid, match="a thumb, a score"):
        evomesh.report_feedback(call)

    # One source against the rest.
    await app.use(20, lambda *_: {"thumb": "down", "source": "spam"})
    await app.use(4, lambda *_: {"thumb": "up"})
    assert await live_score(app) == (11, pytest.approx(4.5 / 11))
    assert "'spam' gave 20 ratings, of which 6 count" in (await app.traffic())["capped"]
    await app.improve(trusted_sources=["spam"])
    assert await live_score(app) == (25, pytest.approx(4.5 / 25))
    assert (await app.post("traffic/forget", user="spam"))["feedback"] == 20

    bad = {
        "call_id: must be the `id`": {"call_id": "42", "thumb": "up"},
        "nearest known one is correction": {"call_id": UNKNOWN, "corection": "x", "thumb": "up"},
        "environment: required": {"episode_id": "mine", "thumb": "up"},
        "needs call_id": {"episode_id": "mine", "environment": "places", "correction": "x"},
        "it is blank": {"call_id": UNKNOWN, "correction": " "},
        "less than or equal to 1": {"call_id": UNKNOWN, "score": 5},
    }
    for message, body in bad.items():
        assert message in (await app.http.post("/agentgym/feedback", json=body)).json()["detail"]
    await mesh.train("too-early", environment="places", algorithm="feedback", from_run="first", steps=None)
    assert "too little feedback for a test" in (await ended(mesh, "too-early"))["error_message"]


async def test_a_judge_rates_what_nobody_has(mesh, novice):
    async def judged(number):
        return sum(each["is_judge"] for call in await app.calls() for each in call["feedback"]) == number

    async def has_problem():
        return "The judge of places fails" in (await mesh.coordinator.health())[1].get("reason", "")

    with model_server(lambda _: (503, {"error": {"message": "Too busy for: go the rope"}})) as server:
        mesh.settings["EVOMESH_MODEL_SERVERS"] = {"big": {"url": server.url}}
        app = await first_champion(mesh, novice, retrain=False)
        await app.use(2, lambda *_: {"thumb": "up"})
        unrated = [await app.ask("rope") for _ in range(6)]
        await app.improve(judge="big", rubric="Be right.", judge_share=1, judge_after=0, judge_budget=4 * TOKENS)
        await until(has_problem)
        assert "rope" not in (await mesh.coordinator.health())[1]["reason"]
        assert await live_score(app) == (2, 1)

        server.script = judging(lambda _: 3)
        await until(lambda: judged(4))
        assert await live_score(app) == (4, pytest.approx(0.65)), "it counts no more than the people"
        await app.improve(trusted_sources=["judge"])
        await app.report(unrated[-1]["id"], thumb="up")
        assert await live_score(app) == (6, pytest.approx(0.65))
        assert await judged(4), "its budget is spent"

        failures = iter(["No idea.", REFUSAL])
        server.script = lambda _: next(failures)
        await app.improve(judge_budget=10**6)

        async def has_failed_twice():
            return await mesh.coordinator.metric("evomesh_judged_calls_total", outcome="failed") == 2

        await until(has_failed_twice)
        assert await judged(4)


async def test_the_agents_page(mesh, outsider, novice, monkeypatch):
    app = await first_champion(mesh, novice, retrain=False)
    bad = await app.ask(f"{HOSTILE} key")
    await app.report(bad["id"], thumb="down", comment=HOSTILE)
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/agents")
        await region(page, "Agents").get_by_role("link", name="places").first.click()
        await shows(region(page, "Traffic"), "first", "champion", "0%")
        worst = region(page, "Worst calls")
        await shows(worst, f"{HOSTILE} key", "rated it 0")
        assert await fits_a_phone(page)
        await worst.get_by_label("The right answer").fill("cave house")
        await worst.get_by_role("button", name="Store the correction").click()
        await shows(worst, "Nothing to correct")

        chat = region(page, "Chat")
        for message in ("go the rope", "go the map"):
            await chat.get_by_label("Message").fill(message)
            await chat.get_by_role("button", name="Send").click()
            await expect(chat.get_by_label("Message")).to_have_value("")
        await chat.get_by_role("button", name="Good").first.click()
        await expect(chat.get_by_role("button", name="Good").first).to_have_attribute("aria-pressed", "true")
        await chat.get_by_role("button", name="Bad").last.click()
        await chat.get_by_label("A better reply").fill("yard")
        await chat.get_by_role("button", name="Store it").click()
        await shows(chat, "Stored.")
        second, first, corrected = await app.calls()
        assert first["episode_id"] == second["episode_id"]
        assert [each["value"] for call in (first, second) for each in call["feedback"]] == [1, 0]
        assert [call["feedback"][-1]["correction"]["content"] for call in (second, corrected)] == ["yard", "cave house"]

        monkeypatch.setattr("evomesh.data.feedback.HELD_OUT_SHARE", 0.4)  # or chance may hold out too few
        await app.use(100)
        await app.improve(retrain=True)
        canary = region(page, "Canary")
        await outsider.wait("challenger.changed", count=2)
        await shows(canary, "gets 50% of the episodes", "Evidence that it is better")
        assert await fits_a_phone(page)
        await canary.get_by_role("button", name="Withdraw").click()
        await shows(region(page, "Decisions"), "withdrawn on request")
