"""Evolution against random search on fetch, through real meshes. About 13 minutes a seed on two cores.

Random search is the same population, with the same founders and steps, in one long generation. So nobody is replaced
and nothing mutates. Each side's winner is chosen on validation tasks and scored on test tasks.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import httpx2

from benchmarks._local import own_home
from evomesh.cli.local.mesh import LocalMesh
from evomesh.core.settings import Settings

SIDES = ("evolution", "random_search")
GENES = {"learning_rate": [1e-6, 1e-2]}  # the other genes keep their default ranges


def search(side: str, seed: int, offset: int, arguments: argparse.Namespace) -> dict[str, Any]:
    """In a mesh of its own, so that it starts from the base model and not from the other's champion."""
    generations = arguments.generations
    interval = arguments.interval
    if side == "random_search":
        interval *= generations
        generations = 1
    flags = {
        "population-size": arguments.members,
        "generations": generations,
        "interval": interval,
        "genes": json.dumps(GENES),
        "validation-tasks": arguments.validation_tasks,
        "eval-tasks": arguments.test_tasks,
        "target": 2,  # so that neither side stops early
        "patience": generations,
        "seed": seed,
    }
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    with TemporaryDirectory() as home:
        settings = Settings(EVOMESH_HOME=Path(home), EVOMESH_PUBLISH_TO="local")
        mesh = LocalMesh(settings, 1, offset, lambda _: None)
        started = time.monotonic()
        with mesh.running(log_to_files=True):
            url = mesh.urls["coordinator"]
            command = [sys.executable, "-m", "evomesh", "evolve", "fetch", "--json", *words]
            done = subprocess.run(command, env=os.environ | {"EVOMESH_URL": url}, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{side} failed: {done.stderr[-500:]} {done.stdout[:1000]}")
            population = json.loads(done.stdout)
            lineage = f"{url}/agentgym/populations/{population['population_id']}/lineage"
            members = httpx2.get(lineage, trust_env=False).json()["members"]
    figures = {
        "side": side,
        "seed": seed,
        "before": population["result"]["baseline_success_rate"],
        "test": population["result"]["task_success_rate"],
        "validation": population["best_fitness"],
        "steps": len(members) * interval,
        "seconds": round(time.monotonic() - started),
        "members": [
            [one["generation"], float(f"{one['genes']['learning_rate']:.2g}"), one["fitness"]] for one in members
        ],
    }
    print(json.dumps(figures), file=sys.stderr)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for name, default in {
        "members": 6,
        "generations": 3,
        "interval": 2,
        "validation-tasks": 32,
        "test-tasks": 128,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--jobs", type=int, default=2, help="meshes at a time, each with one thread and 3 GB")
    parser.add_argument("--port-offset", type=int, default=800)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    plan = [(side, seed) for side in SIDES for seed in arguments.seeds]
    with own_home(), ThreadPoolExecutor(arguments.jobs) as pool:
        started = [pool.submit(search, *one, arguments.port_offset + 10 * n, arguments) for n, one in enumerate(plan)]
        runs = [run.result() for run in started]
    means = {side: round(fmean(run["test"] for run in runs if run["side"] == side), 3) for side in SIDES}
    print(json.dumps(means | {"runs": runs}))


if __name__ == "__main__":
    main()
