"""Scores a run's downloaded model in llama-server and in Ollama, on the run's own test tasks.

Without --run it trains with --merge and --gguf on a mesh of its own: on examples/dates.csv, or as the further flags for
`evomesh train` say. Both programs must be on the PATH. Exits with 1 unless the card's score is over 50%, and every
runtime scores within a point of what the run's own test scored on the same tasks.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks._local import own_home, running
from benchmarks.parts.runtimes import PROGRAMS, Server, llama_server, ollama
from evomesh.contracts.exports import GGUF_TYPES, gguf_name, modelfile_name
from evomesh.scorers import SCORERS

DATES = Path(__file__).parents[1] / "examples/dates.csv"
TOLERANCE = 0.01
FORMS = (*GGUF_TYPES, "merged")

Json = dict[str, Any]


def evomesh(*arguments: str) -> str:
    done = subprocess.run([sys.executable, "-m", "evomesh", *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"`evomesh {arguments[0]}` failed.")
    return done.stdout


def final_test(run_id: str, limit: int) -> list[Json]:
    """A seeded sample of the episodes of the run's test after training."""
    lines = evomesh("export", "--run-id", run_id, "--split", "test", "--raw").split("\n")
    episodes = [json.loads(line) for line in lines if line]
    last_step = max(episode["step"] for episode in episodes)
    # A run of 0 steps has both of its tests at step 0, and the later episode of a task is the one that stays.
    by_task = {episode["task_id"]: episode for episode in episodes if episode["step"] == last_step}
    final = [by_task[task_id] for task_id in sorted(by_task)]
    return Random(0).sample(final, min(limit, len(final)))


def prompt_of(episode: Json) -> list[Json]:
    messages = episode["messages"][: episode["prompt_length"]]
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def ask_llama_server(server: Server, episodes: list[Json], max_new_tokens: int, slots: int) -> Iterator[str]:
    """No sampling parameter is sent, here or to Ollama, so the exported defaults are tested too."""

    def ask(episode: Json) -> str:
        completion = server.post("/v1/chat/completions", messages=prompt_of(episode), max_tokens=max_new_tokens)
        return completion["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(slots) as pool:
        yield from pool.map(ask, episodes)


def ask_ollama(server: Server, model: str, episodes: list[Json], options: Json) -> Iterator[str]:
    """A system prompt that all tasks share is left to the Modelfile."""
    prompts = [prompt_of(episode) for episode in episodes]
    has_system = server.post("/api/show", model=model).get("system") == prompts[0][0]["content"]
    for prompt in prompts:
        messages = prompt[1:] if has_system else prompt
        yield server.post("/api/chat", model=model, messages=messages, options=options, stream=False)["message"][
            "content"
        ]


def score(replies: Iterator[str], episodes: list[Json], is_right: Callable[[str, Json], bool]) -> Json:
    started = time.monotonic()
    pairs = list(zip(replies, episodes, strict=True))
    return {
        "score": fmean(is_right(reply, episode) for reply, episode in pairs),
        "same_replies": sum(reply.strip() == (episode["final_output"] or "").strip() for reply, episode in pairs),
        "seconds": round(time.monotonic() - started, 1),
    }


def measure(run_id: str, folder: Path, arguments: argparse.Namespace) -> Json:
    status = json.loads(evomesh("show", run_id, "--json"))
    episodes = final_test(run_id, arguments.rows)
    max_new_tokens = status["plan"]["max_new_tokens"]

    def is_right(reply: str, episode: Json) -> bool:
        return SCORERS[arguments.scorer](reply, episode["task"]) >= 1

    if any(is_right(episode["final_output"] or "", episode) < bool(episode["success"]) for episode in episodes):
        sys.exit(f"The run was not scored with {arguments.scorer}. Name its scorer with --scorer.")

    has_full_model = status["config"]["merge"] or status["config"]["tune"] == "all"
    forms = [form for form in arguments.forms if form != "merged" or has_full_model]
    for form in forms:
        evomesh("download", run_id, "--form", form, "--output", str(folder / form))

    results = {}
    slots = arguments.slots
    # A token is at least a byte, and a template adds few.
    slot_tokens = max(len(json.dumps(prompt_of(episode))) for episode in episodes) + 128 + max_new_tokens
    flags = [
        "--parallel",
        str(slots),
        "--ctx-size",
        str(slots * slot_tokens),
        "--threads",
        str(arguments.threads or -1),
    ]
    for form in forms:
        if form in GGUF_TYPES:
            with llama_server(folder / form / gguf_name(form), *flags) as server:
                replies = ask_llama_server(server, episodes, max_new_tokens, slots)
                results[f"llama-server {form}"] = score(replies, episodes, is_right)
    options = {"num_predict": max_new_tokens, "num_thread": arguments.threads}
    with ollama() as server:
        for form in forms:
            if (folder / form / modelfile_name(form)).exists():
                server.run("ollama", "create", form, "--file", modelfile_name(form), folder=folder / form)
                results[f"ollama {form}"] = score(ask_ollama(server, form, episodes, options), episodes, is_right)
    return {
        "model": status["base_model"],
        "card": status["score"],
        "tasks": len(episodes),
        "run_on_these_tasks": fmean(bool(episode["success"]) for episode in episodes),
        "runtimes": results,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--run", help="a completed run with --gguf on a task file, in the mesh at EVOMESH_URL")
    parser.add_argument("--rows", type=int, default=500, help="the most test tasks to score")
    parser.add_argument("--scorer", choices=SCORERS, default="exact", help="the run's")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS, help="default: all that the run has")
    # conda-forge builds llama.cpp without AVX, so it is fast only on batches of 32 tokens or more, which go to MKL.
    parser.add_argument("--slots", type=int, default=96, help="the requests that llama-server answers at once")
    parser.add_argument("--threads", type=int, default=0, help="of each runtime; default: its own choice")
    parser.add_argument("--port-offset", type=int, default=700)
    arguments, flags = parser.parse_known_args()
    if arguments.run and flags:
        parser.error(f"{flags[0]} is for training, so not with --run")
    for program in PROGRAMS:
        if not shutil.which(program):
            sys.exit(f"{program} is not on the PATH. conda-forge has both programs, as llama.cpp and ollama.")

    flags = [str(Path(flag).resolve()) if Path(flag).is_file() else flag for flag in flags]  # the mesh has its own cwd
    if "--tasks" not in flags:
        flags += ["--tasks", str(DATES)]
    with ExitStack() as stack:
        run_id = arguments.run
        if run_id is None:
            stack.enter_context(own_home())
            mesh = stack.enter_context(running(arguments.port_offset, workers=1))
            os.environ["EVOMESH_URL"] = mesh.urls["coordinator"]
            run_id = "exports"
            evomesh("train", "--run-id", run_id, "--merge", "--gguf", "--scorer", arguments.scorer, *flags)
        folder = Path(stack.enter_context(TemporaryDirectory(dir=sys.prefix)))
        figures = measure(run_id, folder, arguments)

    print(json.dumps(figures))
    gaps = [abs(result["score"] - figures["run_on_these_tasks"]) for result in figures["runtimes"].values()]
    sys.exit(0 if figures["card"] > 0.5 and max(gaps) <= TOLERANCE + 1e-9 else 1)


if __name__ == "__main__":
    main()
