"""Runs the commands of examples/README.md as they are written. About 15 minutes a seed on two cores.

After a warm start it also runs the warm start alone, to show what RL adds. Exits with 1 unless every model passes the
gate.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks._local import forget_settings

ROOT = Path(__file__).parents[1]


def commands() -> dict[str, str]:
    rows = re.findall(r"^\| \[`(\w+).*\| `(.*)` \|$", (ROOT / "examples/README.md").read_text(), re.MULTILINE)
    return dict(rows)


def run(command: str, seed: int, offset: int) -> dict[str, Any]:
    settings, _, words = command.partition("./run ")
    with TemporaryDirectory() as home:
        Path(home, "examples").symlink_to(ROOT / "examples")  # away from the clone's .env
        variables = os.environ | dict(one.split("=") for one in settings.split()) | {"EVOMESH_HOME": home}
        more = ["--json", "--seed", str(seed), "--port-offset", str(offset)]
        started = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", "evomesh", *shlex.split(words), *more],
            cwd=home,
            env=variables,
            stdout=subprocess.PIPE,
            check=True,
        )
    printed = json.loads(done.stdout)
    scores = printed["completed"]["fitness_metrics"]
    return {
        "tasks": int(scores["eval_tasks"]),
        "before": scores["baseline_success_rate"],
        "after": scores["task_success_rate"],
        "passed_gate": printed["published"]["gate"]["passed"],
        "seconds": round(time.monotonic() - started),
    }


def main() -> None:
    forget_settings()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=commands(), default=list(commands()))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--port-offset", type=int, default=700)
    arguments = parser.parse_args()
    runs = []
    for seed in arguments.seeds:
        for name in arguments.only:
            command = commands()[name]
            figures = {"example": name, "seed": seed} | run(command, seed, arguments.port_offset)
            if "--warm-start" in command:
                alone = re.sub(r" --steps \d+", "", command).replace("--warm-start", "--algorithm sft --steps")
                figures["warm_start_alone"] = run(alone, seed, arguments.port_offset)["after"]
            print(json.dumps(figures), file=sys.stderr)
            runs.append(figures)
    print(json.dumps({"runs": runs}))
    sys.exit(not all(figures["passed_gate"] for figures in runs))


if __name__ == "__main__":
    main()
