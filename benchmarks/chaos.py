"""Small real runs, while a seeded schedule kills and freezes every process and takes away what they depend on.

Exits with 1 if anything was lost or done twice.
"""

import argparse
import asyncio
import json
import os
import shutil
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import httpx2
import nats
import torch

from benchmarks._local import own_home, running
from benchmarks.parts.audit import Witness, audit, weights_of
from benchmarks.parts.faults import Faults
from evomesh.local.mesh import LocalMesh
from evomesh.protocol.runs import FINAL_STATES
from tests.support import models
from tests.support.broker import envelope
from tests.support.hub import TOKEN, Hub, serving

REQUESTED = "agentgym.train.requested.v1"
SMALL = {"environment": "fetch", "base_model": "tiny", "steps": 5, "learning_rate": 2e-3, "eval_tasks": 8}
AHEAD = 3  # runs that wait, so that requests arrive among the faults too


class Trial:
    def __init__(self, mesh: LocalMesh, home: Path, hub: Hub, seed: int) -> None:
        self.mesh, self.rng, self.witness = mesh, Random(seed), Witness(mesh.nats_url)
        self.http = httpx2.AsyncClient(base_url=mesh.urls["coordinator"], trust_env=False, timeout=3)
        self.faults = Faults(mesh, home, hub, self.witness, Random(f"faults/{seed}"))
        self.accepted: dict[str, int] = {}  # each run's seed

    async def request(self, run_id: str, seed: int) -> None:
        """By HTTP or by NATS, until the run is known: only then is it accepted."""
        payload = SMALL | {"training_run_id": run_id, "seed": seed}
        routes = {"/events/publish": (event := envelope(REQUESTED, payload)), "/agentgym/train/start": payload}
        way = self.rng.choice([*routes, "nats"])
        while not await self.status(run_id):
            with suppress(httpx2.HTTPError, nats.errors.Error, TimeoutError):
                if way in routes:
                    await self.http.post(way, json=routes[way])
                else:
                    await self.witness.client.publish(REQUESTED, json.dumps(event).encode())
            await asyncio.sleep(0.3)
        self.accepted[run_id] = seed

    async def report(self, number: int) -> None:
        """Work for the controller, which must store each once."""
        event = envelope("fitness.reported", {"environment": "watched", "fitness": number})
        while True:
            with suppress(httpx2.HTTPError):
                (await self.http.post("/events/publish", json=event)).raise_for_status()
                return
            await asyncio.sleep(0.3)

    async def reports_stored(self, expected: int) -> list[float]:
        found, query = [], {"limit": 500}
        for _ in range(100):
            with suppress(httpx2.HTTPError):
                found = (await self.http.get("/agentgym/fitness", params=query)).raise_for_status().json()["fitness"]
            if len(found) >= min(expected, 500):
                break
            await asyncio.sleep(0.3)
        return [one["fitness"] for one in found]

    async def status(self, run_id: str) -> dict[str, Any] | None:
        with suppress(httpx2.HTTPError):
            return (await self.http.get(f"/agentgym/train/status/{run_id}")).raise_for_status().json()
        return None

    async def wait(self, run_id: str, *, published: bool, patience: float = 600) -> dict[str, Any] | None:
        deadline, status = time.monotonic() + patience, None
        while time.monotonic() < deadline:
            ended = (status := await self.status(run_id)) and status["status"] in FINAL_STATES
            if ended and not (published and (status["publication"] or {}).get("status") in ("pending", "unknown")):
                break
            await asyncio.sleep(0.3)
        return status

    async def train(self, prefix: str, count: int, seeds: int, faults: int = 0) -> list[str]:
        """A run is held back until the faults have kept pace."""
        names = [f"{prefix}-{number}" for number in range(count)]
        for number, name in enumerate(names):
            while self.faults.made.total() < faults * number / count:
                await asyncio.sleep(0.1)
            await self.request(name, number % seeds)
            await self.report(len(self.accepted))
            if number >= AHEAD:
                await self.wait(names[number - AHEAD], published=False)
                print(f"{name}: {self.faults.made.total()} faults so far", file=sys.stderr)
        return names


async def trial(mesh: LocalMesh, home: Path, hub: Hub, arguments: argparse.Namespace) -> dict[str, Any]:
    async def revive() -> None:
        while True:
            mesh.revive(lambda _: None)
            await asyncio.sleep(0.1)

    one, seeds = Trial(mesh, home, hub, arguments.seed), min(arguments.runs, arguments.seeds)
    await one.witness.connect()
    reviving = asyncio.create_task(revive())
    calm = [await one.wait(name, published=True) for name in await one.train("calm", seeds, seeds)]
    right = [weights_of(home, status) for status in calm]
    assert len(set(right)) == seeds, "Each seed must give weights of its own."

    storm, started = asyncio.create_task(one.faults.rage(stop := asyncio.Event())), time.monotonic()
    names = await one.train("shaken", arguments.runs, seeds, arguments.faults)
    await one.wait(names[-1], published=False)
    while one.faults.made.total() < arguments.faults and not storm.done():
        await asyncio.sleep(0.1)
    stop.set()
    await storm
    statuses = {name: await one.wait(name, published=True, patience=120) for name in names}
    await one.witness.catch_up()
    listed = (await one.http.get("/agentgym/train/jobs", params={"limit": 1000}, timeout=60)).json()["jobs"]
    lost, duplicated = audit(home, hub, one.witness, statuses, {name: right[one.accepted[name]] for name in names})
    duplicated += [f"{run['run_id']} was never asked for" for run in listed if run["run_id"] not in one.accepted]
    stored = Counter(await one.reports_stored(len(one.accepted)))
    lost += [f"report {number} is missing" for number in range(1, len(one.accepted) + 1)[-400:] if not stored[number]]
    duplicated += [f"report {number} is stored {count} times" for number, count in stored.items() if count > 1]
    reviving.cancel()
    await one.witness.client.close()
    for problem in (*lost, *duplicated):
        print(problem, file=sys.stderr)
    attempts = Counter(status["attempt"] > 1 for status in statuses.values() if status)
    return {
        "runs": len(names),
        "faults": one.faults.made.total(),
        "lost": len(lost),
        "duplicated": len(duplicated),
        "runs_resumed": attempts[True],
        "faults_by_kind": dict(sorted(one.faults.made.items())),
        "seconds": round(time.monotonic() - started),
        "seed": arguments.seed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--faults", type=int, help="at least so many; default: twice the runs")
    parser.add_argument("--seeds", type=int, default=10, help="different runs, each first made undisturbed")
    parser.add_argument("--seed", type=int, default=0, help="of the schedule")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--logs", type=lambda given: Path(given).absolute(), help="a folder to copy the logs to")
    parser.add_argument("--port-offset", type=int, default=700)
    arguments = parser.parse_args()
    arguments.faults = arguments.faults or 2 * arguments.runs
    settings = {"EVOMESH_PUBLISH_TO": "hub", "HF_ORG": "acme", "HF_TOKEN": TOKEN, "EVOMESH_LEASE_SECONDS": "3"}
    with own_home(**settings, AGENTGYM_ENABLE="false", OMP_NUM_THREADS="1") as home, serving(home / "hub") as hub:
        torch.set_num_threads(1)  # more gain nothing at this size, and spin on a busy machine
        models.novice(home / "tiny")
        os.environ["EVOMESH_MODEL_ALIASES"] = json.dumps({"tiny": str(home / "tiny")})
        Faults.prepare(home)
        try:
            with running(arguments.port_offset, arguments.workers) as mesh:
                figures = asyncio.run(trial(mesh, home, hub, arguments))
        finally:
            if arguments.logs:
                shutil.copytree(home / "logs", arguments.logs, dirs_exist_ok=True)
    print(json.dumps(figures))
    sys.exit(bool(figures["lost"] or figures["duplicated"]))


if __name__ == "__main__":
    main()
