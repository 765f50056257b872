"""Imports, exports and publishes many trajectories, while it asks the services for `/healthz`.

Exits with 1 unless no row is lost, each process stays under 500 MB, and `/healthz` always answers with 200.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import Any

import httpx2
import psutil
from pyarrow import parquet

from benchmarks._local import own_home, peak_mb, running
from evomesh.cli.local.mesh import LocalMesh

LIMIT_MB = 500


def rows(count: int) -> Iterator[dict[str, Any]]:
    """Groups of four, with a tool call each. The words are random, so that the text is as hard to compress as prose."""
    rng = Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 9))) for _ in range(5000)]
    parameters = {"type": "object", "properties": {"query": {"type": "string"}, "top_k": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "search", "description": "Search.", "parameters": parameters}}]

    def text(length: int, source: Random = rng) -> str:
        return " ".join(source.choices(words, k=length))

    for number in range(count):
        call = {"name": "search", "arguments": json.dumps({"query": text(6), "top_k": 3})}
        messages = [
            {"role": "user", "content": text(25, Random(number // 4))},
            {"role": "assistant", "reasoning_content": text(60), "tool_calls": [{"id": "1", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": text(250)},
            {"role": "assistant", "content": text(40)},
        ]
        yield {"system_prompt": "Answer with your tools.", "tools": tools, "messages": messages, "reward": rng.random()}


class Watch:
    def __init__(self, mesh: LocalMesh) -> None:
        self._mesh = mesh
        self._http = httpx2.Client(trust_env=False, timeout=30)
        self.peaks = defaultdict[str, float](float)
        self.waits = list[float]()
        self.unhealthy = 0

    def run(self, *words: str) -> float:
        """The seconds that a command takes."""
        environment = os.environ | {"EVOMESH_URL": self._mesh.urls["coordinator"]}
        started = time.monotonic()
        command = subprocess.Popen([sys.executable, "-m", "evomesh", *words], env=environment, stdout=sys.stderr)
        while command.poll() is None:
            self._look()
            time.sleep(0.1)
        if command.returncode:
            sys.exit(f"evomesh {words[0]} failed.")
        self._look()
        return round(time.monotonic() - started, 1)

    def _look(self) -> None:
        for role in ("coordinator", "publisher"):
            response = self._http.get(f"{self._mesh.urls[role]}/healthz")
            self.waits.append(response.elapsed.total_seconds())
            self.unhealthy += response.status_code != 200
        for child in psutil.Process().children():
            with suppress(psutil.Error, OSError, IndexError):
                name = child.cmdline()[child.cmdline().index("-m") + 1] if "-m" in child.cmdline() else "nats-server"
                self.peaks[name] = max(self.peaks[name], peak_mb(child))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--port-offset", type=int, default=700)
    arguments = parser.parse_args()
    with own_home() as home, running(arguments.port_offset) as mesh:
        source = home / "source.jsonl"
        with source.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows(arguments.rows))
        watch = Watch(mesh)
        seconds = {
            "import": watch.run("import", str(source), "--run-id", "many"),
            "import_again": watch.run("import", str(source), "--run-id", "many"),
            "export_jsonl": watch.run("export", "-o", "rows.jsonl"),
            "export_parquet": watch.run("export", "-o", "rows.parquet"),
            "export_dpo": watch.run("export", "--form", "dpo", "-o", "pairs.parquet"),
            "publish": watch.run("publish", "many"),
        }
        with (home / "rows.jsonl").open("rb") as lines:
            counts = {"jsonl": sum(1 for _ in lines)}
        for name, pattern in {"parquet": "rows", "pairs": "pairs", "published": "published/datasets/**/*"}.items():
            counts[name] = sum(parquet.read_metadata(path).num_rows for path in home.glob(f"{pattern}.parquet"))
        size = source.stat().st_size
    waits = sorted(watch.waits)
    healthz = {"asked": len(waits), "unhealthy": watch.unhealthy}
    healthz |= {"median_ms": round(waits[len(waits) // 2] * 1000), "slowest_ms": round(waits[-1] * 1000)}
    peaks = {name: round(peak) for name, peak in watch.peaks.items()}
    figures = {"rows": arguments.rows, "file_mb": round(size / 1e6), "seconds": seconds, "counts": counts}
    print(json.dumps(figures | {"peak_mb": peaks, "healthz": healthz}))
    whole = counts["jsonl"] == counts["parquet"] == counts["published"] == arguments.rows
    sys.exit(0 if whole and max(peaks.values()) < LIMIT_MB and not watch.unhealthy else 1)


if __name__ == "__main__":
    main()
