"""Small real runs, while a seeded schedule kills and freezes every process and takes away what they depend on.

Beside plain runs there are an outside agent's, and the controller retrains, evolves and rolls back.
An application meanwhile calls a champion, and corrects it until a better one is promoted.
Exits with 1 if anything was lost or done twice, or a damaged model was published.
"""

import argparse
import asyncio
import json
import os
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random
from typing import Any

import httpx2
import nats
import torch

from benchmarks._local import own_home, running
from benchmarks.parts import backends, champions, feedback
from benchmarks.parts.audit import Witness, audit, weights_of
from benchmarks.parts.damage import Damage
from benchmarks.parts.faults import LEASE_SECONDS, Faults, Surroundings
from evomesh.cli.local.mesh import LocalMesh
from evomesh.contracts.runs import FINAL_STATES
from evomesh.infra.children import Child
from evomesh.infra.storage.artifacts import Artifacts
from tests.support import models
from tests.support.broker import envelope
from tests.support.hub import TOKEN, serving
from tests.support.runners import FETCHER

REQUESTED = "agentgym.train.requested.v1"
SMALL = {"environment": "fetch", "base_model": "tiny", "steps": 5, "learning_rate": 2e-3, "eval_tasks": 8}
OF_AGENT = {"environment": "fetcher", "steps": 2, "batch_size": 1, "eval_tasks": 4}
AGENT_EVERY = 4
_OF_THE_CONTROLLER = (*champions.MODELS, feedback.MODEL)
AHEAD = 3  # runs that wait, so that requests arrive among the faults too


class ChaosClient:
    """Requests runs, injects faults, and watches what the mesh does."""

    def __init__(self, mesh: LocalMesh, around: Surroundings, seed: int) -> None:
        self.mesh = mesh
        self.rng = Random(seed)
        self.witness = Witness(mesh.nats_url)
        self.http = httpx2.AsyncClient(base_url=mesh.urls["coordinator"], trust_env=False, timeout=3)
        self.artifacts = Artifacts.of(mesh.settings)
        self.damage = Damage(self.http, self.artifacts)
        self.faults = Faults(mesh, around, self.witness, self.damage, Random(f"faults/{seed}"))
        self.accepted: dict[str, int] = {}  # each run's seed

    async def request(self, run_id: str, seed: int) -> None:
        """By HTTP or by NATS, until the run is known: only then is it accepted."""
        payload = SMALL | {"training_run_id": run_id, "seed": seed}
        if run_id.startswith("agent"):
            payload |= OF_AGENT
        event = envelope(REQUESTED, payload)
        routes = {"/events/publish": event, "/agentgym/train/start": payload}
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
        found = []
        query = {"limit": 500, "environment": "watched"}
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

    async def wait(self, run_id: str, *, published: bool, timeout: float = 600) -> dict[str, Any] | None:
        deadline = time.monotonic() + timeout
        status = None
        while time.monotonic() < deadline:
            status = await self.status(run_id)
            ended = status and status["status"] in FINAL_STATES
            if ended and not (published and (status["publication"] or {}).get("status") in ("pending", "unknown")):
                break
            await asyncio.sleep(0.3)
        return status

    async def train(self, prefix: str, count: int, seeds: int, faults: int = 0) -> list[str]:
        """A run is held back until the faults have kept pace."""
        names = [f"{'agent' if faults and number % AGENT_EVERY == 1 else prefix}-{number}" for number in range(count)]
        for number, name in enumerate(names):
            while self.faults.made.total() < faults * number / count:
                await asyncio.sleep(0.1)
            await self.request(name, number % seeds)
            await self.report(len(self.accepted))
            if number >= AHEAD:
                await self.wait(names[number - AHEAD], published=False)
                print(f"{name}: {self.faults.made.total()} faults so far", file=sys.stderr)
        return names


async def run_chaos(mesh: LocalMesh, around: Surroundings, arguments: argparse.Namespace) -> dict[str, Any]:
    async def supervise() -> None:
        while True:
            mesh.restart_exited(lambda _: None)
            await asyncio.sleep(0.1)

    client = ChaosClient(mesh, around, arguments.seed)
    seeds = min(arguments.runs, arguments.seeds)
    await client.witness.connect()
    supervising = asyncio.create_task(supervise())
    calm = [await client.wait(name, published=True) for name in await client.train("calm", seeds, seeds)]
    right = [weights_of(client.artifacts, status) for status in calm]
    assert len(set(right)) == seeds, "Each seed must give weights of its own."

    started = time.monotonic()
    stop = asyncio.Event()
    storm = asyncio.create_task(client.faults.rage(stop))
    storm.add_done_callback(lambda task: task.result())
    controlled = champions.Champions(client.http)
    controlling = asyncio.create_task(controlled.work(stop))
    loops = feedback.FeedbackLoops(mesh.urls["coordinator"], arguments.seed)
    improving = asyncio.create_task(loops.work(stop))
    names = await client.train("shaken", arguments.runs, seeds, arguments.faults)
    while client.faults.made.total() < arguments.faults and not storm.done():
        await asyncio.sleep(0.1)
    stop.set()
    await asyncio.gather(storm, controlling, improving)
    await asyncio.wait_for(loops.settle(), 120)
    statuses = {name: await client.wait(name, published=True, timeout=120) for name in names}
    await client.witness.catch_up()

    expected = {name: right[client.accepted[name]] for name in names if name.startswith("shaken")}
    found = audit(client.artifacts, around.hub, client.witness, statuses, expected, client.damage.with_damaged_weights)
    listed = (await client.http.get("/agentgym/train/jobs", params={"limit": 1000}, timeout=60)).json()["jobs"]
    controlled.audit(found, client.artifacts, around.hub, client.witness, listed)
    await loops.audit(found, client.witness)
    for run in listed:
        if run["run_id"] not in client.accepted and run["base_model"] not in _OF_THE_CONTROLLER:
            found.duplicated.append(f"{run['run_id']} was never asked for")
    stored = Counter(await client.reports_stored(len(client.accepted)))
    for number in range(1, len(client.accepted) + 1)[-400:]:
        found.count("the controller", f"reports of {number}", stored[number], 1)
    supervising.cancel()
    await client.witness.client.close()
    for problem in (*found.lost, *found.duplicated, *found.damaged):
        print(problem, file=sys.stderr)
    return {
        "runs": len(listed) - seeds,
        "faults": client.faults.made.total(),
        "lost": len(found.lost),
        "duplicated": len(found.duplicated),
        "damaged_models_published": len(found.damaged),
        "damaged_models_withheld": found.withheld,
        "runs_resumed": sum(run["attempt"] > 1 for run in listed),
        "runs_from_an_earlier_checkpoint": sum("went on from step" in str(run["warnings"]) for run in listed),
        "agent_runs": len(names) - len(expected),
        "retrainings": len(controlled.retrained),
        "populations": len(controlled.evolved),
        "rollbacks": len(controlled.promoted),
        "feedback": loops.feedback,
        "canaries_promoted": loops.promotions,
        "calls_not_recorded": loops.unrecorded_calls,
        "faults_by_kind": dict(sorted(client.faults.made.items())),
        "seconds": round(time.monotonic() - started),
        "seed": arguments.seed,
    }


def start_runner(mesh: LocalMesh, home: Path) -> None:
    """A rollout gets many attempts, since the coordinator is away so often."""
    (home / "fetcher.py").write_text("import evomesh" + FETCHER.replace("(tasks=tasks,", "(tasks=tasks, attempts=20,"))
    settings = {"NATS_URL": mesh.nats_url, "EVOMESH_URL": mesh.urls["coordinator"]}
    command = [sys.executable, "-m", "evomesh", "runner", "fetcher.py"]
    log = mesh.logs / "runner.log"
    mesh.children["runner"] = Child("runner", command, settings, log)
    environments = f"{mesh.urls['coordinator']}/agentgym/environments"
    while "fetcher" not in httpx2.get(environments, trust_env=False, timeout=60).text:
        time.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40, help="apart from the controller's")
    parser.add_argument("--faults", type=int, default=500, help="at least so many")
    parser.add_argument("--seeds", type=int, default=5, help="different runs, each first made undisturbed")
    parser.add_argument("--seed", type=int, default=0, help="of the schedule")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cluster", action="store_true", help="on PostgreSQL, S3 and three brokers; no full disk")
    about = "a full disk needs Linux's user namespaces, and clock jumps need libfaketime"
    parser.add_argument("--without", nargs="+", choices=["disk", "clock"], default=[], help=about)
    parser.add_argument("--logs", type=lambda given: Path(given).absolute(), help="a folder to copy the logs to")
    parser.add_argument("--port-offset", type=int, default=700)
    arguments = parser.parse_args()
    has_small_disk = not (arguments.cluster or "disk" in arguments.without)
    if has_small_disk:
        backends.enter_mount_namespace()
    settings = {"EVOMESH_PUBLISH_TO": "hub", "HF_ORG": "acme", "HF_TOKEN": TOKEN, "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        home = stack.enter_context(own_home(**settings, **champions.SETTINGS, EVOMESH_LEASE_SECONDS=str(LEASE_SECONDS)))
        if has_small_disk:
            stack.enter_context(backends.small_disk(home))
        if arguments.logs:
            stack.callback(shutil.copytree, home / "logs", arguments.logs, dirs_exist_ok=True)
        torch.set_num_threads(1)  # more gain nothing at this size, and spin on a busy machine
        models.novice(home / "tiny")
        os.environ["EVOMESH_MODEL_ALIASES"] = json.dumps(
            dict.fromkeys(("tiny", *_OF_THE_CONTROLLER), str(home / "tiny"))
        )
        Faults.prepare(home)
        around = Surroundings(
            home=home,
            hub=stack.enter_context(serving(home / "hub")),
            has_small_disk=has_small_disk,
            cluster=stack.enter_context(backends.cluster(home)) if arguments.cluster else None,
            clock_offset=None if "clock" in arguments.without else stack.enter_context(backends.movable_clock()),
        )
        mesh = stack.enter_context(running(arguments.port_offset, arguments.workers, serves=True))
        mesh.children |= around.cluster.brokers if around.cluster else {}
        start_runner(mesh, home)
        figures = asyncio.run(run_chaos(mesh, around, arguments))
    print(json.dumps(figures))
    sys.exit(bool(figures["lost"] or figures["duplicated"] or figures["damaged_models_published"]))


if __name__ == "__main__":
    main()
