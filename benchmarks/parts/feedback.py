"""The feedback loop in a chaos run: one agent after another is corrected, retrained, tried as a canary and promoted."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Any

import httpx2

from benchmarks.parts.audit import Findings, Witness
from evomesh.core.clock import now
from evomesh.core.validation import without_none
from tests.support.broker import envelope
from tests.support.traffic import IMPROVING, PLACES, TEACHING, Application, task_file, text_of

MODEL = "improving"

_CALLS_AT_ONCE = 30
_PATIENCE_SECONDS = 900
_ENDS = ("promoted", "withdrawn", "refused")


@dataclass
class _Agent:
    app: Application
    comments: dict[str, str] = field(default_factory=dict)  # the last that was accepted, by the call's id
    answered_by: set[str] = field(default_factory=set)
    champions_seen: set[int] = field(default_factory=set)  # how many there were at once
    challenger: str | None = None


async def _retrying(request: Callable[[], Awaitable[Any]]) -> Any:
    while True:
        with suppress(httpx2.HTTPError):
            return await request()
        await asyncio.sleep(0.3)


class FeedbackLoops:
    def __init__(self, url: str, seed: int) -> None:
        self._http = httpx2.AsyncClient(base_url=url, trust_env=False, timeout=30)
        self._rng = Random(f"feedback/{seed}")
        self._agents: list[_Agent] = []
        self.feedback = 0
        self.promotions = 0
        self.unrecorded_calls = 0

    async def work(self, stop: asyncio.Event) -> None:
        for number in count():
            agent = _Agent(Application(self._http, f"places{number}", seed=number))
            self._agents.append(agent)
            with suppress(TimeoutError):  # the audit says what is missing
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._start(agent.app)
                    await self._improve(agent)
            if stop.is_set():
                return

    async def _start(self, app: Application) -> None:
        async def upload() -> None:
            (await self._http.put(f"/agentgym/tasks/{app.model}", content=task_file())).raise_for_status()

        await _retrying(upload)
        await _retrying(lambda: app.improve(base_model=MODEL, **IMPROVING))
        first = {"environment": app.model, "base_model": MODEL, "training_run_id": f"first-{app.model}"}
        await _retrying(lambda: app.post("train/start", **without_none(TEACHING | first)))
        while not (await _retrying(app.agent))["champion"]:
            await asyncio.sleep(1)

    async def _improve(self, agent: _Agent) -> None:
        app = agent.app
        while True:
            champions = (await _retrying(lambda: app.get("champions", environment=app.model)))["champions"]
            agent.champions_seen.add(sum(champion["status"] == "champion" for champion in champions))
            decisions = (await _retrying(lambda: app.get("decisions", environment=app.model)))["decisions"]
            agent.challenger = next((each["run_id"] for each in decisions if each["action"] == "train"), None)
            if agent.challenger and any(
                each["run_id"] == agent.challenger and each["action"] in ("promote", "withdraw", "keep")
                for each in decisions
            ):
                await _retrying(lambda: app.improve(retrain=False))
                return
            if not agent.challenger or (await _retrying(app.agent))["canary"]:
                await asyncio.gather(*(self._call(agent) for _ in range(_CALLS_AT_ONCE)))
            await asyncio.sleep(1)

    async def _call(self, agent: _Agent) -> None:
        """Its feedback goes by the route or as an event, and some is replaced by a later one."""
        thing = self._rng.choice(list(PLACES))
        reply = await _retrying(lambda: agent.app.ask(thing))
        agent.answered_by.add(reply["model"])
        rating = {"thumb": "up"} if text_of(reply) == PLACES[thing] else {"correction": PLACES[thing]}
        for comment in ("first", "second")[: self._rng.choice((1, 1, 2))]:
            report = rating | {"call_id": reply["id"], "comment": comment, "timestamp": now().isoformat()}
            ways = {"/agentgym/feedback": report, "/events/publish": envelope("feedback.reported", report)}
            path = self._rng.choice(list(ways))

            async def send(path: str = path, body: object = ways[path]) -> None:
                (await self._http.post(path, json=body)).raise_for_status()

            await _retrying(send)
            agent.comments[reply["id"]] = comment

    async def audit(self, found: Findings, witness: Witness) -> None:
        """A call that a killed coordinator had not stored yet is no fault. Its feedback then has nothing to rate."""
        for agent in self._agents:
            name = agent.app.model
            calls = {call["id"]: call for call in await self._all_calls(agent.app)}
            rated = agent.comments.keys() & calls.keys()
            self.unrecorded_calls += len(agent.comments) - len(rated)
            self.feedback += len(rated)
            for call_id in rated:
                comments = [each["comment"] for each in calls[call_id]["feedback"]]
                found.count(call_id, "pieces of feedback", len(comments), 1)
                found.count(call_id, "of its latest feedback", comments.count(agent.comments[call_id]), 1)
            versions = (await _retrying(agent.app.traffic))["versions"]
            found.count(name, "rated episodes", sum(version["rating"]["episodes"] for version in versions), len(rated))

            for champions in agent.champions_seen or {0}:
                found.count(name, "champions at one time", champions, 1)
            strangers = agent.answered_by - {f"first-{name}", agent.challenger}
            found.count(name, "other models that answered", len(strangers), 0)
            steps = [
                event["status"]
                for event in witness.payloads("challenger.changed")
                if event["training_run_id"] == agent.challenger
            ]
            found.count(name, "ends of its challenger", sum(step in _ENDS for step in steps), 1)
            found.count(name, "canaries", steps.count("canary"), int("refused" not in steps))
            changes = [event for event in witness.payloads("champion.changed") if event["environment"] == name]
            found.count(name, "changes of champion", len(changes), 1 + steps.count("promoted"))
            self.promotions += steps.count("promoted")

    async def settle(self) -> None:
        """Until each champion's repository has followed."""
        for agent in self._agents:
            while not (await _retrying(agent.app.agent))["repository_is_current"]:
                await asyncio.sleep(0.3)

    async def _all_calls(self, app: Application) -> list[Any]:
        calls: list[Any] = []
        while True:
            query = {"before": calls[-1]["number"]} if calls else {}
            page = await _retrying(lambda query=query: app.get(f"traffic/{app.model}/calls", limit=500, **query))
            if not page["calls"]:
                return calls
            calls += page["calls"]
