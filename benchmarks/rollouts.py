"""Rollouts a second for a trivial agent with 6 spans, 32 at a time, beside Agent Lightning 0.3.0.

Exits with 1 unless both sides have stored every rollout and span, and ours is at least 3 times as fast.
"""

import argparse
import asyncio
import json
import os
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import Any
from uuid import uuid4

import nats
from pydantic import BaseModel

from benchmarks._local import own_home, running
from benchmarks.parts.trivial import SPANS
from evomesh.contracts.rollouts import RolloutSettings, RolloutTask
from evomesh.contracts.workers import ClaimRun, EnqueueRollouts
from evomesh.core.batching import batched
from evomesh.sdk.api import Api

SIDES = Path(__file__).parent / "parts"
AT_A_TIME = 32
TARGET = 3


@contextmanager
def started(*command: object, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(list(map(str, command)), env=os.environ | variables, stdout=sys.stderr) as process:
        try:
            yield process
        finally:
            process.terminate()


async def enqueue(nats_url: str, rollouts: int) -> None:
    """As a worker does."""

    async def ask(method: str, request: BaseModel) -> Any:
        reply = await client.request(
            f"evomesh.rpc.coordinator.{method}", request.model_dump_json().encode(), timeout=60
        )
        return json.loads(reply.data)

    client = await nats.connect(nats_url)
    lease = await ask("claim", ClaimRun(id="bench", worker="bench", device="cpu", default_model="none"))
    settings = RolloutSettings(agent="trivial", resources={}, timeout=120)
    for tasks in batched((RolloutTask(id=uuid4().hex, task_id=str(n), task=n) for n in range(rollouts)), 500):
        await ask(
            "enqueue",
            EnqueueRollouts(
                run_id=lease["run_id"], attempt=lease["attempt"], address="", settings=settings, tasks=tasks
            ),
        )
    await client.close()


def ours(rollouts: int, offset: int) -> dict[str, Any]:
    """From the first claim to the last result, by the coordinator's record."""
    with own_home(EVOMESH_LEASE_SECONDS="3600") as home, running(offset) as mesh:  # no worker keeps the run
        client = Api(mesh.settings)
        client.post("/agentgym/train/start", {"environment": "fetch", "algorithm": "baseline"})
        asyncio.run(enqueue(mesh.nats_url, rollouts))
        command = sys.executable, "-m", "evomesh", "runner", SIDES / "trivial.py", "--concurrency", AT_A_TIME
        with started(*command, EVOMESH_URL=client.url, NATS_URL=mesh.nats_url) as runner:
            while runner.poll() is None and client.get("/agentgym/rollouts", status="queuing", limit=1)["count"]:
                time.sleep(0.5)
        with closing(sqlite3.connect(home / "databases" / "coordinator.sqlite3")) as sql:
            query = "SELECT count(*), min(started_at), max(ended_at) FROM coordinator_rollout_attempts WHERE status = ?"
            succeeded, first, last = sql.execute(query, ["succeeded"]).fetchone()
            (spans,) = sql.execute("SELECT count(*) FROM coordinator_spans").fetchone()
    seconds = (datetime.fromisoformat(last) - datetime.fromisoformat(first)).total_seconds()
    return {"seconds": seconds, "succeeded": succeeded, "spans": spans}


def theirs(python: Path, rollouts: int, offset: int) -> dict[str, Any]:
    port = 4747 + offset
    options = "--host", "127.0.0.1", "--port", port, "--log-level", "ERROR"
    with started(python.with_name("agl"), "store", *options, LITELLM_LOCAL_MODEL_COST_MAP="True") as store:
        while store.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.2)
        command = python, SIDES / "lightning.py", f"http://127.0.0.1:{port}", rollouts, AT_A_TIME, SPANS
        variables = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}  # or its imports fetch a price list
        printed = subprocess.run(list(map(str, command)), env=variables, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def lightning_python() -> Path:
    """It needs an older huggingface-hub than ours, and so an environment of its own."""
    folder = Path(sys.prefix) / "agentlightning"
    if not (folder / "installed").exists():
        print(f"Installing agentlightning into {folder}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run(
            [folder / "bin/pip", "install", "--quiet", "agentlightning==0.3.0"], stdout=sys.stderr, check=True
        )
        (folder / "installed").touch()
    return folder / "bin/python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--port-offset", type=int, default=700)
    arguments = parser.parse_args()
    python = lightning_python()
    count = arguments.rollouts
    rates = {"evomesh": [], "agentlightning": []}
    whole = True
    for _ in range(arguments.rounds):
        sides = ours(count, arguments.port_offset), theirs(python, count, arguments.port_offset)
        for name, figures in zip(rates, sides, strict=True):
            rates[name].append(round(count / figures["seconds"], 1))
            whole &= (figures["succeeded"], figures["spans"]) == (count, count * SPANS)
            print(name, json.dumps(figures), file=sys.stderr)
    ratio = round(median(rates["evomesh"]) / median(rates["agentlightning"]), 2)
    sizes = {"rollouts": count, "spans": SPANS, "at_a_time": AT_A_TIME}
    print(json.dumps(sizes | {"rollouts_per_second": rates, "all_stored": whole, "ratio": ratio}))
    sys.exit(not (whole and ratio >= TARGET))


if __name__ == "__main__":
    main()
