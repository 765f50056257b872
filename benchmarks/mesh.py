"""The mesh under load: events a second, the time to a run's start, memory, and long lists.

Exits with 1 unless the share of a bare consumer's rate is 0.2, a run starts in under 100 ms, each service's memory
stays under its limit and level, and each list takes under 500 ms.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import median
from typing import Any
from uuid import uuid4

import httpx2
import nats
import psutil
from nats.aio.client import Client as Nats

from benchmarks._local import own_home, peak_mb, running
from benchmarks.parts.filling import fill
from evomesh.cli.local.mesh import LocalMesh
from evomesh.core.clock import now
from evomesh.infra.messaging.pull import FETCH_SIZE
from evomesh.infra.messaging.streams import OUR_STREAM, consumer_name
from evomesh.sdk.api import Api

FITNESS = "agentgym.fitness.reported.v1"
LIMITS_MB = {"controller": 200, "coordinator": 200, "publisher": 300}
LEVEL_MB = 10
AGENTS = 4
ROUNDS = 10
LISTS = (
    "train/jobs",
    "train/jobs?status=completed&before=5000",
    "trajectories",
    "trajectories?run_id=filled-7",
    "trajectories?unpublished_only=true&before=500000",
    "trajectories/stats",
    "datasets",
    "decisions",
    "fitness",
)


def report(rng: Random) -> tuple[str, dict[str, Any]]:
    """The controller stores each, decides whether to train, and stores that decision."""
    return FITNESS, {"environment": f"agent-{rng.randrange(AGENTS)}", "fitness": rng.random()}


def observation(rng: Random) -> tuple[str, dict[str, Any]]:
    return "geometry.event.v1", {"session_id": f"session-{rng.randrange(1000)}", "type": "step", "text": "x" * 200}


def publish_request(rng: Random) -> tuple[str, dict[str, Any]]:
    return "agentgym.publish.requested.v1", {"training_run_id": f"elsewhere-{rng.randrange(10**9)}"}


async def send(client: Nats, count: int, make: Callable[[Random], tuple[str, dict[str, Any]]], rng: Random) -> str:
    jetstream = client.jetstream(timeout=60)
    subject = ""
    for start in range(0, count, 500):
        stored = []
        for subject, payload in (make(rng) for _ in range(min(500, count - start))):
            head = {"id": str(uuid4()), "topic": subject, "ts": now().isoformat(), "version": "v1", "source": "bench"}
            stored.append(jetstream.publish(subject, json.dumps(head | {"payload": payload}).encode()))
        await asyncio.gather(*stored)
    return subject


async def drained(client: Nats, consumer: str) -> None:
    while True:
        info = await client.jetstream(timeout=60).consumer_info(OUR_STREAM, consumer)
        if not (info.num_pending or info.num_ack_pending):
            return
        await asyncio.sleep(0.02)


async def bare_seconds(client: Nats, count: int) -> float:
    """nats-py alone: it fetches as many at a time as a service does, and acknowledges each."""
    consumer = await client.jetstream().pull_subscribe(FITNESS, durable="bare")
    started = time.monotonic()
    while count:
        for message in await consumer.fetch(min(FETCH_SIZE, count), timeout=30):
            await message.ack()
            count -= 1
    await client.flush()
    seconds = time.monotonic() - started
    await consumer.unsubscribe()
    await drained(client, "bare")  # the broker's work on these acknowledgements counts for neither side
    return seconds


async def throughput(mesh: LocalMesh, events: int) -> dict[str, Any]:
    """In rounds. The controller is frozen while its backlog builds up, so that sending is not timed."""
    client = await nats.connect(mesh.nats_url)
    rng = Random(0)
    size = events // ROUNDS
    processes = {name: psutil.Process(mesh.children[name].process.pid) for name in LIMITS_MB}
    ours = []
    bare = []
    memory = {name: [] for name in processes}
    for _ in range(ROUNDS):
        os.kill(processes["controller"].pid, signal.SIGSTOP)
        try:
            await send(client, size, report, rng)
            bare.append(size / await bare_seconds(client, size))
        finally:
            os.kill(processes["controller"].pid, signal.SIGCONT)
        started = time.monotonic()
        await drained(client, consumer_name("evo-controller", FITNESS))
        ours.append(size / (time.monotonic() - started))
        await drained(client, consumer_name("rl-coordinator", await send(client, size, observation, rng)))
        await drained(client, consumer_name("hf-publisher", await send(client, size // 100, publish_request, rng)))
        for name, process in processes.items():
            memory[name].append(process.memory_info().rss / 1e6)
    await client.close()
    metrics = httpx2.get(f"{mesh.urls['controller']}/metrics", trust_env=False).text
    assert f'outcome="handled",subject="{FITNESS}"}} {float(size * ROUNDS)}' in metrics, "Not all were handled."
    return {
        "events": size * ROUNDS,
        "events_per_second": round(median(ours)),
        "bare_events_per_second": round(median(bare)),
        "share": round(median(ours) / median(bare), 3),
        "growth_mb": {name: round(seen[-1] - seen[1], 1) for name, seen in memory.items()},
    }


async def start_times(mesh: LocalMesh, runs: int) -> list[float]:
    """From a plain publish to hearing `train.started`, with the default model. Each run is cancelled at once."""
    client = await nats.connect(mesh.nats_url)
    http = Api(mesh.settings)
    times = []
    started = await client.subscribe("agentgym.train.started.v1")
    for number in range(runs):
        body = json.dumps({"environment": "fetch", "training_run_id": f"run-{number}"})
        sent = time.monotonic()
        await client.publish("agentgym.train.requested.v1", body.encode())
        await started.next_msg(timeout=120)
        times.append(round(1000 * (time.monotonic() - sent), 1))
        http.post(f"/agentgym/train/cancel/run-{number}", {})
        while httpx2.get(f"{mesh.urls['worker-1']}/healthz", trust_env=False, timeout=60).json()["run_id"]:
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.5)
    await client.close()
    return times


def list_times(mesh: LocalMesh, home: Path, runs: int, trajectories: int) -> dict[str, int]:
    def milliseconds(path: str) -> float:
        response = http.get(f"{mesh.urls['coordinator']}/agentgym/{path}").raise_for_status()
        assert response.json().get("count", 1), path
        return 1000 * response.elapsed.total_seconds()

    fill(home, Api(mesh.settings), runs, trajectories)
    with httpx2.Client(trust_env=False, timeout=60) as http:
        return {path: round(median(milliseconds(path) for _ in range(5))) for path in LISTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--port-offset", type=int, default=700)
    arguments = parser.parse_args()
    with own_home(AGENTGYM_ENABLE="false") as home, running(arguments.port_offset, workers=1) as mesh:
        times = asyncio.run(start_times(mesh, 9))
        figures = {"start_ms": median(times), "first_start_ms": times[0]}
        figures |= asyncio.run(throughput(mesh, arguments.events))
        print(json.dumps(figures), file=sys.stderr)
        figures["lists_ms"] = list_times(mesh, home, 10_000, 1_000_000)
        figures["peak_mb"] = {
            name: round(peak_mb(psutil.Process(mesh.children[name].process.pid))) for name in LIMITS_MB
        }
    print(json.dumps(figures))
    small = all(figures["peak_mb"][name] < limit for name, limit in LIMITS_MB.items())
    level = max(figures["growth_mb"].values()) < LEVEL_MB
    sys.exit(
        not (
            figures["share"] >= 0.2
            and figures["start_ms"] < 100
            and small
            and level
            and max(figures["lists_ms"].values()) < 500
        )
    )


if __name__ == "__main__":
    main()
