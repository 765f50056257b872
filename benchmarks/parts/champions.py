"""The controller's work in a chaos run: agents that are retrained or evolved, promoted, and rolled back."""

import asyncio
import hashlib
from contextlib import suppress
from itertools import count
from typing import Any

import httpx2

from benchmarks.parts.audit import WEIGHTS, Findings, Witness, weights_of
from evomesh.infra.storage.artifacts import Artifacts
from tests.support.broker import envelope
from tests.support.hub import Hub

MODELS = [f"agent{number}" for number in range(200)]  # each is an agent of its own
SETTINGS = {
    "AGENTGYM_DEFAULT_EPOCHS": "5",
    "AGENTGYM_DEFAULT_LR": "2e-3",
    "AGENTGYM_PERIODIC_TRAINING_INTERVAL": "100000",  # or a jump of the clock would start runs too
}
_GENERATIONS = 2
_POPULATION = {
    "population_size": 2,
    "interval": 3,
    "generations": _GENERATIONS,
    "validation_tasks": 8,
    "target": 2,
    "genes": {"learning_rate": [2e-3, 3e-3]},
    "training": {"eval_tasks": 16},
}
_SEARCH = {name: _POPULATION[name] for name in ("validation_tasks", "target", "genes", "training")}
_SEARCH |= {"budget": 20_000, "seed": 0}
_PATIENCE_SECONDS = 600


class Champions:
    def __init__(self, http: httpx2.AsyncClient) -> None:
        self._http = http
        self.evolved: list[str] = []
        self.retrained: list[str] = []
        self.promoted: dict[str, str] = {}  # each model's champion

    async def work(self, stop: asyncio.Event) -> None:
        for number in count():
            model = MODELS[number]
            (self.evolved if number % 2 else self.retrained).append(model)
            with suppress(TimeoutError):  # the audit says what is missing
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await (self._evolve(model) if number % 2 else self._retrain(model))
                    await self._roll_back(model)
            if stop.is_set():
                return

    async def _retrain(self, model: str) -> None:
        report = {"environment": "fetch", "base_model": model, "fitness": 0.3}
        for _ in range(5):
            await self._ask("POST", "/events/publish", json=envelope("fitness.reported", report))
        await self._await_decision(model)

    async def _evolve(self, model: str) -> None:
        kind = _SEARCH if self._has_budget(model) else _POPULATION
        request = kind | {"environment": "fetch", "base_model": model, "population_id": model}
        await self._ask("POST", "/agentgym/populations", json=request)
        await self._await_decision(model)

    def _has_budget(self, model: str) -> bool:
        """Every other population has, and the rest use `pbt`."""
        return model in self.evolved[::2]

    async def _await_decision(self, model: str) -> None:
        while True:
            found = await self._ask("GET", "/agentgym/decisions", params={"base_model": model})
            for decision in found["decisions"]:
                if decision["reason"] == "gate_passed":
                    self.promoted[model] = decision["run_id"]
                if decision["reason"] in ("gate_passed", "gate_failed", "not_judged", "run_failed"):
                    return
            await asyncio.sleep(1)

    async def _roll_back(self, model: str) -> None:
        while True:
            (agent,) = (await self._ask("GET", "/agentgym/agents", params={"base_model": model}))["agents"]
            if agent["champion"]:
                with suppress(httpx2.HTTPError):
                    request = {"environment": "fetch", "base_model": model, "to_base": True}
                    await self._http.post("/agentgym/champions/rollback", json=request)
            elif agent["repository_is_current"]:
                return
            await asyncio.sleep(1)

    async def _ask(self, method: str, path: str, **options: Any) -> Any:
        while True:
            with suppress(httpx2.HTTPError):
                return (await self._http.request(method, path, **options)).raise_for_status().json()
            await asyncio.sleep(0.3)

    def _audit_population(self, model: str, found: Findings, witness: Witness) -> int:
        """Returns how many runs it should have had."""
        generations, endings = (
            [event for event in witness.payloads(name) if event["population_id"] == model]
            for name in ("evolution.generation", "evolution.completed")
        )
        found.count(model, "evolution.completed", len(endings), 1)
        if not (self._has_budget(model) and endings):
            found.count(model, "evolution.generation", len(generations), _GENERATIONS)
            return 2 * _GENERATIONS + 1
        found.count(model, "evolution.generation", len(generations), endings[0]["generations"])
        members = [member for event in generations for member in event["members"]]
        found.count(model, "tokens", endings[0]["tokens"], sum(member["tokens"] for member in members))
        return len(members) + 1

    def audit(self, found: Findings, artifacts: Artifacts, hub: Hub, witness: Witness, runs: list[Any]) -> None:
        for model in (*self.retrained, *self.evolved):
            own = [run for run in runs if run["base_model"] == model]
            found.lost += [f"{run['run_id']}: {run['error_message']}" for run in own if run["status"] != "completed"]
            wanted_runs = self._audit_population(model, found, witness) if model in self.evolved else 1
            found.count(model, "runs", len(own), wanted_runs)
            changes = [event for event in witness.payloads("champion.changed") if event.get("base_model") == model]
            for reason in ("promoted", "rolled_back"):
                found.count(model, reason, sum(event["reason"] == reason for event in changes), 1)
            if len(changes) == 2 and model in self.promoted:
                commits = hub["model", changes[0]["hf_id"]].commits[1:]
                found.count(model, "commits", len(commits), 2)
                (champion,) = (run for run in own if run["run_id"] == self.promoted[model])
                if hashlib.sha256(commits[0].get(WEIGHTS, b"")).hexdigest() != weights_of(artifacts, champion):
                    found.damaged.append(f"{model}'s repository had other weights than its champion")
                if WEIGHTS in commits[-1]:
                    found.lost.append(f"{model}'s repository was not rolled back")
