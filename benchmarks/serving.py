"""Tokens a second and the time to the first token, beside llama-server. It takes about seven minutes.

Both serve one trained model: we its adapter, and llama-server its GGUF in 16 bits. The two take turns. At the end a run
trains while we serve, and no request may fail. llama-server must be on the PATH, and built for this CPU:
conda-forge's build uses no AVX, and would flatter us.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import Any

import httpx2
import psutil

from benchmarks._local import own_home, peak_mb, running
from benchmarks.parts.runtimes import llama_server
from benchmarks.speed.work import TEXTS
from evomesh.cli.local.mesh import LocalMesh
from evomesh.contracts.exports import gguf_name
from evomesh.contracts.runs import OPEN_STATES

CLIENTS = (1, 16)
REPLY_TOKENS = 128
_RUN_ID = "served"
_END_OF_TURN = 2  # of SmolLM2. Both servers are forbidden to sample it, so that all replies are equally long.
_SYSTEM_PROMPT, *_WORDS = TEXTS
_SLOT_TOKENS = 1024


@dataclass(frozen=True)
class Reply:
    first_token_seconds: float
    tokens: int


async def ask(http: httpx2.AsyncClient, rng: Random) -> Reply:
    """The system prompt is the same in all requests, and the user's message is new."""
    question = "Write a long story with these words: " + " ".join(rng.choices(_WORDS, k=20))
    body = {
        "model": _RUN_ID,
        "messages": [{"role": "system", "content": _SYSTEM_PROMPT}, {"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": REPLY_TOKENS,
        "logit_bias": {str(_END_OF_TURN): -100},
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started = time.perf_counter()
    first_token_at = None
    usage = None
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data:"))
                usage = chunk.get("usage") or usage
                if first_token_at is None and any(
                    choice["delta"].get("content") for choice in chunk.get("choices", ())
                ):
                    first_token_at = time.perf_counter()
    if not usage or not first_token_at:
        raise httpx2.StreamError("The stream ended early.")
    return Reply(first_token_at - started, usage["completion_tokens"])


async def load(url: str, clients: int, seed: str, goes_on: Callable[[int], bool]) -> dict[str, float]:
    """Each client asks again as soon as it has its reply, while `goes_on` says so of its number of requests."""
    replies: list[Reply] = []
    failures = []

    async def client(rng: Random) -> None:
        count = 0
        while goes_on(count):
            count += 1
            try:
                replies.append(await ask(http, rng))
            except (httpx2.HTTPError, httpx2.StreamError) as error:
                failures.append(error)
                print(f"A request failed: {error!r}", file=sys.stderr)

    async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=300) as http:
        started = time.perf_counter()
        await asyncio.gather(*(client(Random(f"{seed}/{number}")) for number in range(clients)))
        seconds = time.perf_counter() - started
    return {
        "tokens_per_second": sum(reply.tokens for reply in replies) / seconds,
        "first_token_seconds": median(reply.first_token_seconds for reply in replies),
        "requests": len(replies) + len(failures),
        "failed": len(failures),
    }


def compare(urls: dict[str, str], clients: int, rounds: int) -> dict[str, Any]:
    results: dict[str, list[dict[str, float]]] = {name: [] for name in urls}
    for number in range(rounds):
        for name, url in urls.items():
            results[name].append(asyncio.run(load(url, clients, f"{clients}/{number}", lambda count: count < 2)))
    figures: dict[str, Any] = {
        name: {key: round(fmean(result[key] for result in each), 2) for key in each[0]}
        for name, each in results.items()
    }
    figures["ratio"] = round(figures["evomesh"]["tokens_per_second"] / figures["llama-server"]["tokens_per_second"], 2)
    print(f"{clients} clients", json.dumps(figures), file=sys.stderr)
    return figures


async def during_training(mesh: LocalMesh, steps: int) -> dict[str, Any]:
    url = mesh.urls["coordinator"]
    async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=30) as http:
        request = {"environment": "fetch", "training_run_id": "other", "steps": steps, "eval_tasks": 4, "warm_start": 0}
        (await http.post("/agentgym/train/start", json=request)).raise_for_status()
        status = {"status": "pending"}
        serving = asyncio.create_task(load(url, max(CLIENTS), "training", lambda _: status["status"] in OPEN_STATES))
        while status["status"] in OPEN_STATES:
            await asyncio.sleep(1)
            status = (await http.get("/agentgym/train/status/other")).json()
    return {name: round(value, 2) for name, value in (await serving).items()} | {"run": status["status"]}


def evomesh(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "evomesh", *arguments], stdout=sys.stderr, check=True)


def measure(mesh: LocalMesh, home: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    os.environ["EVOMESH_URL"] = mesh.urls["coordinator"]
    training = ["--algorithm", "sft", "--steps", "1", "--eval-tasks", "1", "--horizon", "1", "--publish", "none"]
    evomesh("train", "fetch", "--run-id", _RUN_ID, "--gguf", *training)
    evomesh("download", _RUN_ID, "--form", "f16", "--output", str(home / "gguf"))

    server = psutil.Process(mesh.children["inference"].process.pid)
    figures: dict[str, Any] = {"unused_mb": round(peak_mb(server))}
    slots = max(CLIENTS)
    flags = ["--parallel", str(slots), "--ctx-size", str(slots * _SLOT_TOKENS), *arguments.llama_flags.split()]
    with llama_server(home / "gguf" / gguf_name("f16"), *flags) as peer:
        urls = {"evomesh": mesh.urls["coordinator"], "llama-server": str(peer.http.base_url)}
        first = asyncio.run(load(urls["evomesh"], 1, "first", lambda count: count < 1))
        figures["first_request_seconds"] = round(first["first_token_seconds"], 1)
        for url in urls.values():  # so that each of llama-server's slots has the system prompt too
            asyncio.run(load(url, slots, "warm", lambda count: count < 1))
        for clients in CLIENTS:
            figures[f"clients_{clients}"] = compare(urls, clients, arguments.rounds)
    figures["peak_mb"] = round(peak_mb(server))
    figures["during_training"] = asyncio.run(during_training(mesh, arguments.steps))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="in each, every client sends two requests to each server")
    parser.add_argument("--steps", type=int, default=3, help="of the run that trains at the end")
    parser.add_argument("--llama-flags", default="", help="more flags for llama-server, in one argument")
    parser.add_argument("--port-offset", type=int, default=600)
    arguments = parser.parse_args()
    if not shutil.which("llama-server"):
        sys.exit("llama-server is not on the PATH. Build it from llama.cpp's source, for this CPU.")
    with own_home() as home, running(arguments.port_offset, workers=1, serves=True) as mesh:
        figures = measure(mesh, home, arguments)
    print(json.dumps(figures))
    parts = [figures["during_training"], *(figures[f"clients_{clients}"]["evomesh"] for clients in CLIENTS)]
    sys.exit(1 if any(part["failed"] for part in parts) else 0)


if __name__ == "__main__":
    main()
